"""What a late client does to the times that it measures.

It reads chunks late and in bursts, so two servers look alike, or the one that sends fewer chunks looks quicker.
More repeats do not average that out, so it widens the intervals instead.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

from drafthead.eval.bench.measurement import Repeat
from drafthead.eval.bench.metrics import TIMES, Values
from drafthead.eval.bench.stats import Interval

LATE = 0.005  # seconds; an idle client's timer is late by about one millisecond
LATE_READINGS = 2  # a time lies between two readings of the clock
RATES = ("tokens_per_second", "requests_per_second")


def lag_of(sides: Iterable[Sequence[Repeat]]) -> float:
    """Return by how many seconds the client was late on the worse side of a load, or 0 if it kept up."""
    lag = max(fmean(repeat.client_lag for repeat in repeats) for repeats in sides)
    return lag if lag > LATE else 0.0


def blurred(name: str, interval: Interval, lag: float, sides: Iterable[Values]) -> Interval:
    """Widen the interval of a time or a rate by the share of it that the client's lag could explain."""
    spans = [span for values in sides if (span := _timed_milliseconds(name, values))]
    if not lag or not spans:
        return interval
    factor = 1 + LATE_READINGS * 1000 * lag / min(spans)
    low, high = interval
    return (1 + low) / factor - 1, (1 + high) * factor - 1


def _timed_milliseconds(name: str, values: Values) -> float | None:
    """Return the stretch of time that a figure is worked out from, or None if it needs no clock."""
    if name in RATES:
        return values["latency_p50"]
    kind = name.partition("_")[0]
    if kind == "tpot":
        later_tokens = max((values["reply_tokens"] or 0) - 1, 1)
        return (values[name] or 0) * later_tokens
    return values[name] if kind in TIMES else None
