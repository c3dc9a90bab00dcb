"""From rounds to the figures that are reported."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from drafthead.eval.acceptance.replay import Rounds

RESAMPLES = 2000


class Acceptance(BaseModel, frozen=True):
    acceptance_length: float  # tokens per verification, the target's own included: 1 to depth + 1
    ci95: tuple[float, float]
    per_depth: list[float]  # the share of all rounds in which this draft and all before it were accepted
    per_depth_conditional: list[float]  # the same, among the rounds that accepted all drafts before it
    prompts: int
    rounds: int
    tokens: int  # emitted by those rounds


class Gain(BaseModel, frozen=True):
    """In acceptance length, over something that was scored on the same prompts."""

    difference: float
    ci95: tuple[float, float]

    def __str__(self) -> str:
        return "{:+.3f} ({:+.3f} to {:+.3f})".format(self.difference, *self.ci95)


def length_of(by_prompt: Sequence[Rounds]) -> float:
    """With no round at all it is 1: nothing was gained."""
    return 1 + sum(map(sum, by_prompt)) / max(sum(map(len, by_prompt)), 1)


def summarize(by_prompt: Sequence[Rounds], depth: int) -> Acceptance:
    """Pool the rounds of all prompts."""
    pooled = np.array([count for accepted in by_prompt for count in accepted])
    reached = [int((pooled >= k).sum()) for k in range(depth + 1)]
    return Acceptance(
        acceptance_length=length_of(by_prompt),
        ci95=_interval(_resampled(by_prompt)),
        per_depth=[count / max(reached[0], 1) for count in reached[1:]],
        per_depth_conditional=[reached[k + 1] / max(reached[k], 1) for k in range(depth)],
        prompts=len(by_prompt),
        rounds=reached[0],
        tokens=reached[0] + int(pooled.sum()),
    )


def paired_gain(baseline: Sequence[Rounds], candidate: Sequence[Rounds]) -> Gain:
    """Both were scored on the same prompts, in the same order."""
    assert len(baseline) == len(candidate)
    interval = _interval(_resampled(candidate) - _resampled(baseline))
    return Gain(difference=length_of(candidate) - length_of(baseline), ci95=interval)


def _resampled(by_prompt: Sequence[Rounds]) -> NDArray[np.float64]:
    """Acceptance lengths of resamples, the same ones each time. Rounds of a reply are alike, so prompts are drawn."""
    if not by_prompt:
        return np.ones(RESAMPLES)
    rounds, drafts = (np.array(list(map(total, by_prompt))) for total in (len, sum))
    picks = np.random.default_rng(0).integers(len(by_prompt), size=(RESAMPLES, len(by_prompt)))
    return np.asarray(1 + drafts[picks].sum(1) / rounds[picks].sum(1).clip(min=1))


def _interval(resampled: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)
