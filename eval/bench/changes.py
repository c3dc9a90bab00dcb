"""How each figure of one load changed from the baseline to the candidate, and how sure that change is.

A change is that of the figures pooled over all repeats. Its confidence interval comes from how the repeats scatter,
and is widened if the client itself ran late.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import numpy as np

from drafthead.eval.bench.agreement import BaselineTexts
from drafthead.eval.bench.measurement import SIDES, Repeat, Sides, replies_of
from drafthead.eval.bench.metrics import (
    AGREEMENT_FIGURES,
    BROKEN_REPLY_FIGURES,
    FIGURES,
    MIN_SAMPLES,
    SHARE_FIGURES,
    TIME_LABELS,
    FigureValues,
    load_figures,
)

# How often an interval misses the truth. It is small because a run looks at each interval several times: four looks
# let a figure that is just beyond its margin hold in at most 0.4% of runs.
RISK = 0.002
TOLERATED_LAG_SECONDS = 0.005  # an idle client's timer is late by about one millisecond
_CLOCK_READINGS = 2  # a time lies between two readings of the clock, and each may be late
_RATE_FIGURES = ("tokens_per_second", "requests_per_second")
_ANY_SAMPLE_COUNT = dict.fromkeys(MIN_SAMPLES, 1)  # a repeat's own p95 only gauges the noise of the pooled one
_LARGEST_LOG_RATIO = 100  # so that the end of a very wide interval does not overflow

Interval = tuple[float, float]
RepeatsBySide = Mapping[str, Sequence[Repeat]]  # at one load


@dataclass(frozen=True)
class FigureChange:
    """One figure on both sides. `change` is the difference for a share, and else the ratio less one."""

    baseline: float | None
    candidate: float | None
    change: float | None = None
    interval: Interval | None = None

    @property
    def beyond_noise(self) -> bool:
        """Whether the interval of the change excludes zero."""
        if self.interval is None:
            return False
        low, high = self.interval
        return low > 0 or high < 0

    def on(self, side: str) -> float | None:
        """Return the figure of the side with this name."""
        return self.baseline if side == "baseline" else self.candidate


Changes = dict[str, FigureChange]  # by the figure's name


def repeats_by_side(sides: Sides, concurrency: int) -> RepeatsBySide:
    """Return each side's repeats at one load."""
    return {name: side.repeats_at(concurrency) for name, side in sides.items()}


def load_changes(repeats: RepeatsBySide, is_greedy: bool, hourly_price: float | None = None) -> Changes:
    """Return every figure of one load. One side alone has no changes and no intervals."""
    pooled = {side: load_figures(repeats[side], hourly_price) | dict.fromkeys(AGREEMENT_FIGURES) for side in repeats}
    if len(repeats) == len(SIDES):
        changes = _changes_with_intervals(repeats, pooled, is_greedy)
    else:
        changes = side_by_side(pooled)
    return {name: changes[name] for name in FIGURES}


def side_by_side(values_by_side: Mapping[str, FigureValues]) -> Changes:
    """Set each side's figures beside the other's, without intervals. Either side may be absent."""
    baseline_values = values_by_side.get("baseline", {})
    candidate_values = values_by_side.get("candidate", {})
    changes = {}
    for name in baseline_values or candidate_values:
        baseline = baseline_values.get(name)
        candidate = candidate_values.get(name)
        changes[name] = FigureChange(baseline, candidate, change=_change(name, baseline, candidate))
    return changes


def _change(name: str, baseline: float | None, candidate: float | None) -> float | None:
    if baseline is None or candidate is None:
        return None
    if name in SHARE_FIGURES:
        return candidate - baseline
    return candidate / baseline - 1 if baseline else None


def _changes_with_intervals(repeats: RepeatsBySide, pooled: Mapping[str, FigureValues], is_greedy: bool) -> Changes:
    """Return the changes between two sides, with an interval for each figure that a guardrail can hold."""
    repeats_in_pairs = _equally_many(repeats)
    replies = {side: [replies_of(group) for group in repeats_in_pairs[side]] for side in SIDES}
    baseline_texts = BaselineTexts(replies["baseline"], is_greedy)
    per_repeat = {side: _figures_per_repeat(repeats_in_pairs[side], baseline_texts) for side in SIDES}
    pooled = {side: pooled[side] | _mean_agreement(per_repeat[side]) for side in SIDES}
    lag = client_lag(repeats)

    changes = side_by_side(pooled)
    for name, figure in changes.items():
        if not FIGURES[name].worse or figure.change is None:
            continue
        interval = _interval_of_change(name, figure.change, per_repeat)
        if interval is None:
            continue
        low, high = _widened_by_lag(name, interval, lag, pooled.values())
        if name in BROKEN_REPLY_FIGURES and low > 0:
            # A near-tie flips the same way in every repeat, so one prompt's replies prove no fault.
            low -= baseline_texts.share_of_worst_prompt(name, replies["candidate"])
        changes[name] = replace(figure, interval=(low, high))
    return changes


