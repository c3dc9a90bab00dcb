"""The loss of a step: on the draft's logits and, for a feature predictor, by regression on the target's state.

Logits are formed in chunks. Autograd would keep them all until the backward pass, so the gradient is taken along
with the loss.
"""

from typing import Any

import torch
from torch import Tensor

from drafthead.configs.schema import TrainSettings
from drafthead.models.batch import Batch
from drafthead.models.device import training_precision
from drafthead.models.drafter import Drafter
from drafthead.models.teacher import Teacher
from drafthead.train.criteria import CRITERIA, Lesson
from drafthead.train.source import Source

CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26}
FEWEST_ROWS = 256  # below this, a chunk's time goes on reading the head and adding to its gradient


def chunk_rows(device: torch.device, vocab_size: int) -> int:
    return max(FEWEST_ROWS, CHUNK_LOGITS.get(device.type, 2**23) // vocab_size)


class Objective(torch.nn.Module):
    """Owns all trainable weights, so that a distributed wrapper takes it as it is."""

    def __init__(
        self, drafter: Drafter, source: Source, teacher: Teacher, vocabulary: Tensor, settings: TrainSettings
    ) -> None:
        """`vocabulary` holds the tokens that are taught, ascending."""
        super().__init__()
        self.drafter, self.source, self.vocabulary = drafter, source, vocabulary
        self.criterion = CRITERIA[settings.loss or "soft"]
        self.whole_teacher = teacher
        self.teacher = teacher.restricted(vocabulary) if len(vocabulary) < len(teacher.weight) else teacher
        self.temperature, self.regression_weight = settings.teacher_temperature or 1, settings.regression_weight
        self.precision = training_precision(settings.precision, vocabulary.device)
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

    def teach(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """The `law` and `mass` of a lesson, for these final states of the target."""
        if not self.criterion.needs_law:
            return final[:, :0], final[:, :0]
        if not self.criterion.needs_mass:
            return (self.teacher.logits(final) / self.temperature).softmax(-1), final[:, :0]
        logits = self.whole_teacher.logits(final) / self.temperature
        taught = logits[:, self.vocabulary]
        return taught.softmax(-1), (taught.logsumexp(-1) - logits.logsumexp(-1)).exp()[:, None]

    def forward(
        self, batch: Batch, scales: Tensor, noisy: Batch | None = None, done: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The loss, which is `scales @ sums`, and those sums over rows: each depth's, then the source's.

        The drafter reads what the source makes of `noisy` or `batch`, and is always taught by `batch`.
        """
        (read, own_loss), depth_scales = self.source(noisy or batch, done), scales[:-1]
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            states, frozen = self.drafter.unroll(read), self.frozen_head
            heads = [self.drafter.head(level) if frozen is None else frozen for level in range(batch.depth)]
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
        # A token outside the draft vocabulary has no logit here, so its row teaches nothing.
        taught = (batch.valid & torch.isin(batch.labels, objective.vocabulary)).float()
        labels = torch.searchsorted(objective.vocabulary, batch.labels).clamp(max=len(objective.vocabulary) - 1)
        sums, state_grads = torch.zeros_like(depth_scales), torch.empty_like(states)
        head_grads = {head: torch.zeros_like(head) for head in heads if head.requires_grad}  # one for a shared head
        for start in range(0, len(states), objective.chunk_rows):
            chunk = slice(start, start + objective.chunk_rows)
            # Neighbouring anchors are taught by the same rows at different depths: form each row once.
            rows, row_of = batch.depth_rows[chunk].unique(return_inverse=True)
            laws, masses = objective.teach(batch.features.final[rows])
            for level, head in enumerate(heads):
                state, row, weight = states[chunk, level], row_of[:, level], taught[chunk, level]
                lesson = Lesson(labels[chunk, level], laws[row], masses[row])
                losses, logit_grads = objective.criterion.measure((state @ head.T).float().log_softmax(-1), lesson)
                sums[level] += (losses * weight).sum()
                logit_grads.mul_(weight[:, None] * depth_scales[level])
                state_grads[chunk, level] = logit_grads @ head
                if head.requires_grad:
                    head_grads[head] += logit_grads.T @ state
        ctx.grads = [state_grads, *(head_grads.pop(head, None) for head in heads)]
        ctx.mark_non_differentiable(sums)
        return (sums * depth_scales).sum(), sums

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if grad is None else grad * output_grads[0] for grad in ctx.grads)
