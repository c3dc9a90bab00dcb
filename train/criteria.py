"""The choices of train.loss: how far a draft distribution is from what it is taught.

Each criterion returns the loss of every prediction together with its gradient at the draft's logits, so that autograd
need not keep any logits. To add one, list it in `CRITERIA`, and among the values of `loss` in
`configs/sections/train.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.configs.sections.train import TrainSettings

LK_DECAY = 3.0  # how soon, as acceptance rises, KL gives way to the rate of rejection


class TeacherTargets(NamedTuple):
    """What every depth that works on a row is taught. What the criterion does not need is left empty."""

    labels: Tensor  # [rows, 1, 1]: the written token, as an index into the loss vocabulary
    probs: Tensor  # [rows, 1, loss vocabulary]: the target's distribution, renormalised
    mass: Tensor  # [rows, 1, 1]: the share of the loss vocabulary in the target's whole distribution


class Criterion(NamedTuple):
    """A loss on the draft's logits, and what it needs of the teacher."""

    # Takes the draft's log-probabilities [rows, depths, loss vocabulary], which it may overwrite.
    losses_and_gradients: Callable[[Tensor, TeacherTargets], tuple[Tensor, Tensor]]
    needs_probs: bool = True
    needs_mass: bool = False  # the teacher's logits are then formed over the target's whole vocabulary


def _soft_cross_entropy(log_probs: Tensor, targets: TeacherTargets) -> tuple[Tensor, Tensor]:
    losses = -(targets.probs @ log_probs.mT)[:, 0]
    return losses, log_probs.exp_().sub_(targets.probs)


def _hard_cross_entropy(log_probs: Tensor, targets: TeacherTargets) -> tuple[Tensor, Tensor]:
    labels = targets.labels.expand(-1, log_probs.shape[1], 1)
    label_log_probs = log_probs.gather(-1, labels)
    losses = -label_log_probs[..., 0]
    return losses, log_probs.exp_().scatter_(-1, labels, label_log_probs.expm1())


def _lk_hybrid(log_probs: Tensor, targets: TeacherTargets) -> tuple[Tensor, Tensor]:
    """Compute the hybrid of the LK paper: KL while little is accepted, and then the rate of rejection itself.

    The KL is to the target's distribution over the loss vocabulary. Acceptance is against its true probabilities, as an
    engine verifies with those.
    """
    draft_probs = log_probs.exp()
    divergence = (torch.xlogy(targets.probs, targets.probs) - targets.probs * log_probs).sum(-1, keepdim=True)
    true_probs = targets.probs * targets.mass
    acceptance = torch.minimum(draft_probs, true_probs).sum(-1, keepdim=True)
    kl_weight = torch.exp(-LK_DECAY * acceptance)  # the gradient treats it as a constant
    losses = kl_weight * divergence + (1 - kl_weight) * (1 - acceptance)

    # Acceptance rises only with the tokens that the draft makes less likely than the target does.
    too_low = draft_probs.where(draft_probs < true_probs, 0)
    rejection_gradients = draft_probs * too_low.sum(-1, keepdim=True) - too_low
    return losses[..., 0], kl_weight * (draft_probs - targets.probs) + (1 - kl_weight) * rejection_gradients


CRITERIA = {
    "soft": Criterion(_soft_cross_entropy),
    "hard": Criterion(_hard_cross_entropy, needs_probs=False),
    "lk": Criterion(_lk_hybrid, needs_mass=True),
}


def criterion_of(settings: TrainSettings) -> Criterion:
    """Return the criterion that these settings choose."""
    return CRITERIA[settings.loss or "soft"]
