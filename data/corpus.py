"""Prepared documents with the source of their features: the cache on disk, or the live target."""

from collections.abc import Sequence

from drafthead.data.store import Shard
from drafthead.models.batch import Batch, Document, pack
from drafthead.models.features import Features
from drafthead.models.target import Target


class Corpus:
    def __init__(self, shards: Sequence[Shard], target: Target, taps: Sequence[int], cached: bool) -> None:
        self.target, self.taps, self.cached = target, taps, cached
        self.documents: list[Document] = []
        self._places: list[tuple[Shard, slice]] = []
        for shard in shards:
            start = 0
            for document in shard.documents():
                self.documents.append(document)
                self._places.append((shard, slice(start, start := start + len(document) - 1)))

    def batch(self, indices: Sequence[int], depth: int) -> Batch:
        documents = [self.documents[i] for i in indices]
        return pack(documents, [self._features(i) for i in indices], depth, self.target.device)

    def _features(self, index: int) -> Features:
        if not self.cached:
            return self.target.features(self.documents[index].tokens, self.taps)
        shard, rows = self._places[index]
        return shard.features(rows, self.taps)
