"""From rounds to the figures that are reported."""

from collections.abc import Sequence

import numpy as np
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
    rounds = np.array([len(accepted) for accepted in by_prompt])
    drafts = np.array([sum(accepted) for accepted in by_prompt])
    pooled = np.array([count for accepted in by_prompt for count in accepted])
    reached = [int((pooled >= k).sum()) for k in range(depth + 1)]
    # Rounds of one reply are alike, so whole prompts are resampled.
    picks = np.random.default_rng(0).integers(len(by_prompt), size=(RESAMPLES, len(by_prompt)))
    low, high = np.percentile(1 + drafts[picks].sum(1) / rounds[picks].sum(1).clip(min=1), [2.5, 97.5])
    return Acceptance(
        acceptance_length=1 + int(drafts.sum()) / max(reached[0], 1),
        ci95=(float(low), float(high)),
        per_depth=[count / max(reached[0], 1) for count in reached[1:]],
        per_depth_conditional=[reached[k + 1] / max(reached[k], 1) for k in range(depth)],
        prompts=len(by_prompt),
        rounds=reached[0],
        tokens=reached[0] + int(drafts.sum()),
    )
