"""Cross-entropy against the target's distribution, in chunks whose logits are freed as soon as they are used.

Autograd would keep every chunk's logits until the backward pass, so the gradient is taken along with the loss.
"""

from typing import Any

import torch
from torch import Tensor

from drafthead.models.batch import Batch
from drafthead.models.drafter import Drafter
from drafthead.models.teacher import Teacher

CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26}


class Objective(torch.nn.Module):
    """Owns all trainable weights, so that a distributed wrapper takes it as it is."""

    def __init__(self, drafter: Drafter, teacher: Teacher, temperature: float, precision: str = "float32") -> None:
        super().__init__()
        self.drafter, self.temperature, self.precision = drafter, temperature, precision
        self.teacher = teacher.restricted(drafter.vocabulary)
        self.chunk_rows = max(1, CHUNK_LOGITS.get(drafter.vocabulary.device.type, 2**23) // len(drafter.vocabulary))

    def forward(self, batch: Batch, depth_scales: Tensor) -> tuple[Tensor, Tensor]:
        """The loss to differentiate, which is `depth_scales @ sums`, and those sums over rows, by depth."""
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            heads = [self.drafter.head(level) for level in range(batch.depth)]
            result: tuple[Tensor, Tensor] = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
                self, batch, depth_scales, self.drafter.unroll(batch), *heads
            )
        return result


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, objective: Objective, batch: Batch, depth_scales: Tensor, states: Tensor, *heads: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A token outside the draft vocabulary is a miss whatever is proposed, so its row teaches nothing.
        taught = (batch.valid & (objective.drafter.draft_ids(batch.labels) >= 0)).float()
        sums, state_grads = torch.zeros_like(depth_scales), torch.empty_like(states)
        head_grads = {head: torch.zeros_like(head) for head in heads}  # depths that share a head share this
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
                head_grads[head] += logit_grads.T @ state
        ctx.grads = [state_grads, *(head_grads.pop(head, None) for head in heads)]
        ctx.mark_non_differentiable(sums)
        return (sums * depth_scales).sum(), sums

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if grad is None else grad * output_grads[0] for grad in ctx.grads)
