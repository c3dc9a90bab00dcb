"""The texts that a target decodes at once. A text may join or leave at any step.

Each has a row of the cache, and all end in the same slot. So one step writes one slot, and a model sees an ordinary
batch that is padded on the left.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.models.batch import Features
from drafthead.models.causal_lm import probe_tokens, relative_error
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.device import upload
from drafthead.models.target.attention import CachedTexts
from drafthead.models.target.batching import PACKED, PROBE_ROUNDINGS, UNFIT
from drafthead.models.target.model import Target

PREFILL_TOKENS = 1024
HEADROOM = 64  # steps until the cache is copied, which also drops the slots that no text uses any more
# Dropping free rows copies the cache too, so it waits until no more than this share is in use.
SHRINK_AT = 0.85


class Continued(NamedTuple):
    """A prompt whose first tokens the target has read before."""

    start: KVCache
    rest: list[int]


class DecodingBatch:
    def __init__(self, target: Target, taps: Sequence[int], masked: bool | None = None) -> None:
        """A `masked` batch uses the model's own attention, which reads the padding too. By default a probe decides."""
        self.target, self.taps = target, taps
        self.masked = _needs_mask(target) if masked is None else masked
        self._cache = KVCache()
        self._rows = self._end = self._capacity = 0
        self._row_of: dict[int, int] = {}  # each text's, by its name
        self._lengths: dict[int, int] = {}
        self._names = count()

    def add(self, prompts: Sequence[list[int]], continued: Sequence[Continued] = ()) -> Iterator[tuple[int, Features]]:
        """Read prompts into free rows, and yield each one's name and features. Then do so for the `continued` texts.

        What all prompts begin with (the system prompt, mostly) is computed once. The rest goes in groups, so that a
        long prompt does not pad all the others. Of a continued text, only the rest is read and has features.
        """
        longest = max([*map(len, prompts), *(text.start.get_seq_length() + len(text.rest) for text in continued)])
        rows = len(self._row_of) + len(prompts) + len(continued)
        if rows != self._rows or longest > self._end:
            self._rearrange(rows, longest)
        shared = _shared_length(prompts) if len(prompts) > 1 else 0
        shared_cache = KVCache(shared)
        opening = [self.target.run(torch.tensor([prompts[0][:shared]]), self.taps, shared_cache)[0]] if shared else []
        for group in _groups([len(prompt) - shared for prompt in prompts], PREFILL_TOKENS) if prompts else ():
            for name, features in self._read(shared_cache, [prompt[shared:] for prompt in prompts[group]]):
                yield name, Features.cat([*opening, features])
        for text in continued:
            yield from self._read(text.start, [text.rest])

    def start_of(self, name: int, length: int) -> KVCache:
        """Return a copy of the keys and values of a text's first tokens."""
        first = self._end - self._lengths[name]
        return self._cache.excerpt(self._row_of[name], slice(first, first + length))

    def release(self, name: int) -> None:
        """Free a text's row."""
        del self._row_of[name], self._lengths[name]

    def step(self, tokens: Mapping[int, int]) -> Features:
        """Add a token to every text, by its name, and return their features in that order."""
        if len(tokens) <= SHRINK_AT * self._rows:
            self._rearrange(len(tokens))
        elif self._end == self._capacity:
            self._rearrange(self._rows)
        ids, lengths = [0] * self._rows, [1] * self._rows  # a free row reads one token, for nothing
        for name, token in tokens.items():
            self._lengths[name] += 1
            ids[self._row_of[name]], lengths[self._row_of[name]] = token, self._lengths[name]
        self._end += 1
        target, positions = self.target, torch.tensor(lengths)[:, None] - 1
        visible = upload(torch.arange(self._end) >= self._end - 1 - positions, target.device) if self.masked else None
        layout = None if self.masked else CachedTexts(lengths)
        features = target.run(torch.tensor(ids)[:, None], self.taps, self._cache, positions, visible, layout)
        return features[upload(torch.tensor([self._row_of[name] for name in tokens]), target.device), 0]

    def _read(self, start: KVCache, rests: Sequence[list[int]]) -> Iterator[tuple[int, Features]]:
        """Read in one pass the texts that go on from this start, and give each a free row."""
        known = start.get_seq_length()
        padded = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rests)), batch_first=True)  # on the right: no mask
        cache = KVCache(known + padded.shape[1])
        cache.repeat_row(start, len(rests))
        output = self.target.run(padded, self.taps, cache)
        free = iter(sorted(set(range(self._rows)) - set(self._row_of.values())))
        moves = [(i, next(free), known + len(rest)) for i, rest in enumerate(rests)]
        self._cache.copy_rows(cache, moves, self._rows, self._end)
        for i, row, length in moves:
            name = next(self._names)
            self._row_of[name], self._lengths[name] = row, length
            yield name, output[i, : length - known]

    def _rearrange(self, rows: int, longest_new: int = 0) -> None:
        """Move the texts to the first rows of a cache with this many, and with no more slots than they need."""
        self._end = max([longest_new, *self._lengths.values()])
        self._rows, self._capacity = rows, self._end + HEADROOM
        names = sorted(self._row_of, key=lambda name: -self._lengths[name])  # neighbours are attended to together
        self._cache.rearrange([self._row_of[name] for name in names], rows, self._end, self._capacity)
        self._row_of = {name: row for row, name in enumerate(names)}


def _needs_mask(target: Target) -> bool:
    """Return False only if attention without a mask runs on this device, and gives this model's true states."""
    if target.batching is not PACKED:
        return True
    probe = probe_tokens(target.model)[0].tolist()

    def states(masked: bool) -> Tensor:
        batch = DecodingBatch(target, (), masked)
        return batch.step({name: probe[-1] for name, _ in batch.add([probe[:9], probe[9:12]])}).final

    expected = states(masked=True)
    try:
        return bool(relative_error(states(masked=False), expected, PROBE_ROUNDINGS))
    except UNFIT:
        return True


def _groups(sizes: Sequence[int], budget: int) -> Iterator[slice]:
    """Yield runs of items that fit the budget when padded to their largest."""
    start, largest = 0, 0
    for i, size in enumerate(sizes):
        largest = max(largest, size)
        if i > start and largest * (i - start + 1) > budget:
            yield slice(start, i)
            start, largest = i, size
    yield slice(start, len(sizes))


def _shared_length(prompts: Sequence[list[int]]) -> int:
    """Return how many tokens all prompts begin with, leaving each at least one of its own."""
    shortest, low, high = min(map(len, prompts)), min(prompts), max(prompts)
    return next((i for i in range(shortest) if low[i] != high[i]), shortest - 1)
