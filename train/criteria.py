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
TV_LABEL_SHARE = 0.1  # of the cross-entropy, which still has a gradient where the distributions hardly overlap


class TeacherTargets(NamedTuple):
    """What every depth that works on a row is taught. What the criterion does not need is left empty."""

    labels: Tensor  # [rows, 1, 1]: the written token, as an index into the loss vocabulary
    probs: Tensor  # [rows, 1, loss vocabulary]: the target's distribution, renormalised
    mass: Tensor  # [rows, 1, 1]: the share of the loss vocabulary in the target's whole distribution

    def probs_of(self, ids: Tensor) -> Tensor:
        """Return the probability with which each of `ids` [rows, depths, n] is taught."""
        if not self.probs.shape[-1]:
            return (ids == self.labels).float()
        return self.probs.expand(-1, ids.shape[1], -1).gather(-1, ids)

    def label_probs(self, log_probs: Tensor) -> Tensor:
        """Return the probability [rows, depths] that each draft distribution gives the written token."""
        return log_probs.gather(-1, self.labels.expand(-1, log_probs.shape[1], 1))[..., 0].exp()

    def acceptance(self, log_probs: Tensor) -> Tensor:
        """Return the chance [rows, depths] that a sampled draft is accepted by the distribution that is taught."""
        if not self.probs.shape[-1]:
            return self.label_probs(log_probs)
        return log_probs.exp().clamp_(max=self.probs).sum(-1)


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

    rejection_gradients = _rejection_gradients(draft_probs, true_probs)
    return losses[..., 0], kl_weight * (draft_probs - targets.probs) + (1 - kl_weight) * rejection_gradients


def _total_variation(log_probs: Tensor, targets: TeacherTargets) -> tuple[Tensor, Tensor]:
    """Compute the `tv` loss: the L1 distance, which is twice the total variation, and a little cross-entropy."""
    draft_probs = log_probs.exp()
    distances = (draft_probs - targets.probs).abs_().sum(-1)
    distance_gradients = _rejection_gradients(draft_probs, targets.probs).mul_(2)
    label_losses, label_gradients = _hard_cross_entropy(log_probs, targets)
    return distances.lerp_(label_losses, TV_LABEL_SHARE), distance_gradients.lerp_(label_gradients, TV_LABEL_SHARE)


def _rejection_gradients(draft_probs: Tensor, target_probs: Tensor) -> Tensor:
    """Return the gradient of the rate of rejection at the draft's logits."""
    # Acceptance rises only with the tokens that the draft makes less likely than the target does.
    too_low = draft_probs.where(draft_probs < target_probs, 0)
    return (draft_probs * too_low.sum(-1, keepdim=True)).sub_(too_low)


CRITERIA = {
    "soft": Criterion(_soft_cross_entropy),
    "hard": Criterion(_hard_cross_entropy, needs_probs=False),
    "lk": Criterion(_lk_hybrid, needs_mass=True),
    "tv": Criterion(_total_variation),
}


def criterion_of(settings: TrainSettings) -> Criterion:
    """Return the criterion that these settings choose."""
    return CRITERIA[settings.loss or "soft"]
