"""A key-value cache that is written in place and can roll back, for targets and drafters alike.

transformers' default cache copies itself at every step, which in a large batch costs as much as the model.
Layers with a sliding window keep all their entries too: their mask hides the old ones.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, PreTrainedConfig

from drafthead.models.device import upload


def key_value_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """A layer's number of key-value heads, and their size."""
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return key_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


class _Layer(DynamicLayer):
    """`keys` and `values` are views of the used slots of two [rows, heads, slots, size] buffers."""

    def __init__(self, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.capacity, self.length = capacity, 0
        self.buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, end = self.length, self.length + key_states.shape[2]
        self.reserve((key_states, value_states), len(key_states), end)
        self.buffers[0][:, :, start:end] = key_states
        self.buffers[1][:, :, start:end] = value_states
        return self.use(end)

    def reserve(self, like: Sequence[Tensor], rows: int, slots: int) -> None:
        if self.buffers and slots <= self.capacity:
            return
        self.capacity = self.capacity if slots <= self.capacity else 2 * slots
        grown = [states.new_zeros(rows, states.shape[1], self.capacity, states.shape[3]) for states in like]
        for new, old in zip(grown, self.buffers, strict=False):
            new[:, :, : self.length] = old[:, :, : self.length]
        self.buffers, self.is_initialized = grown, True

    def use(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer[:, :, :length] for buffer in self.buffers)
        self.length, self.keys, self.values = length, keys, values
        return keys, values


class KVCache(Cache):
    layers: list[_Layer]  # type: ignore[assignment]

    def __init__(self, capacity: int = 0) -> None:
        """`capacity` slots are reserved at first use, and more whenever they run out."""
        self._new_layer = partial(_Layer, capacity)
        super().__init__(layer_class_to_replicate=self._new_layer)  # type: ignore[arg-type]

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` slots."""
        for layer in self.layers:
            layer.use(length)

    def keep_slots(self, start: int, offsets: Sequence[int]) -> None:
        """Of the slots from `start` on, keep those at these ascending offsets, and close the gaps."""
        if offsets[-1] >= len(offsets):
            slots = [start + offset for offset in offsets]
            for buffer in (buffer for layer in self.layers for buffer in layer.buffers):
                buffer[:, :, start : start + len(slots)] = buffer[:, :, slots]
        self.truncate(start + len(offsets))

    def rearrange(self, kept: Sequence[int], rows: int, end: int, capacity: int) -> None:
        """Move into `rows` rows of `capacity` slots. The `kept` rows come first, and their last slots end at `end`."""
        self._new_layer = partial(_Layer, capacity)
        for layer in self.layers:
            old, slots = layer.buffers, min(end, layer.length)
            index = upload(torch.tensor(kept, dtype=torch.long), old[0].device)
            layer.buffers, layer.capacity = [], capacity
            layer.reserve(old, rows, end)
            for buffer, filled in zip(layer.buffers, old, strict=True):
                buffer[: len(kept), :, end - slots : end] = filled[index, :, layer.length - slots : layer.length]
            layer.use(end)

    def excerpt(self, row: int, slots: slice) -> "KVCache":
        """Return a cache of one row, with a copy of these slots."""
        copy = KVCache(slots.stop - slots.start)
        for index, layer in enumerate(self.layers):
            keys, values = (buffer[row : row + 1, :, slots] for buffer in layer.buffers)
            copy.update(keys, values, index)
        return copy

    def repeat_row(self, source: "KVCache", rows: int) -> None:
        """Begin each of so many rows with the one row of `source`."""
        for index, origin in enumerate(source.layers):
            keys, values = (buffer[:, :, : origin.length].expand(rows, -1, -1, -1) for buffer in origin.buffers)
            self.update(keys, values, index)

    def copy_rows(self, source: "KVCache", moves: Sequence[tuple[int, int, int]], rows: int, end: int) -> None:
        """For each (from, to, n), copy the first n slots of a row of `source` so that they end at slot `end`."""
        self.layers += [self._new_layer() for _ in source.layers[len(self.layers) :]]
        for layer, origin in zip(self.layers, source.layers, strict=True):
            layer.reserve(origin.buffers, rows, end)
            for buffer, filled in zip(layer.buffers, origin.buffers, strict=True):
                for source_row, row, slots in moves:
                    buffer[row, :, end - slots : end] = filled[source_row, :, :slots]
            layer.use(end)
