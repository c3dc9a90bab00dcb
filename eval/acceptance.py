"""From rounds to the figures that are reported."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from drafthead.eval.replay import Rounds

RESAMPLES = 2000


class Acceptance(BaseModel, frozen=True):
    acceptance_length: float  # tokens per verification, the target's own included: 1 to depth + 1
    ci95: tuple[float, float]
    per_depth: list[float]  # the share of all rounds in which this draft and all before it were accepted
    per_depth_conditional: list[float]  # the same, among the rounds that accepted all drafts before it
    prompts: int
    rounds: int
    tokens: int  # emitted by those rounds


def summarize(by_prompt: Sequence[Rounds], depth: int) -> Acceptance:
    """Pool the rounds of all prompts. With no round at all, the length is 1: nothing was gained."""
    drafts = sum(map(sum, by_prompt))
    pooled = np.array([count for accepted in by_prompt for count in accepted])
    reached = [int((pooled >= k).sum()) for k in range(depth + 1)]
    return Acceptance(
        acceptance_length=1 + drafts / max(reached[0], 1),
        ci95=_interval(_resampled(by_prompt)),
        per_depth=[count / max(reached[0], 1) for count in reached[1:]],
        per_depth_conditional=[reached[k + 1] / max(reached[k], 1) for k in range(depth)],
        prompts=len(by_prompt),
        rounds=reached[0],
        tokens=reached[0] + drafts,
    )


def paired_interval(baseline: Sequence[Rounds], candidate: Sequence[Rounds]) -> tuple[float, float]:
    """95% for the candidate's gain in acceptance length. Both were scored on the same prompts, in the same order."""
    assert len(baseline) == len(candidate)
    return _interval(_resampled(candidate) - _resampled(baseline))


def _resampled(by_prompt: Sequence[Rounds]) -> NDArray[np.float64]:
    """Acceptance lengths of resamples, the same ones each time. Rounds of a reply are alike, so prompts are drawn."""
    rounds, drafts = (np.array(list(map(total, by_prompt))) for total in (len, sum))
    picks = np.random.default_rng(0).integers(len(by_prompt), size=(RESAMPLES, len(by_prompt)))
    return np.asarray(1 + drafts[picks].sum(1) / rounds[picks].sum(1).clip(min=1))


def _interval(resampled: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)
