"""AdamW, with Muon for the hidden matrices if the recipe asks for it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn

from drafthead.configs.sections.train import TrainSettings
from drafthead.models import ranks
from drafthead.models.device import training_precision
from drafthead.models.drafters.base import Drafter
from drafthead.train.sampler import share_evenly

MUON_RATE = 3.0  # times AdamW's
MOMENTUM = 0.95
QUINTIC = (3.4445, -4.7750, 2.0315)  # the published Newton-Schulz coefficients
ITERATIONS = 5


class Optimizer(torch.optim.AdamW):
    """Each group trains at its `relative_rate`, and with Muon if it says `muon`.

    torch's own Muon always multiplies in bfloat16, which many CPUs emulate at a small fraction of the speed.
    """

    def __init__(self, drafter: Drafter, adapter: Iterable[nn.Parameter], settings: TrainSettings) -> None:
        weights = [weight for weight in drafter.parameters() if weight.requires_grad]
        # A row of these belongs to one token, and Muon would move the rare tokens as far as the common ones.
        tables = {drafter.head(level) for level in range(drafter.config.depth)}
        tables |= {module.weight for module in drafter.modules() if isinstance(module, nn.Embedding)}
        muon = {weight for weight in weights if settings.optimizer == "muon" and weight.ndim == 2} - tables
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight in muon], "muon": True, "relative_rate": MUON_RATE},
            {"params": [weight for weight in weights if weight not in muon and weight.ndim > 1]},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        if settings.joint:
            assert settings.joint.learning_rate and settings.learning_rate
            rate = settings.joint.learning_rate / settings.learning_rate
            groups.append({"params": list(adapter), "weight_decay": 0.0, "relative_rate": rate})
        groups = [{"muon": False, "relative_rate": 1.0, **group} for group in groups]
        self.muon_dtype = getattr(torch, training_precision(settings.precision, weights[0].device))
        super().__init__(groups, betas=(0.9, 0.95), weight_decay=settings.weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["muon"]:
                self._step_muon(group["params"], group["lr"], group["weight_decay"])
        super().step()

    def _step_muon(self, weights: list[Tensor], rate: float, weight_decay: float) -> None:
        """Each rank orthogonalises only its own matrices, which is nearly all the work, and sends the others those.

        Every rank keeps all momenta, so a checkpoint does not depend on the number of ranks.
        """
        owners = deal_matrices([weight.shape for weight in weights], ranks.count())
        updates: dict[Tensor, Tensor] = {}
        for weight, owner in zip(weights, owners, strict=True):
            assert weight.grad is not None
            state = self.state[weight]
            if not state:  # AdamW expects a step count in every state that it loads
                state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
            state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            if owner == ranks.index():
                direction = weight.grad.lerp_(state["momentum"], MOMENTUM)
                updates[weight] = orthogonalized(direction.to(self.muon_dtype)).contiguous()
            weight.grad = None  # so AdamW passes it over
        # Only now, as a rank that waits for an update could not work on its own.
        for weight, owner in zip(weights, owners, strict=True):
            update = updates.pop(weight) if weight in updates else weight.new_empty(weight.shape, dtype=self.muon_dtype)
            if ranks.count() > 1:
                distributed.broadcast(update, owner)
            size = 0.2 * max(weight.shape) ** 0.5  # gives the update the RMS that AdamW's usually has
            weight.mul_(1 - rate * weight_decay)
            weight.sub_(update, alpha=rate * size)


def muon_flops(shape: Sequence[int]) -> int:
    """Return the arithmetic of orthogonalising a matrix of this shape."""
    short, long = sorted(shape)
    return ITERATIONS * (4 * short * short * long + 2 * short**3)


def deal_matrices(shapes: Sequence[Sequence[int]], rank_count: int) -> list[int]:
    """Return the rank that orthogonalises each matrix, so that the busiest has little to do."""
    shares = share_evenly(range(len(shapes)), [muon_flops(shape) for shape in shapes], rank_count)
    owners = {matrix: rank for rank, share in enumerate(shares) for matrix in share}
    return [owners[matrix] for matrix in range(len(shapes))]


def orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    wide: Tensor = matrix / matrix.norm().clamp(min=1e-12)
    linear, cubic, quintic = QUINTIC
    for _ in range(ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide
