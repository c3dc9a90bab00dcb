"""Documents, and their packing into one row without padding. Every shift by one happens here.

A document of tokens x0..x4 whose reply is x2..x4 has four rows; its last token is only ever a label.

    row            0   1   2   3
    tokens         x0  x1  x2  x3      and the target's features at the same position
    next_tokens    x1  x2  x3  x4

At anchor t the target has read row t and written `next_tokens[t]`. Depth k (from 1) then works on row t+k:
it is fed `tokens[t+k]`, predicts `next_tokens[t+k]`, and is taught by the target's state at t+k. Here
anchor 1 predicts x3 and x4 at depths 1 and 2, and anchor 2 predicts x4 at depth 1.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from drafthead.models.device import upload

# The target's hidden states, as drafters read them.


@dataclass(frozen=True)
class Features:
    """Tap `i` is the input of the target's layer `i`; `final` is its state after the last norm."""

    final: Tensor  # [..., hidden]
    taps: dict[int, Tensor]  # each [..., hidden]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Features":
        return Features(change(self.final), {layer: change(state) for layer, state in self.taps.items()})

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice | Tensor, ...]) -> "Features":
        return self.map(lambda state: state[index])

    def states(self) -> list[Tensor]:
        return [self.final, *self.taps.values()]

    def to(self, device: torch.device | str) -> "Features":
        return self.map(lambda state: upload(state, torch.device(device)))

    def split(self, lengths: Sequence[int]) -> list["Features"]:
        """Return views of consecutive runs of rows."""
        return [self[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]

    def finite_rows(self) -> Tensor:
        """Return whether each row is finite in every state."""
        return torch.stack([state.isfinite().all(-1) for state in self.states()]).all(0)

    @staticmethod
    def cat(parts: Sequence["Features"]) -> "Features":
        return Features(
            torch.cat([part.final for part in parts]),
            {layer: torch.cat([part.taps[layer] for part in parts]) for layer in parts[0].taps},
        )


@dataclass(frozen=True)
class Document:
    tokens: Tensor  # [length] ids
    supervised: Tensor  # [length] bool: the tokens of replies

    @staticmethod
    def of_reply(prompt: Sequence[int], reply: Sequence[int]) -> "Document":
        return Document(torch.tensor([*prompt, *reply]), torch.arange(len(prompt) + len(reply)) >= len(prompt))

    def __len__(self) -> int:
        return len(self.tokens)

    def valid(self, depth: int) -> Tensor:
        """[rows, depth]: whether everything from a row's next token to that depth's label is one reply."""
        written = torch.cat([self.supervised[1:], self.supervised.new_zeros(depth)])
        return written.unfold(0, depth + 1, 1).cummin(dim=1).values[:, 1:]


@dataclass(frozen=True)
class Span:
    """One document's share of a batch's rows and anchors."""

    rows: slice
    anchors: slice


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [rows]
    next_tokens: Tensor  # [rows]
    positions: Tensor  # [rows], from 0 in each document
    features: Features  # [rows, hidden]
    anchors: Tensor  # [anchors]: the rows that have a label at depth 1
    valid: Tensor  # [anchors, depth]
    depth_rows: Tensor  # [anchors, depth]: the row of each depth, or the anchor's own where it is not valid
    spans: list[Span]
    anchor_rows: list[int]  # `anchors` on the host, which can then cut the batch without waiting for the device

    @property
    def depth(self) -> int:
        return self.valid.shape[1]

    @property
    def labels(self) -> Tensor:
        return self.next_tokens[self.depth_rows]

    @property
    def lengths(self) -> list[int]:
        """The rows of each document."""
        return [span.rows.stop - span.rows.start for span in self.spans]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with each of its tensors changed."""
        changed: dict[str, Any] = {name: change(own) for name, own in vars(self).items() if isinstance(own, Tensor)}
        return replace(self, features=self.features.map(change), **changed)

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on this device, without waiting for a GPU."""
        return self.map(lambda tensor: upload(tensor, device))

    def pieces(self, most: float) -> list["Batch"]:
        """Share the anchors evenly among batches of at most so many. Each has the rows that its own need."""
        count = math.ceil(len(self.anchors) / most)
        edges = [len(self.anchors) * i // count for i in range(count + 1)] if count > 1 else []
        return [self._piece(slice(*pair)) for pair in pairwise(edges)] or [self]

    def _piece(self, own: slice) -> "Batch":
        spans = [span for span in self.spans if span.anchors.start < own.stop and own.start < span.anchors.stop]
        rows = slice(spans[0].rows.start, min(spans[-1].rows.stop, self.anchor_rows[own.stop - 1] + self.depth + 1))
        return Batch(
            tokens=self.tokens[rows],
            next_tokens=self.next_tokens[rows],
            positions=self.positions[rows],
            features=self.features[rows],
            anchors=self.anchors[own] - rows.start,
            valid=self.valid[own],
            depth_rows=self.depth_rows[own] - rows.start,
            spans=[Span(_within(span.rows, rows), _within(span.anchors, own)) for span in spans],
            anchor_rows=[row - rows.start for row in self.anchor_rows[own]],
        )


def _within(part: slice, whole: slice) -> slice:
    return slice(max(part.start, whole.start) - whole.start, min(part.stop, whole.stop) - whole.start)


def pack(documents: Sequence[Document], features: Sequence[Features] | None, depth: int, device: torch.device) -> Batch:
    """Join documents, each with the features of its rows (all its tokens but the last). None leaves those empty."""
    valid_by_document = [document.valid(depth) for document in documents]
    row_starts = [0, *accumulate(len(valid) for valid in valid_by_document)]
    anchor_starts = [0, *accumulate(int(valid[:, 0].sum()) for valid in valid_by_document)]
    valid = torch.cat(valid_by_document)
    anchors = valid[:, 0].nonzero().squeeze(1)
    return Batch(
        tokens=torch.cat([document.tokens[:-1] for document in documents]),
        next_tokens=torch.cat([document.tokens[1:] for document in documents]),
        positions=torch.cat([torch.arange(len(document) - 1) for document in documents]),
        features=Features(torch.empty(len(valid), 0), {}) if features is None else Features.cat(features),
        anchors=anchors,
        valid=valid[anchors],
        depth_rows=anchors[:, None] + torch.arange(1, depth + 1) * valid[anchors],
        spans=[Span(slice(*row_starts[i : i + 2]), slice(*anchor_starts[i : i + 2])) for i in range(len(documents))],
        anchor_rows=anchors.tolist(),
    ).to(device)


def fill(order: Iterable[int], lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Group documents up to a budget of tokens. None is ever split: a longer one goes alone."""
    group: list[int] = []
    used = 0
    for index in order:
        if group and used + lengths[index] > budget:
            yield group
            group, used = [], 0
        group.append(index)
        used += lengths[index]
    if group:
        yield group
