"""Each figure of one load on both sides, with its change and the interval of that change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from drafthead.eval.bench import stats as noise
from drafthead.eval.bench.agreement import Reference
from drafthead.eval.bench.lag import blurred, lag_of
from drafthead.eval.bench.measurement import SIDES, Repeat, Reply
from drafthead.eval.bench.metrics import AGREEMENT, FIGURES, LEAST_SAMPLES, OPENINGS, SHARES, Values, of_load

Loaded = Mapping[str, Sequence[Repeat]]  # each side's repeats at one load
ANY_SAMPLES = dict.fromkeys(LEAST_SAMPLES, 1)  # a repeat's own p95 only gauges the noise of the pooled one


@dataclass(frozen=True)
class Pair:
    baseline: float | None
    candidate: float | None
    change: float | None = None
    interval: noise.Interval | None = None

    @property
    def beyond_noise(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


Pairs = dict[str, Pair]


def changes_at(loaded: Loaded, greedy: bool, price: float | None = None) -> Pairs:
    """Return every figure of one load. One side alone has no changes and no intervals."""
    pooled = {side: of_load(repeats, price) | dict.fromkeys(AGREEMENT) for side, repeats in loaded.items()}
    if len(loaded) < len(SIDES):
        alone = paired(pooled)
        return {name: alone[name] for name in FIGURES}
    groups = _grouped(loaded)
    replies = {side: list(map(_replies, own)) for side, own in groups.items()}
    reference = Reference(replies["baseline"], greedy)
    by_repeat = {
        side: [of_load(group, least=ANY_SAMPLES) | reference.shares(replies[side][i], i) for i, group in enumerate(own)]
        for side, own in groups.items()
    }
    for side, repeats in by_repeat.items():
        for name in AGREEMENT:
            shares = _column(repeats, name)
            pooled[side][name] = fmean(shares) if shares else None
    pairs, lag = paired(pooled), lag_of(loaded.values())
    for name, pair in pairs.items():
        if not FIGURES[name].worse or pair.change is None:
            continue
        baseline, candidate = (_column(by_repeat[side], name) for side in SIDES)
        if interval := _interval(name, pair.change, baseline, candidate):
            low, high = blurred(name, interval, lag, pooled.values())
            if name in OPENINGS and low > 0:
                # A near-tie flips the same way in every repeat, so one prompt's replies prove no fault.
                low -= reference.share_of_worst_prompt(name, replies["candidate"])
            pairs[name] = replace(pair, interval=(low, high))
    return {name: pairs[name] for name in FIGURES}


def paired(values: Mapping[str, Values]) -> Pairs:
    """Set each side's figures beside the other's, without intervals."""
    pairs = {}
    for name in next(iter(values.values())):
        baseline, candidate = (values.get(side, {}).get(name) for side in SIDES)
        change = None
        if baseline is not None and candidate is not None:
            if name in SHARES:
                change = candidate - baseline
            elif baseline:
                change = candidate / baseline - 1
        pairs[name] = Pair(baseline, candidate, change)
    return pairs


def _grouped(loaded: Loaded) -> dict[str, list[Sequence[Repeat]]]:
    """Return each side's repeats one by one. A side with more than the other is dealt into as many groups."""
    count = min(len(repeats) for repeats in loaded.values())
    return {side: [repeats[i::count] for i in range(count)] for side, repeats in loaded.items()}


def _replies(repeats: Sequence[Repeat]) -> list[Reply]:
    return [reply for repeat in repeats for reply in repeat.replies]


def _column(repeats: Sequence[Values], name: str) -> list[float]:
    """Return one figure of every repeat, or nothing if a repeat lacks it."""
    values = [value for repeat in repeats if (value := repeat[name]) is not None]
    return values if len(values) == len(repeats) else []


def _interval(name: str, change: float, baseline: list[float], candidate: list[float]) -> noise.Interval | None:
    if not baseline or not candidate:
        return None
    if name in SHARES:
        return noise.of_difference(change, [new - old for old, new in zip(baseline, candidate, strict=True)])
    if 0 in baseline or 0 in candidate:
        return None
    return noise.of_ratio(1 + change, [new / old for old, new in zip(baseline, candidate, strict=True)])
