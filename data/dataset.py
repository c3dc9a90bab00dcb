"""Prepared documents with the source of their features: the cache on disk, or the live target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from drafthead.data.shards import Shard
from drafthead.models.batch import Batch, Document, Features, pack
from drafthead.models.target.manager import TargetManager


class PreparedDataset:
    """Only the lengths are in memory. A document is read from its shard each time that it is asked for."""

    def __init__(self, shards: Sequence[Shard], target: TargetManager, taps: Sequence[int], cached: bool) -> None:
        self.shards, self.target, self.taps, self.cached = shards, target, taps, cached
        lengths = [shard.lengths() for shard in shards]
        self.lengths: list[int] = [length for own in lengths for length in own.tolist()]
        self._starts = np.cumsum([0, *self.lengths])
        self._firsts = np.cumsum([0, *map(len, lengths)])

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Document]:
        return (document for shard in self.shards for document in shard.documents())

    def __getitem__(self, index: int) -> Document:
        shard, start, _ = self._place(index)
        return shard.document(slice(start, start + self.lengths[index]))

    def batch(self, indices: Sequence[int], depth: int) -> Batch:
        """Return these documents on the device, with features that are known to be finite."""
        batch = self.with_features(self.read(indices, depth).to(self.target.ends.device))
        if not self.cached:
            self.target.loaded().require_finite(batch.features, batch.tokens, batch.lengths)
        return batch

    def read(self, indices: Sequence[int], depth: int) -> Batch:
        """Return all that the disk holds of these documents, on the host. Any thread may call it."""
        features = [self._cached(index) for index in indices] if self.cached else None
        return pack([self[index] for index in indices], features, depth, torch.device("cpu"))

    def with_features(self, batch: Batch) -> Batch:
        """Complete a batch that `read` gave and that is now on the device. Live features are not checked."""
        if self.cached:
            return batch
        return replace(batch, features=self.target.loaded().extract(batch.tokens, batch.lengths, self.taps))

    def _cached(self, index: int) -> Features:
        shard, start, before = self._place(index)
        first_row = start - before  # a document's last token has no row
        return shard.features(slice(first_row, first_row + self.lengths[index] - 1), self.taps)

    def _place(self, index: int) -> tuple[Shard, int, int]:
        """A document's shard, and the tokens and the documents before it there."""
        number = int(self._firsts.searchsorted(index, "right")) - 1
        first = int(self._firsts[number])
        return self.shards[number], int(self._starts[index] - self._starts[first]), index - first
