"""The optimizer, which is AdamW or Muon beside AdamW."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.tensor import DTensor

from drafthead.configs.sections.train import TrainSettings
from drafthead.models import ranks
from drafthead.models.device import DTYPES, training_precision
from drafthead.models.drafters.base import Drafter
from drafthead.train.sampler import share_evenly
from drafthead.train.sharded_tensors import sharded_like, whole

ADAMW_BETAS = (0.9, 0.95)
MUON_RATE = 3.0  # times AdamW's
MUON_MOMENTUM = 0.95
# The first gradients are soon out of date, so the momentum starts lower and rises over so many steps.
FIRST_MUON_MOMENTUM = 0.8
MOMENTUM_STEPS = 400
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # as published with Muon
NEWTON_SCHULZ_ITERATIONS = 5


class Optimizer(torch.optim.AdamW):
    """AdamW, except for the parameter group that is marked `muon`. Each group has a `relative_rate` of its own.

    Muon is written out here because torch's always multiplies in bfloat16, which many CPUs emulate very slowly.
    """

    def __init__(
        self,
        drafter: Drafter,
        adapter_weights: Iterable[nn.Parameter],
        settings: TrainSettings,
        *,
        is_warm_start: bool = False,
    ) -> None:
        """Group the drafter's weights, and the `adapter_weights` that joint training adds to the target."""
        # A method's own rates suit the size of its first weights, and another trainer's may be far smaller.
        own_rates = {} if is_warm_start else drafter.relative_rates()
        weights = [weight for weight in drafter.parameters() if weight.requires_grad and weight not in own_rates]
        muon_weights = _hidden_matrices(drafter) if settings.optimizer == "muon" else set()
        # Checkpoints know a parameter by its index, so the order of the groups must stay.
        groups = [
            _group(
                [weight for weight in weights if weight in muon_weights],
                muon=True,
                relative_rate=MUON_RATE,
                momentum=MUON_MOMENTUM,
            ),
            _group([weight for weight in weights if weight not in muon_weights and weight.ndim > 1]),
            _group([weight for weight in weights if weight.ndim <= 1], weight_decay=0.0),
        ]
        groups += [_group([weight], weight_decay=0.0, relative_rate=rate) for weight, rate in own_rates.items()]
        if settings.joint:
            assert settings.joint.learning_rate is not None
            assert settings.learning_rate is not None
            relative_rate = settings.joint.learning_rate / settings.learning_rate
            groups.append(_group(list(adapter_weights), weight_decay=0.0, relative_rate=relative_rate))
        self.muon_dtype = DTYPES[training_precision(settings.precision, weights[0].device)]
        super().__init__(groups, betas=ADAMW_BETAS, weight_decay=settings.weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group["muon"]:
                self._step_muon(
                    group["params"], rate=group["lr"], weight_decay=group["weight_decay"], momentum=group["momentum"]
                )
        super().step()

    def _step_muon(self, weights: list[Tensor], rate: float, weight_decay: float, momentum: float) -> None:
        """Update these matrices by Muon, and clear their gradients so that AdamW passes them over.

        Orthogonalizing is nearly all the work, so each rank does it only for its own matrices, and sends the others
        the updates. A momentum lies where its weight does, whichever rank owns the matrix.
        """
        owners = assign_matrices([weight.shape for weight in weights], ranks.count())
        local_directions: dict[Tensor, Tensor] = {}
        for weight, owner in zip(weights, owners, strict=True):
            assert weight.grad is not None
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
                # AdamW expects a step count in every state that it loads.
                state["step"] = torch.zeros((), device=weight.device)
            state["momentum"].lerp_(weight.grad, 1 - momentum)
            is_owner = owner == ranks.index()
            if is_owner or isinstance(weight, DTensor):  # every rank must join the gather of a sharded matrix
                direction = whole(weight.grad.lerp_(state["momentum"], momentum).to(self.muon_dtype))
                if is_owner:
                    local_directions[weight] = direction
            weight.grad = None
        # Nothing is exchanged meanwhile, as a rank that waited for another's matrix could not work on its own.
        local_updates = {
            weight: orthogonalized(local_directions.pop(weight)).contiguous() for weight in list(local_directions)
        }
        for weight, owner in zip(weights, owners, strict=True):
            if owner == ranks.index():
                update = local_updates.pop(weight)
            else:
                update = torch.empty(weight.shape, dtype=self.muon_dtype, device=weight.device)
            if ranks.count() > 1:
                distributed.broadcast(update, owner)
            scale = 0.2 * max(weight.shape) ** 0.5  # gives the update the RMS that AdamW's usually has
            weight.mul_(1 - rate * weight_decay)
            weight.sub_(sharded_like(update, weight), alpha=rate * scale)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """Set the rate of each parameter group of an `Optimizer`, which Accelerate may have wrapped."""
    for group in optimizer.param_groups:
        group["lr"] = rate * group["relative_rate"]


def set_momentum(optimizer: torch.optim.Optimizer, step: int) -> None:
    """Set Muon's momentum for this step of a training."""
    risen = min(1, step / MOMENTUM_STEPS)
    for group in optimizer.param_groups:
        if group["muon"]:
            group["momentum"] = FIRST_MUON_MOMENTUM + risen * (MUON_MOMENTUM - FIRST_MUON_MOMENTUM)


def _group(weights: Sequence[Tensor], **options: float) -> dict[str, Any]:
    return {"params": weights, "muon": False, "relative_rate": 1.0, **options}


def _hidden_matrices(drafter: Drafter) -> set[Tensor]:
    """Return the drafter's matrices, except its heads and embeddings.

    A row of those belongs to one token, and Muon would move the rare tokens as far as the common ones.
    """
    heads = set(drafter.heads_of_all_depths())
    embeddings = {module.weight for module in drafter.modules() if isinstance(module, nn.Embedding)}
    matrices: set[Tensor] = {weight for weight in drafter.parameters() if weight.ndim == 2}
    return matrices - heads - embeddings


def muon_flops(shape: Sequence[int]) -> int:
    """Return the FLOPs of orthogonalizing a matrix of this shape."""
    short, long = sorted(shape)
    return NEWTON_SCHULZ_ITERATIONS * (4 * short * short * long + 2 * short**3)


def assign_matrices(shapes: Sequence[Sequence[int]], num_ranks: int) -> list[int]:
    """Return the rank that orthogonalizes each matrix, chosen so that the busiest rank has little to do."""
    costs = [muon_flops(shape) for shape in shapes]
    owners = [0] * len(shapes)
    for rank, indices in enumerate(share_evenly(range(len(shapes)), costs, num_ranks)):
        for index in indices:
            owners[index] = rank
    return owners


def orthogonalized(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors and all singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    result: Tensor = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = result @ result.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.addmm(result, polynomial, result, beta=linear)
    return result
