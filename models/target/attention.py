"""The target's attention for texts of different lengths, without padding and without a mask across texts.

This takes the place of the model's own attention for one pass, through transformers' attention interface. A
`TextLayout` says where each text lies in the batch. It uses one fused kernel where the device has one, and else
computes the texts in parts.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from drafthead.models.decoding.tree import FULL, SLIDING
from drafthead.models.target.varlen import Sequences, flash_attention, has_flash

IMPLEMENTATION_NAME = "drafthead"
# The rows that a CPU attends to at once in a decoding step. Fewer leave its threads idle, and more read more padding.
BLOCK_ROWS = 8
# Config keys of attention that a layout cannot express, and that a short probe would not reveal.
UNSUPPORTED_KEYS = ("attention_chunk_size", "attn_logit_softcapping", "index_topk")
# Types of layer that do not attend, or that attend plainly beside a recurrent part. A layout leaves their state alone.
OTHER_LAYER_TYPES = ("linear_attention", "conv", "hybrid", "hybrid_sliding", "moe", "mlp")


class Scoring(NamedTuple):
    """The settings by which one layer scores its keys."""

    scale: float
    window: int | None  # the sliding window, which counts the query's own key
    sinks: Tensor | None  # [heads]: a learnt score that draws attention and has no value, as in gpt-oss


class TextLayout(Protocol):
    """An arrangement of several texts in a batch, which keeps each from attending to the others."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Turn inputs of [rows, heads, tokens, head size] into the output, [rows, tokens, heads, head size]."""


