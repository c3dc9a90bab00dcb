"""The loss of a micro-batch: a criterion on the draft's logits, and the losses that the method adds to it.

Logits are formed in chunks. Autograd would keep them all until the backward pass, so their gradient is taken along with
the loss. `models/batch.py` explains the slots by which the chunks go. The criteria themselves are in `criteria.py`.

There are three vocabularies. The *target's* has all tokens. The *draft* vocabulary has those that the drafter can
propose, and the *loss* vocabulary those that it is taught. The last two are the same for a drafter with a head of its
own. One that borrows the target's head can propose every token, but is taught only the frequent ones, which is cheaper.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Batch, Document
from drafthead.models.device import training_precision
from drafthead.models.drafters.base import Drafter
from drafthead.models.parts import compiled, recomputed, wrapping
from drafthead.models.target.embed_head import Teacher
from drafthead.train.criteria import TeacherTargets, criterion_of
from drafthead.train.sampler import max_anchors_per_pass
from drafthead.train.target import TrainingTarget

CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
OTHER_CHUNK_LOGITS = 2**23
MIN_CHUNK_ROWS = 96  # below this, a chunk's time goes on reading the head and adding to its gradient
ANCHOR_STREAM = 1  # sets the sampling of a document's anchors apart from its noise, which has the same seed


def chunk_rows(device: torch.device, vocab_size: int) -> int:
    """Return how many states go through a head at once."""
    return max(MIN_CHUNK_ROWS, CHUNK_LOGITS.get(device.type, OTHER_CHUNK_LOGITS) // vocab_size)


class Objective(torch.nn.Module):
    """The training loss as a module. It owns all trainable weights, so a distributed wrapper takes it as it is."""

    def __init__(
        self, drafter: Drafter, target: TrainingTarget, teacher: Teacher, vocabulary: Tensor, settings: TrainSettings
    ) -> None:
        """Set up the loss over `vocabulary`: the target's ids of the tokens that are taught, ascending."""
        super().__init__()
        self.drafter = drafter
        self.target = target
        self.vocabulary = vocabulary
        self.settings = settings
        self.criterion = criterion_of(settings)
        self.temperature = settings.teacher_temperature or 1
        self.dtype: torch.dtype = getattr(torch, training_precision(settings.precision, vocabulary.device))
        self.whole_teacher = teacher
        self.teacher = teacher.restricted(vocabulary) if len(vocabulary) < len(teacher.weight) else teacher
        num_teacher_logits = len(teacher.weight) if self.criterion.needs_mass else len(vocabulary)
        self.chunk_rows = chunk_rows(vocabulary.device, num_teacher_logits)
        # The teacher's logits are scaled, and divided by the temperature. A borrowed head gets the same factor, so that
        # a drafter which predicts the target's state exactly has the least loss.
        self.borrowed_head_scale = teacher.scale / self.temperature
        # While this is a tensor [depth], each pass adds to it how often the likeliest draft was the written token.
        self.hits: Tensor | None = None
        self.borrowed_head = None
        if drafter.config.borrows_head:
            self.borrowed_head = self.teacher.weight.float() * self.borrowed_head_scale

    def trained_state(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds. Frozen weights are left out, and made again as they were made at first."""
        state = self.drafter.state_dict(keep_vars=True) | self.target.state_dict(keep_vars=True)
        frozen = {weight for weight in self.parameters() if not weight.requires_grad}
        return {name: tensor.detach() for name, tensor in state.items() if tensor not in frozen}

    def frozen_state(self) -> dict[str, Tensor]:
        """Return the drafter's weights that `trained_state` leaves out."""
        trained = self.trained_state()
        return {name: tensor for name, tensor in self.drafter.state_dict().items() if name not in trained}

    @contextmanager
    def compiled_or_recomputed(self) -> Iterator[None]:
        """Compile or recompute parts of the step while this context lasts, as the settings ask. No result changes."""
        with ExitStack() as stack:
            if self.settings.compile:
                stack.enter_context(wrapping([*self.drafter.fusable(), (self, "losses_and_gradients")], compiled))
            if self.settings.activation_checkpointing:
                stack.enter_context(wrapping([*self.drafter.recomputable(), *self.target.recomputable()], recomputed))
            yield

    def with_sampled_anchors(self, batch: Batch, seeds: Sequence[Sequence[int]]) -> Batch:
        """Return the batch with only the anchors that the method trains on.

        Each document has its own seed, so its anchors do not depend on the rank or the micro-batch that it lands in.
        """
        indices: list[int] = []
        for span, seed in zip(batch.spans, seeds, strict=True):
            sampled = self._sample_anchors(span.anchors.stop - span.anchors.start, seed)
            indices.extend(span.anchors.start + index for index in sampled)
        return batch.select_anchors(indices)

    def count_labels(self, document: Document, depth: int, seed: Sequence[int]) -> Tensor:
        """Return how many labels [depth] a document has at the anchors that `with_sampled_anchors` keeps of it."""
        valid_by_row = document.valid(depth)
        valid = valid_by_row[valid_by_row[:, 0]]
        sampled = self._sample_anchors(len(valid), seed)
        if len(sampled) < len(valid):
            valid = valid[list(sampled)]
        return valid.sum(0)

    def pieces(self, batch: Batch) -> list[Batch]:
        """Cut a micro-batch into the pieces that are run at once."""
        longest = max(batch.lengths)
        return batch.pieces(max_anchors_per_pass(self.settings, self.drafter.config, self.vocabulary.device, longest))

    def forward(
        self, batch: Batch, scales: Tensor, noisy: Batch | None = None, fraction_done: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, which is `scales @ sums`, and those sums.

        `scales` and the sums have an entry for each depth, and a last one for the target's own loss. The drafter reads
        `noisy` if that is given, but is always taught by `batch`.
        """
        depth_scales = scales[:-1]
        target_scale = scales[-1]
        # A frozen target hands the batch on with a loss of zero. One that is trained replaces its hidden states.
        inputs, target_loss = self.target(noisy or batch, fraction_done)
        with self.autocast():
            states = self.drafter.unroll(inputs)
        loss, sums = self._drafter_loss(
            batch, states, depth_scales, self._heads(batch.depth), self._bias_weights(batch)
        )
        return loss + target_loss * target_scale, torch.cat([sums, target_loss.detach()[None]])

    @torch.no_grad()
    def summed_losses(self, batch: Batch, states: Tensor) -> Tensor:
        """Return the drafter's summed loss at each depth for its unroll of a batch, with no gradient for any weight."""
        heads = [head.detach() for head in self._heads(batch.depth)]
        _, sums = self._drafter_loss(batch, states, states.new_ones(batch.depth).float(), heads, bias_weights=[])
        return sums

    def _drafter_loss(
        self, batch: Batch, states: Tensor, depth_scales: Tensor, heads: list[Tensor], bias_weights: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the drafter's loss with the method's own terms, and its unscaled sum at each depth."""
        loss, sums, token_losses = _LogitLoss.apply(  # type: ignore[no-untyped-call]
            self, batch, depth_scales, len(heads), states, *heads, *bias_weights
        )
        for aux_loss in self.drafter.aux_losses(states, batch, token_losses, self.settings):
            aux_sums = aux_loss.weight * aux_loss.losses.where(batch.valid, 0).sum(0)
            loss = loss + aux_sums @ depth_scales
            sums = sums + aux_sums.detach()
        return loss, sums

    def autocast(self) -> torch.autocast:
        """Return the context in which products are formed in the training precision."""
        return torch.autocast(self.vocabulary.device.type, torch.bfloat16, enabled=self.dtype != torch.float32)

    def teacher_targets(self, final: Tensor, labels: Tensor) -> TeacherTargets:
        """Return what the rows with these final states of the target and these labels teach."""
        final = final[:, None]
        probs = mass = final[..., :0]
        if self.criterion.needs_mass:
            whole_logits = self.whole_teacher.logits(final).div_(self.temperature)
            logits = whole_logits[..., self.vocabulary]
            probs = logits.softmax(-1)
            mass = (logits.logsumexp(-1) - whole_logits.logsumexp(-1)).exp()[..., None]
        elif self.criterion.needs_probs:
            probs = self.teacher.logits(final).div_(self.temperature).softmax(-1)
        return TeacherTargets(labels[:, None, None], probs, mass)

    def losses_and_gradients(self, logits: Tensor, targets: TeacherTargets) -> tuple[Tensor, Tensor]:
        """Return the loss of each of `logits` [rows, depths, loss vocabulary] and its gradient. It overwrites them."""
        float_logits = logits.float()
        log_probs = torch.log_softmax(float_logits, -1, out=float_logits)
        losses, gradients = self.criterion.losses_and_gradients(log_probs, targets)
        return losses, gradients.to(logits.dtype)

    def logit_bias(self, previous_tokens: Tensor) -> Tensor | None:
        """Return the drafter's bias [rows, loss vocabulary], on the scale of the head that the loss uses."""
        with torch.enable_grad(), self.autocast():
            bias = self.drafter.logit_bias(previous_tokens)
            if bias is None or self.borrowed_head is None:
                return bias
            return bias[:, self.vocabulary] * self.borrowed_head_scale

    def _heads(self, depth: int) -> list[Tensor]:
        """Return one head for all depths, or one for each."""
        if self.borrowed_head is not None:
            return [self.borrowed_head]
        heads = [self.drafter.head(depth_index) for depth_index in range(depth)]
        return heads[:1] if len(set(heads)) == 1 else heads

    def _bias_weights(self, batch: Batch) -> list[Tensor]:
        """Return the trained weights that the drafter's bias on the logits depends on, found by trying one token."""
        bias = self.logit_bias(batch.tokens[:1])
        if bias is None or not bias.requires_grad:
            return []
        weights = [weight for weight in self.drafter.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(bias, weights, torch.zeros_like(bias), allow_unused=True)
        return [weight for weight, gradient in zip(weights, gradients, strict=True) if gradient is not None]

    def _sample_anchors(self, num_anchors: int, seed: Sequence[int]) -> Sequence[int]:
        return self.drafter.sample_anchors(num_anchors, np.random.default_rng([*seed, ANCHOR_STREAM]))


class _Grid:
    """Lays the predictions of a batch out as [slots, columns], so that those of one slot share what they are taught.

    Column k holds the prediction that reaches the slot at depth index k. For anchors a, b and c at a depth of 2:

        slot      0   1   2   3
        column 0  a   b   c   -
        column 1  -   a   b   c

    Anchors with gaps share no slot, so their grid may be flat: one column, with a slot for each prediction.
    """

    def __init__(self, batch: Batch, num_heads: int) -> None:
        self.batch = batch
        self.rows = batch.slot_rows()
        # A column for each depth would be mostly empty if the anchors have gaps. Only separate heads need that.
        self.is_flat = batch.has_gaps and num_heads == 1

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


class _LogitLoss(torch.autograd.Function):
    """The criterion on all of a batch's logits. The forward pass also works out every gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        objective: Objective,
        batch: Batch,
        depth_scales: Tensor,
        num_heads: int,
        states: Tensor,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, its unscaled sum at each depth, and that of each prediction [anchors, depth].

        `weights` are the heads, and then the weights behind the drafter's bias on the logits.
        """
        vocabulary = objective.vocabulary
        grid = _Grid(batch, num_heads)
        previous_tokens = batch.tokens[grid.rows]
        written_tokens = batch.next_tokens[grid.rows]
        labels = torch.searchsorted(vocabulary, written_tokens).clamp(max=len(vocabulary) - 1)
        # A token outside the loss vocabulary has no logit here, so its row teaches nothing.
        has_label = grid.by_slot(batch.valid) & (vocabulary[labels] == written_tokens)[:, None]
        scales = depth_scales.where(grid.by_depth(has_label), 0).view(*has_label.shape, 1)

        chunks = _Chunks(objective, grid.by_slot(states.to(objective.dtype)), weights[:num_heads], weights[num_heads:])
        for slots in chunks.slices():
            with objective.autocast():
                targets = objective.teacher_targets(batch.features.final[grid.rows[slots]], labels[slots])
            chunks.add(slots, targets, objective.logit_bias(previous_tokens[slots]), scales[slots])

        if objective.hits is not None:  # a batch that only fills a rank's step has scales of 0
            objective.hits += grid.by_depth(chunks.is_hit & (scales[..., 0] > 0)).sum(0)
        losses = chunks.losses * has_label
        sums = grid.by_depth(losses).sum(0)
        token_losses = grid.by_anchor(losses)
        ctx.gradients = [grid.by_anchor(chunks.state_gradients), *chunks.head_gradients, *chunks.bias_gradients]
        ctx.mark_non_differentiable(sums, token_losses)
        ctx.set_materialize_grads(False)
        return (sums * depth_scales).sum(), sums, token_losses

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return a gradient for each argument of `forward`. Only `states` and `weights` have one."""
        gradients = ctx.gradients
        del ctx.gradients  # autograd would copy a gradient that something else still holds
        loss_gradient = output_gradients[0]
        scaled = [None if gradient is None else gradient.mul_(loss_gradient) for gradient in gradients]
        return None, None, None, None, *scaled


class _Chunks:
    """Gathers the losses and the gradients of a grid of states [slots, columns, hidden], some slots at a time."""

    def __init__(
        self, objective: Objective, states: Tensor, heads: Sequence[Tensor], bias_weights: Sequence[Tensor]
    ) -> None:
        self.objective = objective
        self.states = states
        self.losses = states.new_empty(states.shape[:2], dtype=torch.float32)
        self.is_hit = states.new_empty(states.shape[:2], dtype=torch.bool)  # filled only if hits are counted
        self.state_gradients = states.new_empty(states.shape, dtype=torch.float32)
        self.head_gradients = [torch.zeros_like(head) if head.requires_grad else None for head in heads]
        self.heads = [head.to(objective.dtype) for head in heads]
        self.bias_weights = bias_weights
        self.bias_gradients = [torch.zeros_like(weight) for weight in bias_weights]
        self.columns_per_head = states.shape[1] // len(heads)
        self.chunk_slots = max(1, objective.chunk_rows // self.columns_per_head)
        # All chunks use one buffer, as fresh pages cost a CPU a twentieth of its time.
        num_slots = min(self.chunk_slots, len(states))
        self.logits_buffer = states.new_empty(num_slots, self.columns_per_head, len(objective.vocabulary))

    def slices(self) -> list[slice]:
        """Return the slots of each chunk."""
        return [slice(start, start + self.chunk_slots) for start in range(0, len(self.states), self.chunk_slots)]

    def add(self, slots: slice, targets: TeacherTargets, bias: Tensor | None, scales: Tensor) -> None:
        """Run one chunk through each head. `scales` [slots, columns, 1] are its predictions' weights in the loss."""
        for index, (head, head_gradient) in enumerate(zip(self.heads, self.head_gradients, strict=True)):
            columns = slice(index * self.columns_per_head, (index + 1) * self.columns_per_head)
            states = self.states[slots, columns]
            head_scales = scales[:, columns]
            logits = torch.matmul(states.contiguous(), head.T, out=self.logits_buffer[: len(states)])
            if bias is not None:
                logits += bias[:, None]
            if self.objective.hits is not None:
                self.is_hit[slots, columns] = logits.argmax(-1) == targets.labels[..., 0]
            self.losses[slots, columns], logit_gradients = self.objective.losses_and_gradients(logits, targets)
            # The scales go on the narrow side of each product, which spares a pass over the logits.
            self.state_gradients[slots, columns] = (logit_gradients @ head) * head_scales
            if head_gradient is not None:
                _add_product(head_gradient, logit_gradients.flatten(0, 1).T, (states * head_scales).flatten(0, 1))
            if bias is not None and self.bias_weights:
                self._add_bias_gradients(bias, (logit_gradients * head_scales).sum(1))

    def _add_bias_gradients(self, bias: Tensor, gradient_at_bias: Tensor) -> None:
        gradients = torch.autograd.grad(bias, self.bias_weights, gradient_at_bias, retain_graph=True)  # for each head
        for total, gradient in zip(self.bias_gradients, gradients, strict=True):
            total.add_(gradient)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a matrix product to `total`, which stays in float32 whatever the product is formed in."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right.to(left.dtype)
