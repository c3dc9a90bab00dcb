"""Documents, the target's hidden states of their rows, and their packing into one batch without padding.

Every shift by one happens here. A document of tokens x0..x4 whose reply is x2..x4 has four rows; its last token is only
ever a label.

    row            0   1   2   3
    tokens         x0  x1  x2  x3      and the target's features at the same position
    next_tokens    x1  x2  x3  x4

At anchor t the target has read row t and written `next_tokens[t]`. Depth k (from 1) then works on row t+k:
it is fed `tokens[t+k]`, predicts `next_tokens[t+k]`, and is taught by the target's state at t+k. Here
anchor 1 predicts x3 and x4 at depths 1 and 2, and anchor 2 predicts x4 at depth 1.

Neighbouring anchors thus work on the same row at different depths. Whatever depends on that row alone is computed once,
in a *slot* that they share. Anchors with gaps between them share nothing, and get a slot for each depth:

    slot                     0   1   2   3   4   5   6   7   8
    row, anchors 0, 1, 2     1   2   3   4   5
    row, anchors 0, 4, 9     1   2   3   5   6   7   10  11  12
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from drafthead.models.device import upload


@dataclass(frozen=True)
class Features:
    """The target's hidden states of some rows, as drafters read them."""

    final: Tensor  # [..., hidden]: the state after the last norm
    taps: dict[int, Tensor]  # each [..., hidden]: tap i is the input of the target's layer i

    def map(self, change: Callable[[Tensor], Tensor]) -> "Features":
        """Return the features with each of their tensors changed."""
        return Features(change(self.final), {layer: change(state) for layer, state in self.taps.items()})

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice | Tensor, ...]) -> "Features":
        return self.map(lambda state: state[index])

    def states(self) -> list[Tensor]:
        """Return the final state and then each tap."""
        return [self.final, *self.taps.values()]

    def to(self, device: torch.device | str) -> "Features":
        """Return the features on this device, without waiting for a GPU."""
        return self.map(lambda state: upload(state, torch.device(device)))

    def split(self, lengths: Sequence[int]) -> list["Features"]:
        """Return views of consecutive runs of rows."""
        return [self[rows] for rows in _consecutive_slices(lengths)]

    def finite_rows(self) -> Tensor:
        """Return whether each row is finite in every state."""
        return torch.stack([state.isfinite().all(-1) for state in self.states()]).all(0)

    @staticmethod
    def cat(parts: Sequence["Features"]) -> "Features":
        """Join the rows of several features, which must have the same taps."""
        final = torch.cat([part.final for part in parts])
        taps = {layer: torch.cat([part.taps[layer] for part in parts]) for layer in parts[0].taps}
        return Features(final, taps)


@dataclass(frozen=True)
class Document:
    """One tokenised conversation."""

    tokens: Tensor  # [length] ids
    supervised: Tensor  # [length] bool: the tokens of replies

    @staticmethod
    def of_reply(prompt: Sequence[int], reply: Sequence[int]) -> "Document":
        """Return the document of one prompt and its reply."""
        tokens = torch.tensor([*prompt, *reply])
        return Document(tokens, supervised=torch.arange(len(tokens)) >= len(prompt))

    def __len__(self) -> int:
        return len(self.tokens)

    def valid(self, depth: int) -> Tensor:
        """Return whether each row has a label at each depth, as [rows, depth].

        Row t has one at depth k if the tokens t+1 to t+k+1 all belong to a reply. A chain thus ends with its reply.
        """
        next_is_supervised = torch.cat([self.supervised[1:], self.supervised.new_zeros(depth)])
        windows = next_is_supervised.unfold(0, depth + 1, 1)
        return windows.cummin(dim=1).values[:, 1:]


@dataclass(frozen=True)
class Span:
    """One document's share of a batch's rows and anchors."""

    rows: slice
    anchors: slice


@dataclass(frozen=True)
class Batch:
    """The rows of several documents, end to end, and the anchors from which a drafter drafts."""

    tokens: Tensor  # [rows]
    next_tokens: Tensor  # [rows]
    positions: Tensor  # [rows], from 0 in each document
    features: Features  # [rows, hidden]
    anchors: Tensor  # [anchors], ascending: the rows that have a label at depth 1, or some of them
    valid: Tensor  # [anchors, depth]: whether that depth has a label
    depth_rows: Tensor  # [anchors, depth]: the row of each depth, or the anchor's own where it is not valid
    spans: list[Span]
    anchor_rows: list[int]  # `anchors` on the host, which can then cut the batch without waiting for the device
    has_gaps: bool = False  # whether `select_anchors` has left out some anchors

    @property
    def depth(self) -> int:
        """The number of depths that each anchor is unrolled to."""
        return self.valid.shape[1]

    @property
    def labels(self) -> Tensor:
        """The token [anchors, depth] that each depth should predict."""
        return self.next_tokens[self.depth_rows]

    @property
    def previous_tokens(self) -> Tensor:
        """The token [anchors, depth] before each label. At depth 1 that is the one which the target has written."""
        return self.tokens[self.depth_rows]

    @property
    def lengths(self) -> list[int]:
        """The number of rows of each document."""
        return [span.rows.stop - span.rows.start for span in self.spans]

    @property
    def slot_stride(self) -> int:
        """The number of slots from one anchor's first depth to the next anchor's."""
        return self.depth if self.has_gaps else 1

    def slots(self, depth_index: int) -> slice:
        """Return the slots of all anchors at one depth.

        Where an anchor has no label at this depth, its slot may work on an unrelated row. Mask those with `valid`.
        """
        return slice(depth_index, depth_index + len(self.anchors) * self.slot_stride, self.slot_stride)

    def slot_rows(self) -> Tensor:
        """Return the row [slots] that each slot works on."""
        # A depth without a label has its anchor's own row. `maximum` moves that on to the row of depth 1, so that every
        # slot works on a row of a reply.
        first_rows = self.depth_rows[:, :1]
        if self.has_gaps:
            return self.depth_rows.maximum(first_rows).flatten()
        # Each anchor brings the slot of its depth 1, and the last anchor also those of its other depths.
        beyond_last_anchor = self.depth_rows[-1:, 1:].maximum(first_rows[-1:])
        return torch.cat([first_rows.flatten(), beyond_last_anchor.flatten()])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with each of its tensors changed."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors.items()}
        return replace(self, features=self.features.map(change), **changed)

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on this device, without waiting for a GPU."""
        return self.map(lambda tensor: upload(tensor, device))

    def select_anchors(self, indices: Sequence[int]) -> "Batch":
        """Return the batch with all its rows, and only the anchors at these ascending indices into `anchors`."""
        if len(indices) == len(self.anchors):
            return self
        selected = upload(torch.tensor(indices, dtype=torch.long), self.anchors.device)
        spans = []
        for span in self.spans:
            anchors = slice(bisect_left(indices, span.anchors.start), bisect_left(indices, span.anchors.stop))
            spans.append(Span(span.rows, anchors))
        return replace(
            self,
            anchors=self.anchors[selected],
            valid=self.valid[selected],
            depth_rows=self.depth_rows[selected],
            spans=spans,
            anchor_rows=[self.anchor_rows[index] for index in indices],
            has_gaps=True,
        )

    def pieces(self, max_anchors: float) -> list["Batch"]:
        """Share the anchors evenly among batches of at most so many. Each has only the rows that its anchors need."""
        num_pieces = math.ceil(len(self.anchors) / max_anchors)
        if num_pieces <= 1:
            return [self]
        edges = [len(self.anchors) * index // num_pieces for index in range(num_pieces + 1)]
        return [self._piece(slice(start, stop)) for start, stop in pairwise(edges)]

    def _piece(self, anchors: slice) -> "Batch":
        spans = [span for span in self.spans if span.anchors.start < anchors.stop and anchors.start < span.anchors.stop]
        last_row = self.anchor_rows[anchors.stop - 1] + self.depth
        rows = slice(spans[0].rows.start, min(spans[-1].rows.stop, last_row + 1))
        return replace(
            self,
            tokens=self.tokens[rows],
            next_tokens=self.next_tokens[rows],
            positions=self.positions[rows],
            features=self.features[rows],
            anchors=self.anchors[anchors] - rows.start,
            valid=self.valid[anchors],
            depth_rows=self.depth_rows[anchors] - rows.start,
            spans=[Span(_within(span.rows, rows), _within(span.anchors, anchors)) for span in spans],
            anchor_rows=[row - rows.start for row in self.anchor_rows[anchors]],
        )


def pack(documents: Sequence[Document], features: Sequence[Features] | None, depth: int, device: torch.device) -> Batch:
    """Join documents into a batch, each with the features of its rows (all its tokens but the last).

    Without `features`, the batch gets empty ones.
    """
    valid_by_document = [document.valid(depth) for document in documents]
    row_slices = _consecutive_slices([len(valid) for valid in valid_by_document])
    anchor_slices = _consecutive_slices([int(valid[:, 0].sum()) for valid in valid_by_document])
    valid_by_row = torch.cat(valid_by_document)
    anchors = valid_by_row[:, 0].nonzero().squeeze(1)
    valid = valid_by_row[anchors]
    batch = Batch(
        tokens=torch.cat([document.tokens[:-1] for document in documents]),
        next_tokens=torch.cat([document.tokens[1:] for document in documents]),
        positions=torch.cat([torch.arange(len(document) - 1) for document in documents]),
        features=Features(torch.empty(len(valid_by_row), 0), {}) if features is None else Features.cat(features),
        anchors=anchors,
        valid=valid,
        depth_rows=anchors[:, None] + torch.arange(1, depth + 1).where(valid, 0),
        spans=list(map(Span, row_slices, anchor_slices)),
        anchor_rows=anchors.tolist(),
    )
    return batch.to(device)


def group_by_budget(order: Iterable[int], lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Group documents, in this order, up to a budget of tokens. None is ever split: a longer one goes alone."""
    group: list[int] = []
    num_tokens = 0
    for index in order:
        if group and num_tokens + lengths[index] > budget:
            yield group
            group = []
            num_tokens = 0
        group.append(index)
        num_tokens += lengths[index]
    if group:
        yield group


def _consecutive_slices(lengths: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def _within(part: slice, whole: slice) -> slice:
    """Return where the overlap of two slices lies, counted from the start of `whole`."""
    return slice(max(part.start, whole.start) - whole.start, min(part.stop, whole.stop) - whole.start)
