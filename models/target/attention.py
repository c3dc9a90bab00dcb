"""The target's attention for texts of different lengths, without padding and without a mask across texts.

It takes the place of the model's own for one pass, through transformers' attention interface. A layout says where
each text lies. It computes with one fused kernel where the device has one, and else in parts.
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

NAME = "drafthead"
BLOCK_ROWS = 8  # of a decoding step on a CPU. Fewer leave its threads idle, and more read more padding


class Scoring(NamedTuple):
    """How one layer weighs its keys."""

    scale: float
    window: int | None  # counts the query's own key
    sinks: Tensor | None  # [heads]: a learnt score that draws attention and has no value, as in gpt-oss


class Layout(Protocol):
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Turn inputs of [rows, heads, tokens, head size] into the output, [rows, tokens, heads, head size]."""


class PackedTexts:
    """One row that holds whole texts end to end."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.sequences = Sequences(lengths)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if _suits_flash(queries, keys, values):
            inputs = [states[0].transpose(0, 1) for states in (queries, keys, values)]
            texts, window = self.sequences, scoring.window
            output, logsumexp = flash_attention(
                inputs[0], inputs[1], inputs[2], texts, texts, scoring.scale, window=window
            )
            return _less_sinks(output, logsumexp, scoring.sinks)[None]
        parts = (states.split(self.sequences.lengths, dim=2) for states in (queries, keys, values))
        outputs = [_attend_alone(query, key, value, scoring) for query, key, value in zip(*parts, strict=True)]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


class CachedTexts:
    """One step of decoding. Each row has one new token, and its text fills the last slots of its row of the cache."""

    def __init__(self, lengths: Sequence[int]) -> None:
        """The lengths count the new token."""
        self.lengths = lengths
        self._sequences, self._paddings = cache(self._place), cache(self._block_paddings)  # layers share the answers

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if _suits_flash(queries, keys, values):
            return self._attend_at_once(queries, keys, values, scoring)
        if not queries.is_cpu:
            raise NotImplementedError("Blocks suit a CPU, but would cost another device too many launches")
        return self._attend_in_blocks(queries, keys, values, scoring)

    def _attend_in_blocks(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Each block of rows reads only as far back as its longest text. Reading the cache is most of the cost."""
        rows, heads, _, size = queries.shape
        # A group's heads go as rows of one product, so that their keys are read once.
        grouped = queries.reshape(rows, keys.shape[1], -1, size)
        parts = (states.split(BLOCK_ROWS) for states in (grouped, keys, values))
        outputs = []
        for padding, asking, own_keys, own_values in zip(self._paddings(scoring.window), *parts, strict=True):
            seen = slice(-padding.shape[-1], None)
            scores = torch.add(padding, asking @ own_keys[:, :, seen].mT, alpha=scoring.scale)
            output = (scores.softmax(-1).to(values.dtype) @ own_values[:, :, seen]).flatten(1, 2)
            if scoring.sinks is not None:
                output = _less_sinks(output, scores.logsumexp(-1).view(-1, heads), scoring.sinks)
            outputs.append(output)
        return torch.cat(outputs)[:, None]

    def _block_paddings(self, window: int | None) -> list[Tensor]:
        """Return for each block [rows, 1, 1, its longest text], which is -inf before a row's text, and else 0."""
        blocks = torch.tensor(self._seen(window)).view(-1, 1, 1, 1).split(BLOCK_ROWS)
        return [torch.where(torch.arange(int(own.max()), 0, -1) > own, -torch.inf, 0.0) for own in blocks]

    def _attend_at_once(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """The cache is read where it lies: each key head of each row is a sequence, asked by its group of heads."""
        rows, key_heads, slots, size = keys.shape
        capacity = keys.stride(1) // size
        in_cache = (key_heads * capacity * size, capacity * size, size, 1)
        if capacity < slots or keys.stride() != in_cache or values.stride() != in_cache:
            keys, values, capacity = keys.contiguous(), values.contiguous(), slots
        shape = (rows * key_heads - 1) * capacity + slots, 1, size
        keys, values = (states.as_strided(shape, (size, size, 1)) for states in (keys, values))
        asking, seen = self._sequences(queries.shape[1], key_heads, capacity, slots, scoring.window)
        queries = queries.reshape(-1, 1, size)
        output, logsumexp = flash_attention(queries, keys, values, asking, seen, scoring.scale, causal=False)
        return _less_sinks(output.view(rows, -1, size), logsumexp.view(rows, -1), scoring.sinks)[:, None]

    def _place(
        self, heads: int, key_heads: int, capacity: int, slots: int, window: int | None
    ) -> tuple[Sequences, Sequences]:
        lengths = [seen for seen in self._seen(window) for _ in range(key_heads)]
        starts = [i * capacity + slots - seen for i, seen in enumerate(lengths)]
        return Sequences([heads // key_heads] * len(lengths)), Sequences(lengths, starts)

    def _seen(self, window: int | None) -> Sequence[int]:
        return [min(length, window) for length in self.lengths] if window else self.lengths


def may_replace_attention(model: PreTrainedModel) -> bool:
    """Return whether a layout can express the model's attention, as far as a short probe could not tell."""
    config = model.config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ())
    unusual = any(
        getattr(config, key, None) for key in ("attention_chunk_size", "attn_logit_softcapping", "index_topk")
    )
    return bool(model.is_backend_compatible()) and kinds <= {FULL, SLIDING} and not unusual


@contextmanager
def replaced_attention(config: PreTrainedConfig) -> Iterator[None]:
    """While this lasts, the model with this config must be called with a `text_layout`."""
    own = config._attn_implementation
    config._attn_implementation = {"": NAME}
    try:
        yield
    finally:
        config._attn_implementation = {"": own}


def _window_in_place_of_mask(local_size: int | None = None, **_: Any) -> int | None:
    """A model hands each layer the mask of its kind. So this tells each its window, whatever the family calls that."""
    return local_size


def _attention(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: int | None,
    text_layout: Layout,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, int | None):
        raise TypeError("The model makes a mask of its own")
    scoring = Scoring(scaling or queries.shape[-1] ** -0.5, attention_mask, s_aux)
    return text_layout.attend(queries, keys, values, scoring).contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _window_in_place_of_mask)


def _suits_flash(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    alike = queries.dtype == keys.dtype == values.dtype and keys.shape == values.shape
    return alike and has_flash(queries.device, queries.dtype, queries.shape[-1])


def _less_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> Tensor:
    """Keep the share of each head's output that its sink would have left to the keys."""
    if sinks is None:
        return output
    return output * torch.sigmoid(logsumexp - sinks).to(output.dtype)[..., None]


def _attend_alone(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """Attend within one text of [1, heads, tokens, head size]."""
    heads, key_heads, length = queries.shape[1], keys.shape[1], keys.shape[2]
    if not queries.is_cpu:  # CUDA's kernels take grouped heads only in half precision and without a mask
        keys, values = (states.repeat_interleave(heads // key_heads, dim=1) for states in (keys, values))
    mask = None
    if scoring.sinks is not None or length > (scoring.window or length):
        places = torch.arange(length, device=keys.device)
        distance = places[:, None] - places
        hidden = (distance < 0) | (distance >= (scoring.window or length))
        mask = queries.new_zeros(1, 1, length, length).masked_fill_(hidden, -torch.inf)
        if scoring.sinks is not None:  # one more key, of zeros, whose score is in the mask
            sinks = scoring.sinks.to(mask.dtype).view(1, heads, 1, 1).expand(-1, -1, length, -1)
            mask = torch.cat([mask.expand(-1, heads, -1, -1), sinks], dim=-1)
            keys, values = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1))
    return scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=scoring.scale, enable_gqa=queries.is_cpu
    )
