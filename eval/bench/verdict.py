"""A comparison in plain words."""

from collections import Counter
from collections.abc import Iterator

from drafthead.eval.bench.changes import Pair
from drafthead.eval.bench.checks import Check
from drafthead.eval.bench.comparison import Comparison
from drafthead.eval.bench.lag import lag_of
from drafthead.eval.bench.measurement import Measurement
from drafthead.eval.bench.metrics import AGREEMENT, FIGURES, OPENINGS, SHARES
from drafthead.eval.report.render import Tone, Verdict

OTHER_LENGTH = 0.1
LARGEST_SHOWN = 100  # of changes; an interval that noise leaves open can reach into the millions
OF_REPLIES = (*AGREEMENT, "reply_tokens")  # a change in these makes a server neither quicker nor slower


def value(name: str, number: float | None) -> str:
    return "-" if number is None else format(number, FIGURES[name].form)


def change(name: str, number: float | None) -> str:
    if number is None:
        return "-"
    if number > LARGEST_SHOWN:
        return f"over +{LARGEST_SHOWN:,.0%}"
    return f"{100 * number:+z,.1f}{' pt' if name in SHARES else '%'}"


def errors_of(side: Measurement) -> dict[str, int]:
    return dict(Counter(reply.error for reply in side.replies if reply.error).most_common())


def verdict_of(result: Comparison) -> Verdict:
    doubts = list(_doubts(result))
    tone: Tone = "unsure"
    if result.outcome == "no-go" or result.failing:
        tone = "bad"
    elif result.outcome == "go" and not doubts:
        tone = "good"
    findings = [*_stops(result), *_undecided(result), *_speeds(result), *doubts, *_remarks(result)]
    return Verdict(tone, _headline(result), findings)


def _headline(result: Comparison) -> str:
    count = Counter(check.status for check in result.checks)
    of_all = f"of {len(result.checks)} guardrail checks"
    if result.failing:
        who = " and the ".join(result.failing)
        failing = f"the {who} failed more than {_percent(result.margins['error_rate'])} of the requests at a load."
        return f"{'No-go' if result.checks else 'Not usable'}: {failing}"
    if not result.checks:
        return f"The {next(iter(result.sides))} was measured alone, so there is no verdict yet."
    if count["tripped"]:
        return f"No-go: {count['tripped']} {of_all} tripped."
    if count["unmeasured"]:
        return f"No-go: {count['unmeasured']} {of_all} could not be made."
    if count["inconclusive"]:
        return f"Inconclusive: noise leaves {count['inconclusive']} {of_all} open, so this is not a go."
    return f"Go: every guardrail held, and {_difference(result)}."


def _difference(result: Comparison) -> str:
    changes = [(name, load.figures[name].change or 0) for load, name in result.differences]
    worse = {moved * FIGURES[name].worse > 0 for name, moved in changes if name not in OF_REPLIES}
    found = []
    if worse:
        way = "better in places and worse in others" if len(worse) > 1 else "worse" if True in worse else "better"
        found.append(f"where it differs beyond noise the candidate is {way}")
    if any(name in OF_REPLIES for name, _ in changes):
        found.append("the replies differ")
    return "; ".join(found) or "there is no difference beyond noise"


def _percent(margin: float) -> str:
    return f"{100 * margin:g}%"


def _went(name: str, pair: Pair) -> str:
    return f"{FIGURES[name].label} went from {value(name, pair.baseline)} to {value(name, pair.candidate)}"


def _moved(name: str, pair: Pair) -> str:
    doubt = "" if pair.beyond_noise else ", within noise"
    return f"{_went(name, pair)} ({change(name, pair.change)}{doubt})"


def _against_margin(result: Comparison, check: Check) -> str:
    pair = result.pair(check)
    went = f"at concurrency {check.concurrency}, {_went(check.figure, pair)}"
    if check.figure == "error_rate" and check.status == "tripped":
        return f"{went}; the margin is {_percent(check.margin)} for each side."
    interval = " to ".join(change(check.figure, end) for end in pair.interval or ())
    return f"{went} ({change(check.figure, pair.change)}, interval {interval}); the margin is {_percent(check.margin)}."


def _stops(result: Comparison) -> Iterator[str]:
    for check in result.checks:
        if check.status == "tripped":
            yield f"Tripped: {_against_margin(result, check)}"
    if missing := dict.fromkeys(check.figure for check in result.checks if check.status == "unmeasured"):
        cure = (
            "A p95 needs 20 replies, tokens need `usage`, and tpot and gap need replies of several chunks. "
            "If this traffic lacks those, give --guardrails without them."
        )
        yield f"Could not be checked: {', '.join(missing)}. {'Too many requests failed.' if result.failing else cure}"


def _undecided(result: Comparison) -> Iterator[str]:
    if result.outcome != "inconclusive":
        return
    open_checks = [check for check in result.checks if check.status == "inconclusive"]
    for check in open_checks:
        yield f"Open: {_against_margin(result, check)}"
    if all(check.figure in OPENINGS for check in open_checks):
        yield "Too few prompts show whether replies go wrong or a near-tie flips. Measure again with more prompts."
        return
    if any(_lag_at(result, check.concurrency) for check in open_checks):
        yield "Give bench a free core, or a lower --concurrency: more repeats do not make up for a late client."
        return
    repeats = min(result.load_of(check).repeats for check in open_checks)
    yield (
        f"{repeats} repeats could not tell. Measure both sides again with --repeats {2 * repeats}, with more prompts "
        "or on a quieter machine; or widen those margins with --guardrails."
    )


def _lag_at(result: Comparison, concurrency: int) -> float:
    return lag_of(side.repeats_at(concurrency) for side in result.sides.values())


def _speeds(result: Comparison) -> Iterator[str]:
    for load in result.loads:
        pairs = {name: load.figures[name] for name in ("tokens_per_second", "tpot_p50")}
        if moved := [_moved(name, pair) for name, pair in pairs.items() if pair.interval]:
            yield f"At concurrency {load.concurrency}, {', and '.join(moved)}."


def _doubts(result: Comparison) -> Iterator[str]:
    """What does not decide, but should make one look again."""
    for name, side in result.sides.items():
        if errors := errors_of(side):
            kinds = ", ".join(f"{kind}: {count:,}" for kind, count in errors.items())
            yield f"The {name} failed {sum(errors.values()):,} of {len(side.replies):,} requests ({kinds})."
        if any(reply.tokens is None and not reply.error for reply in side.replies):
            yield f"The {name} sent no `usage`, so its tokens were not counted. Guard only figures that need none."
    for load in result.loads:
        if lag := _lag_at(result, load.concurrency):
            late = f"bench itself ran {1000 * lag:.0f} ms late"
            yield f"At concurrency {load.concurrency}, {late}, which widens the intervals of all times."
    if len(models := {side.model for side in result.sides.values() if side.model}) > 1:
        yield f"The sides name different models: {' and '.join(sorted(models))}."
    if any(abs(load.figures["reply_tokens"].change or 0) > OTHER_LENGTH for load in result.loads):
        yield "The sides' replies differ in length, so compare the time per token rather than end-to-end latency."
    worst = max((load.figures["different_replies"] for load in result.loads), key=lambda pair: pair.candidate or 0)
    if worst.candidate:
        yield (
            f"At a load, {worst.candidate:.1%} of the candidate's greedy replies differ from the baseline's, as do "
            f"{worst.baseline:.1%} of the baseline's own. In half precision near-ties flip, mostly late in a reply; "
            "in float32 none should."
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
