"""Fit acceptance length against the amount of data, and extend the curve.

A chain of depth d whose drafts are each accepted with probability a has acceptance length 1 + a + ... + a^d. The miss
rate 1 - a is taken to fall as a power of the data, as errors usually do. The curve therefore never passes d + 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafthead.eval.acceptance.statistics import interval, resampled_lengths

FITTED_POINTS = 3  # the largest shares. Smaller ones say more of the first weights than of the data
# No curve is a power law for ever. At the ends of a range, each doubling gains these shares of what the one before did.
LOW_BEND = 0.7
HIGH_BEND = 1.15
_RATES = np.linspace(0, 0.999, 10_000)

Floats = NDArray[np.float64]


class Point(NamedTuple):
    """What one training reached."""

    tokens: int  # in the replies that it was trained on
    counts: Sequence[tuple[int, int]]  # the rounds and the accepted drafts of each validation document

    @property
    def acceptance_length(self) -> float:
        """The acceptance length of all documents together."""
        return 1 + sum(accepted for _, accepted in self.counts) / max(sum(rounds for rounds, _ in self.counts), 1)

    @property
    def ci95(self) -> tuple[float, float]:
        """The interval of the acceptance length, over documents."""
        return interval(resampled_lengths(self.counts))


class Estimate(NamedTuple):
    """An acceptance length that has not been measured, with the range in which it is expected."""

    value: float
    low: float
    high: float


class ScalingCurve:
    """The curve through some trainings that were validated on the same documents."""

    def __init__(self, points: Sequence[Point], depth: int) -> None:
        """Fit at least `FITTED_POINTS` points, which are ordered by their tokens."""
        fitted = points[-FITTED_POINTS:]
        self._lengths_by_rate = np.polyval(np.ones(depth + 1), _RATES)
        self._doublings = np.log2([point.tokens / fitted[-1].tokens for point in fitted])
        self._log_misses = self._log_miss(np.array([point.acceptance_length for point in fitted]))
        # [points, resamples]. Each column has drawn the same documents for all points.
        self._resampled = np.stack([resampled_lengths(point.counts) for point in fitted])

    @property
    def rises(self) -> bool:
        """Whether the largest share is the best, and beats the smallest beyond the noise of the documents."""
        low, _ = interval(self._resampled[-1] - self._resampled[0])
        return low > 0 and bool(self._log_misses[-1] < self._log_misses[:-1].min())

    @property
    def is_levelling_off(self) -> bool:
        """Whether the last doubling gained less than the one before, by more than the choice of documents explains."""
        earlier, later = self._gains(self._log_miss(self._resampled))
        low, _ = interval(earlier - later)
        return low > 0

    def at(self, factor: float) -> Estimate:
        """Return the acceptance length for this many times the data of the largest share."""
        doublings = float(np.log2(factor))
        resampled = self._log_miss(self._resampled)
        low, _ = interval(self._extended(resampled, _bent(doublings, min(LOW_BEND, self._seen_bend()))))
        _, high = interval(self._extended(resampled, _bent(doublings, HIGH_BEND)))
        return Estimate(float(self._extended(self._log_misses, doublings)), low, high)

    def _extended(self, log_misses: Floats, doublings: float) -> Floats:
        """Return the acceptance length on a line through the last point, with the slope of those that still tell."""
        first = -2 if self.is_levelling_off else 0
        slope = np.polyfit(self._doublings[first:], log_misses[first:], deg=1)[0]
        rate = 1 - np.exp(log_misses[-1] + slope * doublings)
        return np.asarray(np.interp(rate, _RATES, self._lengths_by_rate))

    def _seen_bend(self) -> float:
        """Return what the last doubling gained, as a share of what the one before did."""
        earlier, later = self._gains(self._log_misses)
        return float(max(later, 0) / earlier) if earlier > 0 else 1.0

    def _gains(self, log_misses: Floats) -> Floats:
        """Return how fast the miss rate fell in each of the last two steps from point to point."""
        return np.asarray((-np.diff(log_misses, axis=0).T / np.diff(self._doublings)).T[-2:])

    def _log_miss(self, acceptance_lengths: Floats) -> Floats:
        return np.asarray(np.log1p(-np.interp(acceptance_lengths, self._lengths_by_rate, _RATES)))


def _bent(doublings: float, bend: float) -> float:
    """Return what so many doublings are worth, if each gains `bend` times what the one before did."""
    return float(bend * (1 - bend**doublings) / (1 - bend))