def _equally_many(repeats: RepeatsBySide) -> dict[str, list[Sequence[Repeat]]]:
    """Return as many groups of repeats for each side, so that they can be paired.

    A group is one repeat, unless its side has more than the other. Those are dealt out, and a group counts as one.
    """
    num_groups = min(len(repeats[side]) for side in SIDES)
    return {side: [repeats[side][start::num_groups] for start in range(num_groups)] for side in SIDES}


def _figures_per_repeat(groups: Sequence[Sequence[Repeat]], baseline_texts: BaselineTexts) -> list[FigureValues]:
    return [
        load_figures(group, min_samples=_ANY_SAMPLE_COUNT) | baseline_texts.shares(replies_of(group), repeat_index)
        for repeat_index, group in enumerate(groups)
    ]


def _mean_agreement(per_repeat: Sequence[FigureValues]) -> FigureValues:
    means: FigureValues = {}
    for name in AGREEMENT_FIGURES:
        shares = _in_every_repeat(name, per_repeat)
        means[name] = fmean(shares) if shares else None
    return means


def _in_every_repeat(name: str, per_repeat: Sequence[FigureValues]) -> list[float]:
    """Return one figure of every repeat, or an empty list if a repeat lacks it."""
    values = []
    for figures in per_repeat:
        value = figures[name]
        if value is None:
            return []
        values.append(value)
    return values


# Noise: confidence intervals, from how the repeats of a load scatter.


def _interval_of_change(name: str, change: float, per_repeat: Mapping[str, Sequence[FigureValues]]) -> Interval | None:
    """Return the interval of a pooled change, or None if the repeats cannot give one."""
    baseline = _in_every_repeat(name, per_repeat["baseline"])
    candidate = _in_every_repeat(name, per_repeat["candidate"])
    if not baseline or not candidate:
        return None
    pairs = zip(baseline, candidate, strict=True)
    if name in SHARE_FIGURES:
        low, high = confidence_interval(change, [new - old for old, new in pairs])
        return max(low, -1.0), min(high, 1.0)
    if 0 in baseline or 0 in candidate:
        return None
    low, high = confidence_interval(math.log(1 + change), [math.log(new / old) for old, new in pairs])
    return math.expm1(low), math.expm1(min(high, _LARGEST_LOG_RATIO))


def confidence_interval(pooled: float, per_repeat: Sequence[float]) -> Interval:
    """Return Student's interval for a change, given its value over all requests and in each repeat.

    Requests that share a batch are not independent, so the repeat is the unit. A pooled percentile is not the mean of
    the repeats' percentiles, so the interval reaches out from both.
    """
    count = len(per_repeat)
    mean = fmean(per_repeat)
    variance = sum((value - mean) ** 2 for value in per_repeat) / (count - 1)
    half_width = critical_t(RISK, degrees_of_freedom=count - 1) * math.sqrt(variance / count)
    return min(pooled, mean) - half_width, max(pooled, mean) + half_width


@cache
def critical_t(risk: float, degrees_of_freedom: int) -> float:
    """Return the value that Student's t exceeds, in either direction, with probability `risk`.

    This is `scipy.stats.t.ppf(1 - risk / 2, degrees_of_freedom)`. Nothing else here would need scipy.
    """
    # With t = sqrt(degrees_of_freedom) tan(angle), the density is a power of the cosine, over a finite range.
    edges = np.linspace(0, math.pi / 2, 100_001)
    midpoints = (edges[1:] + edges[:-1]) / 2
    cumulative = np.cumsum(np.cos(midpoints) ** (degrees_of_freedom - 1))
    angle = np.interp(1 - risk, cumulative / cumulative[-1], edges[1:])
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


# Lag: a late client reads chunks late and in bursts, so two servers look alike, or the one that sends fewer chunks
# looks quicker. More repeats do not average that out, so it widens the intervals instead.


def client_lag(repeats: RepeatsBySide) -> float:
    """Return by how many seconds the client was late on the worse side of a load, or 0 if it kept up."""
    lag = max(fmean(repeat.client_lag for repeat in repeats[side]) for side in repeats)
    return lag if lag > TOLERATED_LAG_SECONDS else 0.0


def _widened_by_lag(name: str, interval: Interval, lag: float, sides: Iterable[FigureValues]) -> Interval:
    """Widen the interval of a time or a rate by the share of it that the client's lag could explain."""
    durations = [_timed_milliseconds(name, values) for values in sides]
    shortest = min((duration for duration in durations if duration), default=None)
    if not lag or shortest is None:
        return interval
    factor = 1 + _CLOCK_READINGS * 1000 * lag / shortest
    low, high = interval
    return (1 + low) / factor - 1, (1 + high) * factor - 1


def _timed_milliseconds(name: str, values: FigureValues) -> float | None:
    """Return the stretch of time that a figure is worked out from, or None if the figure needs no clock."""
    if name in _RATE_FIGURES:
        return values["latency_p50"]
    kind = name.partition("_")[0]
    if kind == "tpot":
        tokens_after_first = max((values["reply_tokens"] or 0) - 1, 1)
        return (values[name] or 0) * tokens_after_first
    return values[name] if kind in TIME_LABELS else None
