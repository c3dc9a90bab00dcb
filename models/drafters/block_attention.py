"""Attention in a block drafter: a slot sees the context up to its anchor, and the slots of its own block.

One call of a fused kernel with all blocks would spend most of its work on pairs that the mask hides. So neighbouring
anchors of a document form a *group*, and each group gets a call with only the context and the blocks that it can see.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from drafthead.models.batch import Batch
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.device import upload
from drafthead.models.drafters.block_config import Visibility
from drafthead.models.drafters.ttt_attention import KeysValues, attend

# The slots of a group. A smaller one wastes less work, and a GPU needs a large one to be busy.
CPU_GROUP_SLOTS = 96
GPU_GROUP_SLOTS = 512
ROWS_PER_GROUP_SLOT = 8  # each group copies its context, so a long context gets larger groups
KEY_ALIGNMENT = 16  # CUDA's kernel would copy a mask whose rows have another length


class BlockAttention(Protocol):
    """Where one layer's slots find their keys and values: in a packed batch, or in the cache of one sequence."""

    def __call__(self, queries: Tensor, context: KeysValues, blocks: KeysValues) -> Tensor:
        """Return what `queries` [slots, heads, head size] draw from the context's rows and from the blocks' slots."""


def is_visible(distances: Tensor, visibility: Visibility) -> Tensor:
    """Return whether a slot may see keys that lie so many positions before it. A later key's distance is negative."""
    visible = distances >= 0 if visibility.causal else torch.ones_like(distances, dtype=torch.bool)
    if visibility.window:
        visible &= distances.abs() < visibility.window
    return visible


