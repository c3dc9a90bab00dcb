"""The prepared documents of one split, and their batches with the target's hidden states."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import chain

import numpy as np
import torch

from drafthead.data.hidden_states.source import HiddenStateSource
from drafthead.data.shards import Shard, StoredDocument
from drafthead.models.batch import Batch, Document, pack


class PreparedDataset:
    """A sequence of documents, each read from its shard on demand. Only their lengths are kept in memory."""

    def __init__(self, shards: Sequence[Shard], hidden_states: HiddenStateSource) -> None:
        self.shards = shards
        self.hidden_states = hidden_states
        self.target = hidden_states.target
        self.lengths: list[int] = []
        documents_before_shard = []
        for shard in shards:
            documents_before_shard.append(len(self.lengths))
            self.lengths += shard.lengths().tolist()
        self._documents_before_shard = np.array(documents_before_shard)
        self._tokens_before_document = np.cumsum([0, *self.lengths])
        self._stored_indices: Sequence[int] = range(len(self.lengths))  # of its documents, among those of the shards

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Document]:
        wanted = set(self._stored_indices)
        documents = chain.from_iterable(shard.documents() for shard in self.shards)
        return (document for index, document in enumerate(documents) if index in wanted)

    def __getitem__(self, index: int) -> Document:
        return self._stored_document(index).document

    def subset(self, indices: Sequence[int]) -> "PreparedDataset":
        """Return the dataset of only these documents, whose indices must ascend."""
        subset = copy(self)
        subset.lengths = [self.lengths[index] for index in indices]
        subset._stored_indices = [self._stored_indices[index] for index in indices]
        return subset

    def batch(self, indices: Sequence[int], depth: int) -> Batch:
        """Return these documents as a batch on the device, with hidden states that are known to be finite."""
        self.hidden_states.open()
        batch = self.read(indices, depth).to(self.target.embed_head.device)
        batch = self.hidden_states.complete(batch)
        self.hidden_states.require_finite(batch)
        return batch

    def read(self, indices: Sequence[int], depth: int) -> Batch:
        """Return these documents as a batch on the host. Any thread may call this, once `hidden_states` is open.

        Move the batch to the device, and pass it to `hidden_states.complete`, before using its hidden states.
        """
        stored_documents = [self._stored_document(index) for index in indices]
        features = self.hidden_states.fetch(stored_documents)
        documents = [stored.document for stored in stored_documents]
        return pack(documents, features, depth, torch.device("cpu"))

    def _stored_document(self, index: int) -> StoredDocument:
        length = self.lengths[index]
        index = self._stored_indices[index]
        shard_index = int(self._documents_before_shard.searchsorted(index, "right")) - 1
        first_in_shard = int(self._documents_before_shard[shard_index])
        start = int(self._tokens_before_document[index] - self._tokens_before_document[first_in_shard])
        shard = self.shards[shard_index]
        # A document's last token has no row, so each earlier document has one row fewer than it has tokens.
        first_row = start - (index - first_in_shard)
        return StoredDocument(
            document=shard.document(slice(start, start + length)),
            shard=shard,
            rows=slice(first_row, first_row + length - 1),
        )
