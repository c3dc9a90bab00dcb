"""Cross-entropy against the target's distribution and, for a feature predictor, regression on the target's state.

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

CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26}


class Objective(torch.nn.Module):
    """Owns all trainable weights, so that a distributed wrapper takes it as it is."""

    def __init__(self, drafter: Drafter, teacher: Teacher, vocabulary: Tensor, settings: TrainSettings) -> None:
        """`vocabulary` holds the tokens that are taught, ascending."""
        super().__init__()
        self.drafter, self.vocabulary, self.teacher = drafter, vocabulary, teacher.restricted(vocabulary)
        self.temperature, self.regression_weight = settings.teacher_temperature or 1, settings.regression_weight
        self.precision = training_precision(settings.precision, vocabulary.device)
        self.chunk_rows = max(1, CHUNK_LOGITS.get(vocabulary.device.type, 2**23) // len(vocabulary))
        # A borrowed head is sharpened like the teacher, so that the target's own state minimises both losses.
        borrowed = drafter.config.borrows_head
        self.frozen_head = self.teacher.weight.float() * (teacher.scale / self.temperature) if borrowed else None

    def forward(self, batch: Batch, depth_scales: Tensor, noisy: Batch | None = None) -> tuple[Tensor, Tensor]:
        """The loss to differentiate, which is `depth_scales @ sums`, and those sums over rows, by depth.

        The drafter reads `noisy` if it is given, and is always taught by `batch`.
        """
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            states, frozen = self.drafter.unroll(noisy or batch), self.frozen_head
            heads = [self.drafter.head(level) if frozen is None else frozen for level in range(batch.depth)]
            loss, sums = _ChunkedLoss.apply(self, batch, depth_scales, states, *heads)  # type: ignore[no-untyped-call]
        if self.regression_weight:
            wanted = batch.features.final[batch.depth_rows].float()
            size = wanted.square().mean(-1, keepdim=True).sqrt()  # so that one weight suits targets of any scale
            errors = torch.nn.functional.smooth_l1_loss(states / size, wanted / size, reduction="none").mean(-1)
            regression = self.regression_weight * (errors * batch.valid).sum(0)
            loss, sums = loss + regression @ depth_scales, sums + regression.detach()
        return loss, sums


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, objective: Objective, batch: Batch, depth_scales: Tensor, states: Tensor, *heads: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A token outside the draft vocabulary has no logit here, so its row teaches nothing.
        taught = (batch.valid & torch.isin(batch.labels, objective.vocabulary)).float()
        sums, state_grads = torch.zeros_like(depth_scales), torch.empty_like(states)
        head_grads = {head: torch.zeros_like(head) for head in heads if head.requires_grad}  # one for a shared head
        for start in range(0, len(states), objective.chunk_rows):
            chunk = slice(start, start + objective.chunk_rows)
            # Neighbouring anchors are taught by the same rows at different depths: form each row once.
            rows, row_of = batch.depth_rows[chunk].unique(return_inverse=True)
            laws = (objective.teacher.logits(batch.features.final[rows]) / objective.temperature).softmax(-1)
            for level, head in enumerate(heads):
                state, law, weight = states[chunk, level], laws[row_of[:, level]], taught[chunk, level]
                log_draft = (state @ head.T).float().log_softmax(-1)
                sums[level] -= ((law * log_draft).sum(-1) * weight).sum()
                logit_grads = log_draft.exp_().sub_(law).mul_(weight[:, None] * depth_scales[level])
                state_grads[chunk, level] = logit_grads @ head
                if head.requires_grad:
                    head_grads[head] += logit_grads.T @ state
        ctx.grads = [state_grads, *(head_grads.pop(head, None) for head in heads)]
        ctx.mark_non_differentiable(sums)
        return (sums * depth_scales).sum(), sums

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if grad is None else grad * output_grads[0] for grad in ctx.grads)
