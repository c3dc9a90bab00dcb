"""Turn rounds into acceptance lengths, with bootstrap confidence intervals."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from drafthead.eval.acceptance.replay import Rounds

RESAMPLES = 2000


class Acceptance(BaseModel, frozen=True):
    """How many drafts the target accepted, pooled over all rounds of some prompts."""

    acceptance_length: float  # tokens per verification, the target's own included: 1 to depth + 1
    ci95: tuple[float, float]
    per_depth: list[float]  # the share of all rounds in which this draft and all before it were accepted
    per_depth_conditional: list[float]  # the same, among the rounds that accepted all drafts before it
    prompts: int
    rounds: int
    tokens: int  # emitted by those rounds


class Gain(BaseModel, frozen=True):
    """The difference in acceptance length between two ways to draft that were scored on the same prompts."""

    difference: float
    ci95: tuple[float, float]

    def __str__(self) -> str:
        low, high = self.ci95
        return f"{self.difference:+.3f} ({low:+.3f} to {high:+.3f})"


def pooled_acceptance_length(rounds_by_prompt: Sequence[Rounds]) -> float:
    """Return the acceptance length of all these rounds together. With no round it is 1, as nothing was gained."""
    num_accepted = sum(sum(rounds) for rounds in rounds_by_prompt)
    num_rounds = sum(len(rounds) for rounds in rounds_by_prompt)
    return 1 + num_accepted / max(num_rounds, 1)


def summarize(rounds_by_prompt: Sequence[Rounds], depth: int) -> Acceptance:
    """Return the acceptance of all these rounds together, with a rate for each depth up to `depth`."""
    accepted = np.array([count for rounds in rounds_by_prompt for count in rounds])
    num_rounds = len(accepted)
    # at_least[k] is the number of rounds that accepted k drafts or more.
    at_least = [int((accepted >= count).sum()) for count in range(depth + 1)]
    return Acceptance(
        acceptance_length=pooled_acceptance_length(rounds_by_prompt),
        ci95=interval(resampled_lengths(round_counts(rounds_by_prompt))),
        per_depth=[count / max(num_rounds, 1) for count in at_least[1:]],
        per_depth_conditional=[at_least[k + 1] / max(at_least[k], 1) for k in range(depth)],
        prompts=len(rounds_by_prompt),
        rounds=num_rounds,
        tokens=num_rounds + int(accepted.sum()),
    )


def paired_gain(baseline: Sequence[Rounds], candidate: Sequence[Rounds]) -> Gain:
    """Return the candidate's gain over the baseline. Both must list the same prompts in the same order."""
    assert len(baseline) == len(candidate)
    differences = resampled_lengths(round_counts(candidate)) - resampled_lengths(round_counts(baseline))
    return Gain(
        difference=pooled_acceptance_length(candidate) - pooled_acceptance_length(baseline), ci95=interval(differences)
    )


def round_counts(rounds_by_prompt: Sequence[Rounds]) -> list[tuple[int, int]]:
    """Return for each prompt its number of rounds, and of accepted drafts."""
    return [(len(rounds), sum(rounds)) for rounds in rounds_by_prompt]


def resampled_lengths(counts: Sequence[tuple[int, int]]) -> NDArray[np.float64]:
    """Return the acceptance length of each bootstrap resample of these `round_counts`.

    Whole prompts are drawn, because the rounds of one reply are alike. The seed is fixed, so two calls draw the same
    prompts, and their difference is paired.
    """
    num_prompts = len(counts)
    if num_prompts == 0:
        return np.ones(RESAMPLES)
    num_rounds, num_accepted = np.array(counts).T
    drawn = np.random.default_rng(0).integers(num_prompts, size=(RESAMPLES, num_prompts))
    return np.asarray(1 + num_accepted[drawn].sum(1) / num_rounds[drawn].sum(1).clip(min=1))


def interval(resampled: NDArray[np.float64]) -> tuple[float, float]:
    """Return the range that holds the middle 95% of the resamples."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)
