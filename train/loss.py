"""The loss of a step: on the draft's logits and, for a feature predictor, by regression on the target's state.

Logits are formed in chunks. Autograd would keep them all until the backward pass, so the gradient is taken along
with the loss.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Batch
from drafthead.models.device import training_precision
from drafthead.models.drafters.base import Drafter
from drafthead.models.parts import compiled, recomputed, running
from drafthead.models.target.embed_head import Teacher
from drafthead.train.dataloader import Source
from drafthead.train.sampler import most_anchors

# How far a draft distribution is from what it is taught: each row's loss, and its gradient at the draft's logits.

LK_DECAY = 3.0  # how soon, as acceptance rises, KL gives way to it


class TeacherTargets(NamedTuple):
    """The same for each depth that predicts a row. What the criterion does not need is left empty."""

    labels: Tensor  # [rows, 1, 1]: the written token, as an index into the taught vocabulary
    law: Tensor  # [rows, 1, taught]: the target's distribution, renormalised
    mass: Tensor  # [rows, 1, 1]: the share of the taught tokens in its whole distribution


class Criterion(NamedTuple):
    """`measure` takes the draft's log-probabilities [rows, depths, taught], and may overwrite them."""

    measure: Callable[[Tensor, TeacherTargets], tuple[Tensor, Tensor]]
    needs_law: bool = True
    needs_mass: bool = False


def _soft(log_draft: Tensor, lesson: TeacherTargets) -> tuple[Tensor, Tensor]:
    return -(lesson.law @ log_draft.mT)[:, 0], log_draft.exp_().sub_(lesson.law)


def _hard(log_draft: Tensor, lesson: TeacherTargets) -> tuple[Tensor, Tensor]:
    written = lesson.labels.expand(-1, log_draft.shape[1], 1)
    own = log_draft.gather(-1, written)
    return -own[..., 0], log_draft.exp_().scatter_(-1, written, own.expm1())


def _lk(log_draft: Tensor, lesson: TeacherTargets) -> tuple[Tensor, Tensor]:
    """The hybrid of the LK paper: KL while little is accepted, and then the rate of rejection itself."""
    law, draft = lesson.law, log_draft.exp()
    divergence = (torch.xlogy(law, law) - law * log_draft).sum(-1, keepdim=True)
    whole = law * lesson.mass
    acceptance, short = torch.minimum(draft, whole).sum(-1, keepdim=True), draft * (draft < whole)
    blend = torch.exp(-LK_DECAY * acceptance)
    losses = blend * divergence + (1 - blend) * (1 - acceptance)
    return losses[..., 0], blend * (draft - law) + (1 - blend) * (draft * short.sum(-1, keepdim=True) - short)


CRITERIA = {"soft": Criterion(_soft), "hard": Criterion(_hard, needs_law=False), "lk": Criterion(_lk, needs_mass=True)}


CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
FEWEST_ROWS = 96  # below this, a chunk's time goes on reading the head and adding to its gradient