def group_slots(num_rows_seen: float, *, on_cpu: bool) -> int:
    """Return about how many slots a group has, if they see so many rows of the context."""
    return max(CPU_GROUP_SLOTS if on_cpu else GPU_GROUP_SLOTS, int(num_rows_seen) // ROWS_PER_GROUP_SLOT)


@dataclass(frozen=True)
class CachedAttention:
    """The attention of one round's block, over a cache that holds the context of the earlier rounds."""

    cache: KVCache
    layer_index: int
    visibility: Visibility

    def __call__(self, queries: Tensor, context: KeysValues, blocks: KeysValues) -> Tensor:
        """Add the new context and then the block to the cache, and return what the block's slots draw from it."""
        # The cache holds [1, heads, slots, head size].
        keys, values = (torch.cat(parts).transpose(0, 1)[None] for parts in zip(context, blocks, strict=True))
        keys, values = (states[0].transpose(0, 1) for states in self.cache.update(keys, values, self.layer_index))
        positions = torch.arange(len(keys), device=keys.device)
        attention_mask = is_visible(positions[-len(queries) :, None] - positions, self.visibility)
        return attend(queries, keys, values, attention_mask)


class _Group(NamedTuple):
    anchors: slice
    rows: range  # of the context

    @property
    def num_anchors(self) -> int:
        return int(self.anchors.stop - self.anchors.start)


class GroupedAttention:
    """The attention of all of a batch's blocks. Layers with the same visibility share one, and so its masks."""

    def __init__(self, batch: Batch, block_size: int, visibility: Visibility) -> None:
        self.batch = batch
        self.block_size = block_size
        self.visibility = visibility
        self.groups = list(self._groups())
        keys_by_group = [self._key_indices(group) for group in self.groups]
        self.key_counts = [len(keys) for keys in keys_by_group]
        # Into the context's rows, followed by the slots of all blocks.
        key_indices = torch.cat([torch.zeros(0, dtype=torch.long), *keys_by_group])
        self.key_indices = upload(key_indices, batch.anchors.device)
        self._kept_masks: list[Tensor] = []

    def __call__(self, queries: Tensor, context: KeysValues, blocks: KeysValues) -> Tensor:
        """Return what `queries` [slots, heads, head size] draw from the context's rows and from the blocks' slots."""
        dtype = blocks[1].dtype  # a norm may have undone autocast in the queries and keys
        keys, values = (torch.cat(parts).to(dtype) for parts in zip(context, blocks, strict=True))
        if not self.groups:  # every weight must still get a gradient
            return queries + keys.sum() + values.sum()
        # The heads that share their keys are run as more queries of one head, as every kernel takes that with a mask.
        num_key_heads = keys.shape[1]
        heads_per_key = queries.shape[1] // num_key_heads
        stacked = queries.to(dtype).unflatten(1, (num_key_heads, -1)).transpose(0, 1).flatten(1, 2)[None]
        calls = zip(
            stacked.split([group.num_anchors * self.block_size * heads_per_key for group in self.groups], dim=2),
            self._by_group(keys),
            self._by_group(values),
            self._masks(heads_per_key, dtype),
            strict=True,
        )
        attended: Tensor = torch.cat([scaled_dot_product_attention(*call) for call in calls], dim=2)
        return torch.unflatten(attended[0], 1, (-1, heads_per_key)).transpose(0, 1).flatten(1, 2)

    def _groups(self) -> Iterator[_Group]:
        batch = self.batch
        window = self.visibility.window
        for span in batch.spans:
            length = span.rows.stop - span.rows.start
            num_slots = group_slots(min(length, window or length), on_cpu=batch.anchors.is_cpu)
            group_size = max(1, num_slots // self.block_size)
            for start in range(span.anchors.start, span.anchors.stop, group_size):
                anchors = slice(start, min(start + group_size, span.anchors.stop))
                anchor_rows = batch.anchor_rows[anchors]
                first_row = max(span.rows.start, anchor_rows[0] + 1 - window) if window else span.rows.start
                yield _Group(anchors, range(first_row, anchor_rows[-1] + 1))

    def _key_indices(self, group: _Group) -> Tensor:
        """Return a group's keys: its context, its blocks, and then its last key again as padding."""
        first_slot = len(self.batch.tokens) + group.anchors.start * self.block_size
        slots = range(first_slot, first_slot + group.num_anchors * self.block_size)
        num_padding = -(len(group.rows) + len(slots)) % KEY_ALIGNMENT
        return torch.cat([_as_tensor(group.rows), _as_tensor(slots), torch.full([num_padding], slots[-1])])

    def _by_group(self, states: Tensor) -> Iterable[Tensor]:
        """Return each group's keys or values as [1, heads, keys, head size]."""
        if torch.is_grad_enabled():
            # One gather has one gradient, where a gather for each group would have one as large as the whole context.
            gathered: Iterable[Tensor] = states.index_select(0, self.key_indices).split(self.key_counts)
        else:  # one group at a time, as an evaluation unrolls every anchor of a reply
            gathered = (states.index_select(0, indices) for indices in self.key_indices.split(self.key_counts))
        return (group.transpose(0, 1)[None] for group in gathered)

    def _masks(self, heads_per_key: int, dtype: torch.dtype) -> Iterable[Tensor]:
        """Return each group's mask. Autograd keeps them, so in training all layers share theirs."""
        if not torch.is_grad_enabled():
            return self._make_masks(heads_per_key, dtype)
        if not self._kept_masks:
            self._kept_masks = list(self._make_masks(heads_per_key, dtype))
        return self._kept_masks

    def _make_masks(self, heads_per_key: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield what is added to each group's scores. Of a boolean mask, each layer would keep a copy."""
        batch = self.batch
        device = batch.anchors.device
        slots = torch.arange(self.block_size, device=device)
        largest_group = max(group.num_anchors for group in self.groups)
        is_same_block = torch.eye(largest_group, dtype=torch.bool, device=device)[:, None, :, None]
        sees_slot = (is_same_block & is_visible(slots[:, None] - slots, self.visibility)[:, None]).flatten(2)

        for group, num_keys in zip(self.groups, self.key_counts, strict=True):
            anchors = batch.anchors[group.anchors, None, None]
            rows_back = anchors - torch.arange(group.rows.start, group.rows.stop, device=device)
            sees_row = (rows_back >= 0) & is_visible(rows_back + 1 + slots[:, None], self.visibility)
            num_slots = len(anchors) * self.block_size
            sees_key = torch.cat([sees_row, sees_slot[: len(anchors), :, :num_slots]], dim=-1)
            sees_key = pad(sees_key, (0, num_keys - sees_key.shape[-1]))  # no slot sees the padding
            shape = (len(anchors), self.block_size, heads_per_key, num_keys)
            mask = torch.full(shape, -torch.inf, dtype=dtype, device=device)
            yield mask.masked_fill_(sees_key[:, :, None], 0).view(-1, num_keys)


def _as_tensor(indices: range) -> Tensor:
    return torch.arange(indices.start, indices.stop)
