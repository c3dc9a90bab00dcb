"""A comparison in plain words."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from drafthead.eval.bench.comparison import Comparison, Pair
from drafthead.eval.bench.figures import FIGURES, SHARES
from drafthead.eval.bench.measurement import Measurement
from drafthead.eval.page import Tone, Verdict

LATE = 0.005  # seconds
OTHER_LENGTH = 0.1
BLIND = 4  # the ratio of an interval's ends, when it reaches from half to double


def value(name: str, number: float | None) -> str:
    return "-" if number is None else format(number, FIGURES[name].form)


def change(name: str, number: float | None) -> str:
    return "-" if number is None else f"{100 * number:+z,.1f}{' pt' if name in SHARES else '%'}"


def errors_of(side: Measurement) -> dict[str, int]:
    return dict(Counter(reply.error for reply in side.replies if reply.error).most_common())


def verdict_of(result: Comparison) -> Verdict:
    doubts = list(_doubts(result))
    tone: Tone = "bad" if not result.passed else "unsure" if doubts or not result.checks else "good"
    return Verdict(tone, _headline(result), [*_stops(result), *_speeds(result), *doubts, *_remarks(result)])


def _headline(result: Comparison) -> str:
    count = Counter(check.status for check in result.checks)
    if result.broken:
        failing = f"the {' and the '.join(result.broken)} failed half or more of the requests at a load."
        return f"{'No-go' if result.checks else 'Not usable'}: {failing}"
    if not result.checks:
        return f"The {next(iter(result.sides))} was measured alone, so there is no verdict yet."
    if count["tripped"]:
        return f"No-go: {count['tripped']} of {len(result.checks)} guardrail checks tripped."
    if count["unmeasured"]:
        return f"No-go: {count['unmeasured']} of {len(result.checks)} guardrail checks could not be made."
    over = count["within noise"]
    noisy = f" But {over} of {len(result.checks)} checks are over their margin, within noise." if over else ""
    return f"Go: no guardrail tripped, and {_difference(result)}.{noisy}"


def _difference(result: Comparison) -> str:
    changes = [(name, load.figures[name].change or 0) for load, name in result.differences]
    worse = {moved * FIGURES[name].worse > 0 for name, moved in changes if name != "different_replies"}
    found = []
    if worse:
        way = "better in places and worse in others" if len(worse) > 1 else "worse" if True in worse else "better"
        found.append(f"where it differs beyond noise the candidate is {way}")
    if "different_replies" in dict(changes):
        found.append("the greedy replies differ")
    return "; ".join(found) or "there is no difference beyond noise"


def _moved(name: str, pair: Pair, certain: bool = False) -> str:
    ends = f"from {value(name, pair.baseline)} to {value(name, pair.candidate)}"
    doubt = "" if certain or pair.beyond_noise else ", within noise"
    return f"{FIGURES[name].label} went {ends} ({change(name, pair.change)}{doubt})"


def _stops(result: Comparison) -> Iterator[str]:
    for check in result.checks:
        if check.status == "tripped":
            moved = _moved(check.figure, result.pair(check), certain=True)
            yield f"Tripped: at concurrency {check.concurrency}, {moved}; the margin is {100 * check.margin:g}%."
    if missing := dict.fromkeys(check.figure for check in result.checks if check.status == "unmeasured"):
        yield (
            f"Could not be checked: {', '.join(missing)}. A p95 needs 20 replies, tokens need `usage`, and tpot and "
            "gap need replies of several chunks. If this traffic lacks those, give --guardrails without them."
        )


def _speeds(result: Comparison) -> Iterator[str]:
    for load in result.loads:
        pairs = {name: load.figures[name] for name in ("tokens_per_second", "tpot_p50")}
        if moved := [_moved(name, pair) for name, pair in pairs.items() if pair.interval]:
            yield f"At concurrency {load.concurrency}, {', and '.join(moved)}."


def _doubts(result: Comparison) -> Iterator[str]:
    """What does not decide, but should make one look again."""
    if over := [f"{check.figure} at {check.concurrency}" for check in result.checks if check.status == "within noise"]:
        yield f"Over the margin but within noise, by concurrency: {', '.join(over)}. More repeats would tell."
    intervals = [result.pair(check).interval for check in result.checks if check.figure not in SHARES]
    if any((1 + high) / BLIND > 1 + low for low, high in filter(None, intervals)):
        yield "The noise could hide a figure that has doubled. Measure with more repeats, or on a quieter machine."
    for name, side in result.sides.items():
        if errors := errors_of(side):
            kinds = ", ".join(f"{kind}: {count:,}" for kind, count in errors.items())
            yield f"The {name} failed {sum(errors.values()):,} of {len(side.replies):,} requests ({kinds})."
        if any(reply.tokens is None and not reply.error for reply in side.replies):
            yield f"The {name} sent no `usage`, so its tokens were not counted. Guard only figures that need none."
    for i, load in enumerate(result.loads):
        if (lag := max(fmean(one.client_lag for one in side.loads[i]) for side in result.sides.values())) > LATE:
            yield f"At concurrency {load.concurrency}, bench itself ran {1000 * lag:.0f} ms late, which blurs times."
    if len(models := {side.model for side in result.sides.values() if side.model}) > 1:
        yield f"The sides name different models: {' and '.join(sorted(models))}."
    if any(abs(load.figures["reply_tokens"].change or 0) > OTHER_LENGTH for load in result.loads):
        yield "The sides' replies differ in length, so compare the time per token rather than end-to-end latency."
    worst = max((load.figures["different_replies"] for load in result.loads), key=lambda pair: pair.candidate or 0)
    if worst.candidate:
        yield (
            f"At a load, {worst.candidate:.1%} of the candidate's greedy replies differ from the baseline's, as do "
            f"{worst.baseline:.1%} of the baseline's own. In half precision near-ties flip; in float32 none should."
        )


def _remarks(result: Comparison) -> Iterator[str]:
    if all(load.figures["different_replies"].candidate == 0 for load in result.loads):
        yield "Greedy replies are identical on both sides."
    for name in result.sides:
        if lengths := [found for load in result.loads if (found := getattr(load.figures["acceptance_length"], name))]:
            span = " to ".join(dict.fromkeys(f"{length:.2f}" for length in (min(lengths), max(lengths))))
            yield f"The {name}'s acceptance length is {span}."
        elif name == "candidate":
            yield "The candidate's /metrics shows no drafts: it does not speculate, or lacks vLLM's counters."
    if len({side.session for side in result.sides.values()}) > 1:
        yield "The sides were measured at different times. Whatever else changed in between counts as a difference."
