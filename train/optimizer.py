"""AdamW, with Muon for the hidden matrices if the recipe asks for it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.configs.schema import TrainSettings
from drafthead.models.device import training_precision
from drafthead.models.drafter import Drafter

MUON_RATE = 3.0  # times AdamW's
MOMENTUM = 0.95
QUINTIC = (3.4445, -4.7750, 2.0315)  # the published Newton-Schulz coefficients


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
            for weight in group["params"] if group["muon"] else ():
                state = self.state[weight]
                if not state:  # AdamW expects a step count in every state that it loads
                    state.update(momentum=torch.zeros_like(weight), step=weight.new_zeros(()))
                direction = weight.grad.lerp_(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                size = 0.2 * max(weight.shape) ** 0.5  # gives the update the RMS that AdamW's usually has
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonalized(direction.to(self.muon_dtype)), alpha=group["lr"] * size)
                weight.grad = None  # so AdamW passes it over
        super().step()


def orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    wide: Tensor = matrix / matrix.norm().clamp(min=1e-12)
    linear, cubic, quintic = QUINTIC
    for _ in range(5):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide
