"""The criterion on all of a batch's logits, of which only one chunk exists at a time.

Autograd would keep every chunk until the backward pass, so their gradient is taken along with the loss.
`models/batch.py` explains the slots by which the chunks go.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from drafthead.models.batch import Batch
from drafthead.models.device import upload
from drafthead.models.drafters.base import LogitBias, Predictions
from drafthead.train.criteria import TeacherTargets

if TYPE_CHECKING:
    from drafthead.train.loss import Objective


class LogitLoss(NamedTuple):
    """The loss on a batch's logits, and what was found on the way."""

    loss: Tensor
    weights: Tensor  # [anchors, depth]: the method's `prediction_weights`, or ones
    predictions: Predictions


class Grid:
    """Lays the predictions of a batch out as [slots, columns], so that those of one slot share what they are taught.

    Column k holds the prediction that reaches the slot at depth index k. For anchors a, b and c at a depth of 2:

        slot      0   1   2   3
        column 0  a   b   c   -
        column 1  -   a   b   c

    Anchors with gaps share no slot, so their grid may be flat: one column, with a slot for each prediction.
    """

    def __init__(self, batch: Batch, num_heads: int, keeps_anchors_whole: bool) -> None:
        """Lay the batch out. With `keeps_anchors_whole`, all depths of an anchor lie in one chunk."""
        assert num_heads == 1 or not keeps_anchors_whole, "A method with several heads cannot weigh its predictions."
        # A batch with gaps gives each anchor slots of its own, side by side.
        self.batch = replace(batch, has_gaps=True) if keeps_anchors_whole else batch
        self.rows = self.batch.slot_rows()
        # A column for each depth would be mostly empty if the anchors have gaps. Only separate heads need that.
        self.is_flat = self.batch.has_gaps and num_heads == 1
        self.num_columns = 1 if self.is_flat else batch.depth

    def by_slot(self, by_anchor: Tensor) -> Tensor:
        """Turn [anchors, depth, ...] into [slots, columns, ...], with zeros where no prediction lies."""
        if self.is_flat:
            return by_anchor.flatten(0, 1)[:, None]
        by_slot = by_anchor.new_zeros(len(self.rows), *by_anchor.shape[1:])
        for depth_index in range(self.batch.depth):
            by_slot[self.batch.slots(depth_index), depth_index] = by_anchor[:, depth_index]
        return by_slot

    def by_depth(self, by_slot: Tensor) -> Tensor:
        """View [slots, columns] as [n, depth]: a flat grid gets a row for each anchor, and any other is unchanged."""
        return by_slot.view(-1, self.batch.depth)

    def by_anchor(self, by_slot: Tensor) -> Tensor:
        """Undo `by_slot`."""
        depth = self.batch.depth
        if self.is_flat:
            return by_slot.view(len(self.batch.anchors), depth, *by_slot.shape[2:])
        return torch.stack([by_slot[self.batch.slots(index), index] for index in range(depth)], dim=1)

    def chunks(self, most_slots: int) -> list[slice]:
        """Return the slots of each chunk. A flat grid is cut between anchors."""
        unit = self.batch.depth if self.is_flat else 1
        size = max(1, most_slots // unit) * unit
        return [slice(start, min(start + size, len(self.rows))) for start in range(0, len(self.rows), size)]

    def distinct_rows(self, chunks: Sequence[slice]) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the rows that each chunk works on and, if its slots may share them, each slot's index among those."""
        if not self.is_flat:
            yield from ((self.rows[slots], None) for slots in chunks)
            return
        # On the host, which so need not wait for the device.
        anchor_rows = torch.tensor(self.batch.anchor_rows, dtype=torch.long)
        reached, indices = (anchor_rows[:, None] + torch.arange(self.batch.depth)).flatten().unique(return_inverse=True)
        # Of the slots that reach a row, the last has a label there if any has.
        last_slots = torch.zeros_like(reached).scatter_reduce_(0, indices, torch.arange(len(indices)), "amax")
        rows = self.rows[upload(last_slots, self.rows.device)]
        indices_on_device = upload(indices, self.rows.device)
        for slots in chunks:
            first = int(indices[slots.start])
            last = int(indices[slots.stop - 1])
            yield rows[first : last + 1], indices_on_device[slots] - first


def logit_loss(
    objective: "Objective", batch: Batch, states: Tensor, heads: Sequence[Tensor], depth_scales: Tensor
) -> LogitLoss:
    """Return the loss on the logits of `states` [anchors, depth, hidden], with one head, or one for each depth."""
    grid = Grid(batch, len(heads), keeps_anchors_whole=objective.drafter.weighs_predictions)
    bias = objective.logit_bias(batch.tokens[grid.rows])
    needs_gradients = torch.is_grad_enabled()
    with torch.no_grad():
        chunks = _Chunks(objective, grid, states, heads, bias, depth_scales, needs_gradients)
        chunks.run()
        predictions = chunks.predictions()
        weights = grid.by_anchor(chunks.weights)
        loss = (predictions.losses * weights).sum(0) @ depth_scales
        gradients = chunks.gradients()
    loss = _KnownGradients.apply(loss, gradients, states, *heads, *(bias or ()))  # type: ignore[no-untyped-call]
    return LogitLoss(loss, weights, predictions)


class _KnownGradients(torch.autograd.Function):
    """Ties a loss to its inputs, given its gradient at each of them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # autograd would copy a gradient that something else still holds
        (loss_gradient,) = output_gradients
        return None, None, *(None if gradient is None else gradient.mul_(loss_gradient) for gradient in gradients)


class _Chunks:
    """Gathers the losses and the gradients of a grid of states, some slots at a time."""

    def __init__(
        self,
        objective: "Objective",
        grid: Grid,
        states: Tensor,
        heads: Sequence[Tensor],
        bias: LogitBias | None,
        depth_scales: Tensor,
        needs_gradients: bool,
    ) -> None:
        dtype = objective.dtype
        self.objective = objective
        self.grid = grid
        self.needs_gradients = needs_gradients
        self.states = grid.by_slot(states.to(dtype))
        self.heads = [head.to(dtype) for head in heads]
        self.bias = bias and LogitBias(bias.codes.to(dtype), bias.table.to(dtype))

        written_tokens = grid.batch.next_tokens[grid.rows]
        self.labels = torch.searchsorted(objective.vocabulary, written_tokens).clamp(max=len(objective.vocabulary) - 1)
        self.valid = grid.by_slot(grid.batch.valid)
        # A token outside the loss vocabulary has no logit here, so its row teaches nothing.
        self.has_label = self.valid & (objective.vocabulary[self.labels] == written_tokens)[:, None]
        self.scales = depth_scales.where(grid.by_depth(self.has_label), 0).view(self.valid.shape)

        # Each of these is [slots, columns, ...]. Those that nothing asks for stay as they are.
        self.losses = torch.zeros_like(self.scales)
        self.weights = torch.ones_like(self.scales)
        self.acceptance = torch.zeros_like(self.scales)
        self.is_hit = torch.zeros_like(self.valid)
        num_candidates = min(objective.drafter.num_candidates, len(objective.vocabulary))
        self.candidates = self.labels.new_zeros(*self.valid.shape, num_candidates)
        self.candidate_logits = self.scales.new_zeros(self.candidates.shape)
        self.candidate_probs = self.scales.new_zeros(self.candidates.shape)

        self.state_gradients = torch.empty_like(self.states, dtype=torch.float32)
        self.head_gradients = [
            torch.zeros_like(head) if needs_gradients and head.requires_grad else None for head in heads
        ]
        self.bias_gradients = [torch.zeros_like(factor, dtype=torch.float32) for factor in bias or ()]

    def run(self) -> None:
        """Take every chunk through each head."""
        objective = self.objective
        grid = self.grid
        columns_per_head = grid.num_columns // len(self.heads)
        chunks = grid.chunks(objective.chunk_rows // columns_per_head)
        # All chunks use one buffer, as fresh pages cost a CPU a twentieth of its time.
        buffer = self.states.new_empty(chunks[0].stop if chunks else 0, columns_per_head, len(objective.vocabulary))
        for slots, (rows, row_indices) in zip(chunks, grid.distinct_rows(chunks), strict=True):
            with objective.autocast():
                probs, mass = objective.teacher_probs(grid.batch.features.final[rows])
            if row_indices is not None:
                probs = probs.index_select(0, row_indices)
                mass = mass.index_select(0, row_indices)
            targets = TeacherTargets(self.labels[slots, None, None], probs, mass)
            for index, head in enumerate(self.heads):
                cells = (slots, slice(index * columns_per_head, (index + 1) * columns_per_head))
                logits = torch.matmul(self.states[cells].contiguous(), head.T, out=buffer[: len(probs)])
                if self.bias:
                    logits += (self.bias.codes[slots] @ self.bias.table.T)[:, None]
                logit_gradients = self._grade(cells, logits, targets)
                if self.needs_gradients:
                    self._add_gradients(cells, index, logit_gradients)
        if objective.hits is not None:  # a batch that only fills a rank's step has scales of 0
            objective.hits += grid.by_depth(self.is_hit & (self.scales > 0)).sum(0)

    def predictions(self) -> Predictions:
        """Return what `run` has found of each prediction."""
        objective = self.objective
        by_anchor = self.grid.by_anchor
        candidates = by_anchor(self.candidates)
        return Predictions(
            losses=by_anchor(self.losses * self.has_label),
            acceptance=by_anchor(self.acceptance * self.has_label),
            candidates=candidates if objective.borrowed_head is None else objective.vocabulary[candidates],
            candidate_logits=by_anchor(self.candidate_logits) / objective.logit_scale,
            candidate_probs=by_anchor(self.candidate_probs * self.has_label[..., None]),
            logit_scale=objective.logit_scale,
        )

    def gradients(self) -> list[Tensor | None]:
        """Return the loss's gradient at the states, at each head, and at the factors of the bias."""
        return [self.grid.by_anchor(self.state_gradients), *self.head_gradients, *self.bias_gradients]

    def _grade(self, cells: tuple[slice, slice], logits: Tensor, targets: TeacherTargets) -> Tensor:
        """Note all that is asked of these logits, which are overwritten, and return each loss's gradient at them."""
        objective = self.objective
        if objective.hits is not None:
            self.is_hit[cells] = logits.argmax(-1) == targets.labels[..., 0]
        if num_candidates := self.candidates.shape[-1]:
            self.candidate_logits[cells], self.candidates[cells] = logits.topk(num_candidates)
            self.candidate_probs[cells] = targets.probs_of(self.candidates[cells])
        grades = objective.grade(logits, targets)
        self.losses[cells] = grades.losses
        if grades.acceptance is not None:
            self.acceptance[cells] = grades.acceptance
        if grades.label_probs is not None:
            label_probs = self.grid.by_depth(grades.label_probs * self.has_label[cells])
            weights = objective.drafter.prediction_weights(label_probs, self.grid.by_depth(self.valid[cells]))
            self.weights[cells] = weights.view(-1, 1)
        return grades.gradients

    def _add_gradients(self, cells: tuple[slice, slice], head_index: int, logit_gradients: Tensor) -> None:
        # The scales go on the narrow side of each product, which spares a pass over the logits.
        scales = (self.scales[cells] * self.weights[cells])[..., None]
        self.state_gradients[cells] = (logit_gradients @ self.heads[head_index]) * scales
        by_token = logit_gradients.flatten(0, 1).T
        if (head_gradient := self.head_gradients[head_index]) is not None:
            _add_product(head_gradient, by_token, (self.states[cells] * scales).flatten(0, 1))
        if self.bias:
            slots, _ = cells
            code_gradients, table_gradient = self.bias_gradients
            code_gradients[slots] += ((logit_gradients @ self.bias.table) * scales).sum(1)
            _add_product(table_gradient, by_token, (self.bias.codes[slots, None] * scales).flatten(0, 1))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matrix product to `total`, which stays in float32 whatever the product is formed in."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right.to(left.dtype)