def chunk_rows(device: torch.device, vocab_size: int) -> int:
    """How many states go through a head at once."""
    return max(FEWEST_ROWS, CHUNK_LOGITS.get(device.type, 2**23) // vocab_size)


class Objective(torch.nn.Module):
    """Owns all trainable weights, so that a distributed wrapper takes it as it is."""

    def __init__(
        self, drafter: Drafter, source: Source, teacher: Teacher, vocabulary: Tensor, settings: TrainSettings
    ) -> None:
        """`vocabulary` holds the tokens that are taught, ascending."""
        super().__init__()
        self.drafter, self.source, self.vocabulary, self.settings = drafter, source, vocabulary, settings
        self.criterion = CRITERIA[settings.loss or "soft"]
        self.whole_teacher = teacher
        self.teacher = teacher.restricted(vocabulary) if len(vocabulary) < len(teacher.weight) else teacher
        self.temperature, self.regression_weight = settings.teacher_temperature or 1, settings.regression_weight
        self.dtype: torch.dtype = getattr(torch, training_precision(settings.precision, vocabulary.device))
        self.chunk_rows = chunk_rows(
            vocabulary.device, len(teacher.weight if self.criterion.needs_mass else vocabulary)
        )
        # A borrowed head is sharpened like the teacher, so that the target's own state minimises both losses.
        borrowed = drafter.config.borrows_head
        self.frozen_head = self.teacher.weight.float() * (teacher.scale / self.temperature) if borrowed else None

    def trained_state(self) -> dict[str, Tensor]:
        """What a checkpoint holds. Frozen weights are made again, as they were made at first."""
        state = self.drafter.state_dict(keep_vars=True) | self.source.state_dict(keep_vars=True)
        frozen = {weight for weight in self.parameters() if not weight.requires_grad}
        return {name: tensor.detach() for name, tensor in state.items() if tensor not in frozen}

    @contextmanager
    def tuned(self) -> Iterator[None]:
        """While this lasts, its parts are compiled or recomputed. No result changes."""
        with ExitStack() as held:
            if self.settings.compile:
                held.enter_context(running([*self.drafter.fusable(), (self, "measure")], compiled))
            if self.settings.activation_checkpointing:
                held.enter_context(running([*self.drafter.recomputable(), *self.source.recomputable()], recomputed))
            yield

    def pieces(self, batch: Batch) -> list[Batch]:
        """What to run at once."""
        longest = max(batch.lengths)
        return batch.pieces(most_anchors(self.settings, self.drafter.config, self.vocabulary.device, longest))

    def teach(self, final: Tensor, labels: Tensor) -> TeacherTargets:
        """From these final states of the target."""
        final = final[:, None]
        law = mass = final[..., :0]
        if self.criterion.needs_mass:
            logits = self.whole_teacher.logits(final).div_(self.temperature)
            taught = logits[..., self.vocabulary]
            law, mass = taught.softmax(-1), (taught.logsumexp(-1) - logits.logsumexp(-1)).exp()[..., None]
        elif self.criterion.needs_law:
            law = self.teacher.logits(final).div_(self.temperature).softmax(-1)
        return TeacherTargets(labels[:, None, None], law, mass)

    def measure(self, logits: Tensor, lesson: TeacherTargets) -> tuple[Tensor, Tensor]:
        """The loss of each of `logits` [rows, depths, taught], and its gradient there. It overwrites them."""
        wide = logits.float()
        losses, gradients = self.criterion.measure(torch.log_softmax(wide, -1, out=wide), lesson)
        return losses, gradients.to(logits.dtype)

    def forward(
        self, batch: Batch, scales: Tensor, noisy: Batch | None = None, done: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The loss, which is `scales @ sums`, and those sums over rows: each depth's, then the source's.

        The drafter reads what the source makes of `noisy` or `batch`, and is always taught by `batch`.
        """
        (read, own_loss), depth_scales = self.source(noisy or batch, done), scales[:-1]
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=self.dtype != torch.float32):
            states, frozen = self.drafter.unroll(read), self.frozen_head
        heads = dict.fromkeys(self.drafter.head(level) if frozen is None else frozen for level in range(batch.depth))
        loss, sums = _ChunkedLoss.apply(self, batch, depth_scales, states, *heads)  # type: ignore[no-untyped-call]
        if self.regression_weight:
            wanted = batch.features.final[batch.depth_rows].float()
            size = wanted.square().mean(-1, keepdim=True).sqrt()  # so that one weight suits targets of any scale
            errors = torch.nn.functional.smooth_l1_loss(states / size, wanted / size, reduction="none").mean(-1)
            regression = self.regression_weight * (errors * batch.valid).sum(0)
            loss, sums = loss + regression @ depth_scales, sums + regression.detach()
        return loss + own_loss * scales[-1], torch.cat([sums, own_loss.detach()[None]])


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, objective: Objective, batch: Batch, depth_scales: Tensor, states: Tensor, *heads: Tensor
    ) -> tuple[Tensor, Tensor]:
        """There is one head for all depths, or one for each."""
        vocabulary, dtype, levels = objective.vocabulary, objective.dtype, batch.depth // len(heads)
        # Neighbouring anchors predict one row at different depths. Lined up by that row, they share its lesson.
        states, valid = _by_row(states.to(dtype)), _by_row(batch.valid)
        last = batch.depth_rows[-1] if len(batch.anchors) else batch.anchors.new_zeros(batch.depth)
        rows = torch.cat([batch.depth_rows[:, 0], last[1:]])
        labels = torch.searchsorted(vocabulary, batch.next_tokens[rows]).clamp(max=len(vocabulary) - 1)
        # A token outside the draft vocabulary has no logit here, so its row teaches nothing.
        taught = valid & (vocabulary[labels] == batch.next_tokens[rows])[:, None]
        weights = (taught * depth_scales)[..., None]
        losses, state_grads = (states.new_empty(shape, dtype=torch.float32) for shape in (valid.shape, states.shape))
        head_grads = [torch.zeros_like(head) if head.requires_grad else None for head in heads]
        heads, size = tuple(head.to(dtype) for head in heads), max(1, objective.chunk_rows // levels)
        room = states.new_empty(min(size, len(rows)), levels, len(vocabulary))  # fresh pages cost a CPU a twentieth
        for chunk in (slice(start, start + size) for start in range(0, len(rows), size)):
            with torch.autocast(rows.device.type, torch.bfloat16, enabled=dtype != torch.float32):
                lesson = objective.teach(batch.features.final[rows[chunk]], labels[chunk])
            for i, (head, head_grad) in enumerate(zip(heads, head_grads, strict=True)):
                own = chunk, slice(i * levels, (i + 1) * levels)
                logits = torch.matmul(states[own].contiguous(), head.T, out=room[: len(lesson.labels)])
                losses[own], logit_grads = objective.measure(logits, lesson)
                # The weights go on the narrow side of each product, which spares a pass over the logits.
                state_grads[own] = (logit_grads @ head) * weights[own]
                if head_grad is not None:
                    _add_product(head_grad, logit_grads.flatten(0, 1).T, (states[own] * weights[own]).flatten(0, 1))
        sums = (losses * taught).sum(0)
        ctx.grads = [_by_anchor(state_grads), *head_grads]
        ctx.mark_non_differentiable(sums)
        return (sums * depth_scales).sum(), sums

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        grads = vars(ctx).pop("grads")  # autograd copies a gradient that something else still holds
        return None, None, None, *(None if grad is None else grad.mul_(output_grads[0]) for grad in grads)


def _by_row(by_anchor: Tensor) -> Tensor:
    """Move each depth along by its level, which takes depth - 1 more places. What enters another reply is not valid."""
    anchors, depth, *rest = by_anchor.shape
    by_row = by_anchor.new_zeros(anchors + depth - 1, depth, *rest)
    for level in range(depth):
        by_row[level : level + anchors, level] = by_anchor[:, level]
    return by_row


def _by_anchor(by_row: Tensor) -> Tensor:
    places, depth = by_row.shape[:2]
    return torch.stack([by_row[level : level + places - depth + 1, level] for level in range(depth)], dim=1)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """The sum stays in float32 whatever the product is formed in."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right.to(left.dtype)
