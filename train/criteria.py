"""How far a draft distribution is from what it is taught: each row's loss, and its gradient at the draft's logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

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