class PackedTexts:
    """The layout of one row that holds whole texts end to end."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.sequences = Sequences(lengths)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend causally within each text."""
        if _suits_flash(queries, keys, values):
            return self._attend_fused(queries, keys, values, scoring)
        by_text = [states.split(self.sequences.lengths, dim=2) for states in (queries, keys, values)]
        outputs = []
        for text_queries, text_keys, text_values in zip(*by_text, strict=True):
            output = _attend_one_text(text_queries, text_keys, text_values, scoring)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, dim=1)

    def _attend_fused(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        output, logsumexp = flash_attention(
            queries[0].transpose(0, 1),
            keys[0].transpose(0, 1),
            values[0].transpose(0, 1),
            query_sequences=self.sequences,
            key_sequences=self.sequences,
            scale=scoring.scale,
            window=scoring.window,
        )
        return _apply_sinks(output, logsumexp, scoring.sinks)[None]


class CachedTexts:
    """The layout of one decoding step. Each row has one new token, and its text fills the last slots of its cache."""

    def __init__(self, lengths: Sequence[int]) -> None:
        """Take each row's length, which counts its new token."""
        self.lengths = lengths
        # Every layer asks for the same ones.
        self._sequences = cache(self._make_sequences)
        self._block_masks = cache(self._make_block_masks)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Attend from each row's new token to its own text."""
        if _suits_flash(queries, keys, values):
            return self._attend_fused(queries, keys, values, scoring)
        if not queries.is_cpu:
            raise NotImplementedError("Blocks suit a CPU, but would cost another device too many launches")
        return self._attend_in_blocks(queries, keys, values, scoring)

    def _attend_in_blocks(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Let each block of rows read only as far back as its longest text, as reading is most of the cost."""
        rows, heads, _, head_size = queries.shape
        key_heads = keys.shape[1]
        # The heads that share a key head become rows of one product, so that their keys are read once.
        grouped_queries = queries.reshape(rows, key_heads, -1, head_size)
        blocks = [states.split(BLOCK_ROWS) for states in (grouped_queries, keys, values)]
        masks = self._block_masks(scoring.window, queries.dtype)
        outputs = []
        for mask, block_queries, block_keys, block_values in zip(masks, *blocks, strict=True):
            slots = slice(-mask.shape[-1], None)
            read_keys = block_keys[:, :, slots]
            read_values = block_values[:, :, slots]
            output = scaled_dot_product_attention(block_queries, read_keys, read_values, mask, scale=scoring.scale)
            output = output.flatten(1, 2)
            if scoring.sinks is not None:
                scores = torch.add(mask.float(), block_queries @ read_keys.mT, alpha=scoring.scale)
                output = _apply_sinks(output, scores.logsumexp(-1).view(-1, heads), scoring.sinks)
            outputs.append(output)
        return torch.cat(outputs)[:, None]

    def _make_block_masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Return a mask [rows, 1, 1, longest text] for each block, which is -inf before a row's text and else 0."""
        masks = []
        for lengths in torch.tensor(self._attended_lengths(window)).view(-1, 1, 1, 1).split(BLOCK_ROWS):
            slots_from_end = torch.arange(int(lengths.max()), 0, -1)
            masks.append(torch.where(slots_from_end > lengths, -torch.inf, 0.0).to(dtype))
        return masks

    def _attend_fused(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Read the cache where it lies, without a copy.

        The kernel sees one head. Each key head of each row is a sequence of its own, whose queries are the heads
        that share it.
        """
        rows, key_heads, slots, head_size = keys.shape
        capacity = keys.stride(1) // head_size
        cache_strides = (key_heads * capacity * head_size, capacity * head_size, head_size, 1)
        is_view_of_cache = capacity >= slots and keys.stride() == values.stride() == cache_strides
        if not is_view_of_cache:
            keys = keys.contiguous()
            values = values.contiguous()
            capacity = slots
        flat_shape = ((rows * key_heads - 1) * capacity + slots, 1, head_size)
        flat_strides = (head_size, head_size, 1)
        query_sequences, key_sequences = self._sequences(queries.shape[1], key_heads, capacity, slots, scoring.window)
        output, logsumexp = flash_attention(
            queries.reshape(-1, 1, head_size),
            keys.as_strided(flat_shape, flat_strides),
            values.as_strided(flat_shape, flat_strides),
            query_sequences=query_sequences,
            key_sequences=key_sequences,
            scale=scoring.scale,
            causal=False,
        )
        return _apply_sinks(output.view(rows, -1, head_size), logsumexp.view(rows, -1), scoring.sinks)[:, None]

    def _make_sequences(
        self, heads: int, key_heads: int, capacity: int, slots: int, window: int | None
    ) -> tuple[Sequences, Sequences]:
        """Return where the queries and the keys of each row's key heads lie, for `_attend_fused`."""
        lengths = []
        for length in self._attended_lengths(window):
            lengths += [length] * key_heads
        starts = [index * capacity + slots - length for index, length in enumerate(lengths)]
        group_size = heads // key_heads
        return Sequences([group_size] * len(lengths)), Sequences(lengths, starts)

    def _attended_lengths(self, window: int | None) -> Sequence[int]:
        if not window:
            return self.lengths
        return [min(length, window) for length in self.lengths]


def may_replace_attention(model: PreTrainedModel) -> bool:
    """Return whether the model's config allows a layout in place of its attention. A probe must still confirm it."""
    return bool(model.is_backend_compatible()) and suits_layouts(model.config.get_text_config(decoder=True))


def suits_layouts(config: PreTrainedConfig) -> bool:
    """Return whether a layout can express every kind of attention that this config of a text model names."""
    if any(getattr(config, key, None) for key in UNSUPPORTED_KEYS):
        return False
    layer_types = set(getattr(config, "layer_types", None) or ())
    return layer_types <= {FULL, SLIDING, *OTHER_LAYER_TYPES}


@contextmanager
def replaced_attention(config: PreTrainedConfig) -> Iterator[None]:
    """Replace the attention of the model with this config, which must then be called with a `text_layout`."""
    original = config._attn_implementation
    config._attn_implementation = {"": IMPLEMENTATION_NAME}
    try:
        yield
    finally:
        config._attn_implementation = {"": original}


def _window_in_place_of_mask(local_size: int | None = None, **_: Any) -> int | None:
    """Return the sliding window where transformers expects a mask.

    A model hands each layer the mask of its type. So each layer learns its window, whatever the family calls that.
    """
    return local_size


def _attention(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: int | None,
    text_layout: TextLayout,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend by the layout. The arguments have the names under which transformers' layers pass them."""
    if not isinstance(attention_mask, int | None):
        raise TypeError("The model makes a mask of its own")
    scoring = Scoring(scale=scaling or queries.shape[-1] ** -0.5, window=attention_mask, sinks=s_aux)
    return text_layout.attend(queries, keys, values, scoring).contiguous(), None


AttentionInterface.register(IMPLEMENTATION_NAME, _attention)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, _window_in_place_of_mask)


def _suits_flash(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    inputs_match = queries.dtype == keys.dtype == values.dtype and keys.shape == values.shape
    return inputs_match and has_flash(queries.device, queries.dtype, queries.shape[-1])


def _apply_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> Tensor:
    """Scale each head's output by the share of the attention that its sink leaves to the keys."""
    if sinks is None:
        return output
    return output * torch.sigmoid(logsumexp - sinks).to(output.dtype)[..., None]


def _attend_one_text(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """Attend causally within one text, whose inputs are [1, heads, tokens, head size]."""
    heads = queries.shape[1]
    _, key_heads, length, _ = keys.shape
    if not queries.is_cpu:  # CUDA's kernels take grouped heads only in half precision and without a mask.
        keys = keys.repeat_interleave(heads // key_heads, dim=1)
        values = values.repeat_interleave(heads // key_heads, dim=1)
    window = scoring.window or length
    mask = None
    if scoring.sinks is not None or length > window:
        positions = torch.arange(length, device=keys.device)
        distance = positions[:, None] - positions
        is_masked = (distance < 0) | (distance >= window)
        mask = queries.new_zeros(1, 1, length, length).masked_fill_(is_masked, -torch.inf)
        if scoring.sinks is not None:  # A sink is one more key, of zeros, whose score is in the mask.
            sinks = scoring.sinks.to(mask.dtype).view(1, heads, 1, 1).expand(-1, -1, length, -1)
            mask = torch.cat([mask.expand(-1, heads, -1, -1), sinks], dim=-1)
            keys = pad(keys, (0, 0, 0, 1))
            values = pad(values, (0, 0, 0, 1))
    return scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=queries.is_cpu
    )
