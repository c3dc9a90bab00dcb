"""Set two sides against each other, load by load, and hold the candidate to the guardrails."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from drafthead.eval.bench import noise
from drafthead.eval.bench.figures import FIGURES, LEAST_SAMPLES, SHARES, Values, of_load, of_replies
from drafthead.eval.bench.guardrails import ALWAYS, DEFAULT, Margins
from drafthead.eval.bench.measurement import SIDES, Measurement, Repeat, require_same

RISK = 0.05  # that noise alone shows as a difference anywhere in a run
ALWAYS_TESTED = ("tpot_p50", "tokens_per_second", "different_replies")  # for a difference, even without a guardrail
NEGLIGIBLE = 0.02  # a smaller change in a time or a rate is no difference, however steady
BROKEN = 0.5  # a side that fails this share of a load's requests proves nothing, even beside one as bad
Loaded = Mapping[str, Sequence[Repeat]]  # each side's repeats at one load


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


@dataclass(frozen=True)
class Load:
    concurrency: int
    figures: Pairs
    by_task: dict[str, Pairs]
    by_prompt_length: dict[str, Pairs]
    by_reply_length: dict[str, Pairs]


@dataclass(frozen=True)
class Check:
    figure: str
    concurrency: int
    margin: float
    status: Literal["held", "within noise", "tripped", "unmeasured"]


@dataclass(frozen=True)
class Comparison:
    sides: Mapping[str, Measurement]
    loads: list[Load]
    checks: list[Check]  # none for one side alone
    differences: list[tuple[Load, str]]
    broken: list[str]

    @property
    def passed(self) -> bool:
        return not self.broken and all(check.status in ("held", "within noise") for check in self.checks)

    def pair(self, check: Check) -> Pair:
        return next(load for load in self.loads if load.concurrency == check.concurrency).figures[check.figure]


def compare(sides: Mapping[str, Measurement], margins: Margins = DEFAULT, price: float | None = None) -> Comparison:
    """Of one side alone it gives the figures, and no checks."""
    sides = {side: sides[side] for side in SIDES if side in sides}
    first, *others = sides.values()
    for other in others:
        require_same(first.workload, other.workload, "The two sides")
    margins = ALWAYS | margins
    tested, levels = list(dict.fromkeys([*ALWAYS_TESTED, *margins])), first.workload.concurrency
    risk = RISK / (len(tested) * len(levels) + len(SHARES))  # Bonferroni
    groups, loads = _groups(first), []
    for i, concurrency in enumerate(levels):
        loaded = {side: found.loads[i] for side, found in sides.items()}
        figures = _figures(loaded, price, risk, greedy=not first.workload.generation.temperature)
        splits = ({label: _split(loaded, prompts) for label, prompts in group.items()} for group in groups)
        loads.append(Load(concurrency, figures, *splits))
    risen = {name for name in SHARES if _risen(loads, name, risk)}
    checks = [_check(load, name, margin, name in risen) for load in loads for name, margin in margins.items() if others]
    differences = [
        (load, name) for load in loads for name in tested if _differs(name, load.figures[name], name in risen)
    ]
    broken = [side for side in sides if any(getattr(load.figures["error_rate"], side) >= BROKEN for load in loads)]
    return Comparison(sides, loads, checks, differences, broken)


def _risen(loads: Sequence[Load], name: str, risk: float) -> bool:
    """Whether a share is higher beyond noise over all loads together: one load may hold too few rare events to tell."""
    pairs, counts = [load.figures[name] for load in loads], [load.figures["requests"].baseline or 1 for load in loads]
    if any(pair.change is None for pair in pairs):
        return False
    baseline, candidate = (fmean([getattr(pair, side) for pair in pairs], counts) for side in SIDES)
    return noise.of_shares(baseline, candidate, sum(counts), risk)[0] > 0


def _check(load: Load, name: str, margin: float, risen: bool) -> Check:
    pair = load.figures[name]
    if pair.change is None or pair.interval is None:
        return Check(name, load.concurrency, margin, "unmeasured")
    if pair.change * FIGURES[name].worse <= margin + 1e-9:
        return Check(name, load.concurrency, margin, "held")
    return Check(name, load.concurrency, margin, "tripped" if pair.beyond_noise or risen else "within noise")


def _differs(name: str, pair: Pair, risen: bool) -> bool:
    if name in SHARES:
        return pair.beyond_noise or (risen and (pair.change or 0) > 0)
    return pair.beyond_noise and abs(pair.change or 0) > NEGLIGIBLE


def _figures(loaded: Loaded, price: float | None, risk: float, greedy: bool) -> Pairs:
    pairs = _paired({side: of_load(repeats, price) for side, repeats in loaded.items()})
    pairs["different_replies"] = Pair(None, None)
    if len(loaded) == len(SIDES):
        # A repeat's own p95 may rest on few requests: it only gauges the noise of the pooled one.
        any_number = dict.fromkeys(LEAST_SAMPLES, 1)
        baseline, candidate = ([of_load([one], least=any_number) for one in loaded[side]] for side in SIDES)
        for name, pair in pairs.items():
            if FIGURES[name].worse and pair.baseline is not None and pair.candidate is not None:
                ratios = [b / a for x, y in zip(baseline, candidate, strict=True) if (a := x[name]) and (b := y[name])]
                interval = None
                if name == "error_rate":
                    count = pairs["requests"].baseline or 1
                    interval = noise.of_shares(pair.baseline, pair.candidate, count, risk)
                elif len(ratios) == len(baseline) and pair.baseline and pair.candidate:
                    interval = noise.of_ratio(pair.candidate / pair.baseline, ratios, risk)
                pairs[name] = Pair(pair.baseline, pair.candidate, pair.change, interval)
        if greedy:
            pairs["different_replies"] = _different_replies(loaded, risk)
    return {name: pairs[name] for name in FIGURES}


def _paired(values: Mapping[str, Values]) -> Pairs:
    pairs = {}
    for name in next(iter(values.values())):
        baseline, candidate = (values.get(side, {}).get(name) for side in SIDES)
        change = None
        if baseline is not None and candidate is not None:
            change = candidate - baseline if name in SHARES else candidate / baseline - 1 if baseline else None
        pairs[name] = Pair(baseline, candidate, change)
    return pairs


def _different_replies(loaded: Loaded, risk: float) -> Pair:
    """Both sides against the baseline's repeat before: in half precision it does not always agree with itself."""
    known = [{reply.prompt: reply.text for reply in one.replies if not reply.error} for one in loaded["baseline"]]
    shares: dict[str, list[float]] = defaultdict(list)
    for side, repeats in loaded.items():
        for i, one in enumerate(repeats):
            texts = known[i - 1]
            unlike = [new.text != texts[new.prompt] for new in one.replies if not new.error and new.prompt in texts]
            if not unlike:
                return Pair(None, None)
            shares[side].append(fmean(unlike))
    excess = [theirs - own for own, theirs in zip(*shares.values(), strict=True)]
    baseline, candidate = map(fmean, shares.values())
    return Pair(baseline, candidate, fmean(excess), noise.around(fmean(excess), excess, risk))


def _groups(side: Measurement) -> list[dict[str, set[int]]]:
    """Prompts by task, by length and by their reply's length. One side decides, so that both have the same groups."""
    tasks = defaultdict(set)
    for index, prompt in enumerate(side.workload.prompts):
        tasks[prompt.task].add(index)
    groups = [dict(sorted(tasks.items()))]
    for kind in ("prompt_tokens", "tokens"):
        counts, bands = defaultdict(list), defaultdict(set)
        for reply in side.replies:
            if count := getattr(reply, kind):
                counts[reply.prompt].append(count)
        for index, found in counts.items():
            bands[max(int(median(found)).bit_length(), 5)].add(index)  # under 32, then by powers of two
        groups.append({f"{2 ** (bits - 1) if bits > 5 else 1}-{2**bits - 1}": bands[bits] for bits in sorted(bands)})
    return groups


def _split(loaded: Loaded, prompts: set[int]) -> Pairs:
    return _paired(
        {
            side: of_replies([reply for one in repeats for reply in one.replies if reply.prompt in prompts])
            for side, repeats in loaded.items()
        }
    )
