"""Score the weights that are being trained on the validation documents."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.eval.acceptance.replay import Rounds, replay
from drafthead.models import ranks
from drafthead.models.batch import Batch
from drafthead.train.loss import Objective


@dataclass(frozen=True)
class Validation:
    """What the drafter did on some validation documents."""

    rounds: list[Rounds]  # of each document
    loss_sums: list[list[float]]  # of each batch, at each depth
    label_counts: list[list[int]]  # likewise

    def of_all_ranks(self) -> "Validation":
        """Return this rank's result joined with the others'. All ranks must call this."""
        parts = ranks.gather([self])
        return Validation(
            rounds=[rounds for part in parts for rounds in part.rounds],
            loss_sums=[sums for part in parts for sums in part.loss_sums],
            label_counts=[counts for part in parts for counts in part.label_counts],
        )

    def loss(self, depth_weights: Tensor) -> float:
        """Return the loss as a training step weighs it, over as many depths as have a weight."""
        by_depth = torch.tensor(self.loss_sums).sum(0) / torch.tensor(self.label_counts).sum(0).clamp(min=1)
        return float(by_depth[: len(depth_weights)] @ depth_weights / depth_weights.sum())


@torch.no_grad()
def validate(objective: Objective, batches: Iterable[Batch]) -> Validation:
    """Return the replayed rounds and the losses of these batches, from one unroll of each."""
    result = Validation(rounds=[], loss_sums=[], label_counts=[])
    for batch in batches:
        # In pieces, as all anchors are scored, which may be many times those that a step samples.
        states = torch.cat([objective.drafter.unroll(piece) for piece in objective.pieces(batch)])
        result.rounds.extend(replay(objective.drafter, batch, states))
        result.loss_sums.append(objective.summed_losses(batch, states).tolist())
        result.label_counts.append(batch.valid.sum(0).tolist())
    return result
