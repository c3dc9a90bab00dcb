"""Scale the estimated time of each pass to what `drafthead bench` has measured on the user's own servers.

A test gives two times at each load: a plain step, and a round of one drafter at one depth. Each gives one factor. The
first is for the plain step. The second is for all that a round adds to it, which the estimate divides between drafting
and verifying. Other drafters and depths then cost what the estimate says, times these factors.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from drafthead.errors import InputError, join_names
from drafthead.eval.bench.step_times import StepTimes
from drafthead.eval.speedup.cost_model import CostModel, Pass
from drafthead.eval.speedup.server_model import AverageRequest, ScoredTree, ServerModel
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import Drafter


class Calibration(NamedTuple):
    """A saved A/B test, and the drafter that its candidate served."""

    times: StepTimes
    drafter: Drafter

    def require_load(self, concurrency: int) -> None:
        """Refuse a concurrency that the test did not measure."""
        if concurrency in self.times.unusable_loads:
            raise self.times.unusable_loads[concurrency]
        if concurrency not in self.times.by_load:
            measured = join_names([str(load) for load in self.times.by_load])
            raise InputError(
                f"The saved test has no concurrency of {concurrency}",
                f"Give --concurrency one of those that it has: {measured}.",
            )


class _Factors(NamedTuple):
    """The measured times of one load over the estimated ones."""

    step: float
    speculation: float


class Calibrated:
    """The `CostModel` of the servers of a saved test."""

    device = "the tested servers"
    estimated = True
    error = 0.15

    def __init__(
        self, estimate: CostModel, times: StepTimes, estimate_tested: Callable[[AverageRequest], ServerModel]
    ) -> None:
        """Calibrate an `estimate`. `estimate_tested` gives the same estimate for the drafter of the test."""
        self.estimate = estimate
        self.max_concurrency = max(times.by_load)
        context_length = times.prompt_length + round(times.reply_length / 2)
        tested = estimate_tested(AverageRequest(times.prompt_length, times.reply_length - 1, context_length))
        self._prefill_factor = times.first_token_seconds / tested.prefill_seconds
        self._factors: dict[int, _Factors] = {}
        for concurrency, load in times.by_load.items():
            chain = ScoredTree(Tree.chain(load.depth), load.tokens_per_round)
            step_seconds, round_seconds = tested.step_and_round_seconds(concurrency, chain)
            self._factors[concurrency] = _Factors(
                step=load.step_seconds / step_seconds,
                speculation=(load.round_seconds - load.step_seconds) / (round_seconds - step_seconds),
            )

    def next_concurrency(self, concurrency: int) -> int | None:
        """Return the next concurrency that was measured, or None after the last."""
        return min((load for load in self._factors if load > concurrency), default=None)

    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        """Return the calibrated time of each pass."""
        return {forward: self._seconds(forward) for forward in passes}

    def _seconds(self, forward: Pass) -> float:
        estimated = self._estimated(forward)
        if not forward.context_length:
            return self._prefill_factor * estimated
        factors = self._factors[forward.num_sequences]
        if not forward.is_target:
            return factors.speculation * estimated
        plain_step = self._estimated(forward._replace(num_tokens=1, num_scored=1))
        return factors.step * plain_step + factors.speculation * (estimated - plain_step)

    def _estimated(self, forward: Pass) -> float:
        return self.estimate.seconds([forward])[forward]
