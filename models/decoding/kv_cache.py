"""A key-value cache that is written in place and can roll back, for targets and drafters alike.

transformers' default cache copies itself at every step, which in a large batch costs as much as the model.
Layers with a sliding window keep all their entries too: their mask hides the old ones.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedConfig

from drafthead.models.device import upload


def key_value_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """Return a layer's number of key-value heads, and their size."""
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return key_heads, head_size


class RowMove(NamedTuple):
    """The first `length` slots of a row in one cache, and the row of another cache that they go to."""

    from_row: int
    to_row: int
    length: int


class _Layer(DynamicLayer):
    """One layer's cache. `keys` and `values` are views of the used slots of two [rows, heads, slots, size] buffers."""

    def __init__(self, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.capacity = capacity
        self.length = 0
        self.buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.length
        end = start + key_states.shape[2]
        self.reserve((key_states, value_states), len(key_states), end)
        key_buffer, value_buffer = self.buffers
        key_buffer[:, :, start:end] = key_states
        value_buffer[:, :, start:end] = value_states
        return self.set_length(end)

    def reserve(self, like: Sequence[Tensor], rows: int, slots: int) -> None:
        """Make room for so many slots. New buffers take their heads, dtype and device from `like`."""
        if self.buffers and slots <= self.capacity:
            return
        if slots > self.capacity:
            self.capacity = 2 * slots
        grown = [states.new_zeros(rows, states.shape[1], self.capacity, states.shape[3]) for states in like]
        for new, old in zip(grown, self.buffers, strict=False):  # There are no old ones at first.
            new[:, :, : self.length] = old[:, :, : self.length]
        self.buffers = grown
        self.is_initialized = True

    def set_length(self, length: int) -> tuple[Tensor, Tensor]:
        """Mark the first `length` slots as used, and return their keys and values."""
        keys, values = (buffer[:, :, :length] for buffer in self.buffers)
        self.length = length
        self.keys = keys
        self.values = values
        return keys, values


class KVCache(Cache):
    """The keys and values of all layers, in the form that transformers' models take."""

    layers: list[_Layer]  # type: ignore[assignment]

    def __init__(self, capacity: int = 0) -> None:
        """Reserve `capacity` slots at the first use, and more whenever they run out."""
        self._new_layer = partial(_Layer, capacity)
        super().__init__(layer_class_to_replicate=self._new_layer)  # type: ignore[arg-type]

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` slots."""
        for layer in self.layers:
            layer.set_length(length)

    def keep_slots(self, start: int, offsets: Sequence[int]) -> None:
        """Of the slots from `start` on, keep those at these ascending offsets, and close the gaps."""
        has_gaps = offsets[-1] >= len(offsets)
        if has_gaps:
            slots = [start + offset for offset in offsets]
            for layer in self.layers:
                for buffer in layer.buffers:
                    buffer[:, :, start : start + len(slots)] = buffer[:, :, slots]
        self.truncate(start + len(offsets))

    def rearrange(self, kept: Sequence[int], rows: int, end: int, capacity: int) -> None:
        """Move into `rows` rows of `capacity` slots. The `kept` rows come first, and their last slots end at `end`."""
        self._new_layer = partial(_Layer, capacity)
        for layer in self.layers:
            old_buffers = layer.buffers
            old_end = layer.length
            num_slots = min(end, old_end)
            kept_rows = upload(torch.tensor(kept, dtype=torch.long), old_buffers[0].device)
            layer.buffers = []
            layer.capacity = capacity
            layer.reserve(old_buffers, rows, end)
            for new, old in zip(layer.buffers, old_buffers, strict=True):
                new[: len(kept), :, end - num_slots : end] = old[kept_rows, :, old_end - num_slots : old_end]
            layer.set_length(end)

    def excerpt(self, row: int, slots: slice) -> "KVCache":
        """Return a cache of one row, with a copy of these slots."""
        copy = KVCache(slots.stop - slots.start)
        for index, layer in enumerate(self.layers):
            keys, values = (buffer[row : row + 1, :, slots] for buffer in layer.buffers)
            copy.update(keys, values, index)
        return copy

    def repeat_row(self, source: "KVCache", rows: int) -> None:
        """Begin each of so many rows with the one row of `source`."""
        for index, layer in enumerate(source.layers):
            keys, values = (buffer[:, :, : layer.length].expand(rows, -1, -1, -1) for buffer in layer.buffers)
            self.update(keys, values, index)

    def copy_rows(self, source: "KVCache", moves: Sequence[RowMove], rows: int, end: int) -> None:
        """Copy texts from `source` into this cache of so many `rows`, so that each ends at slot `end`."""
        while len(self.layers) < len(source.layers):
            self.layers.append(self._new_layer())
        for layer, source_layer in zip(self.layers, source.layers, strict=True):
            layer.reserve(source_layer.buffers, rows, end)
            for buffer, source_buffer in zip(layer.buffers, source_layer.buffers, strict=True):
                for from_row, to_row, length in moves:
                    buffer[to_row, :, end - length : end] = source_buffer[from_row, :, :length]
            layer.set_length(end)
