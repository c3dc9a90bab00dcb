"""The result of an A/B test in plain words: a headline, and the findings behind it."""

from collections import Counter
from collections.abc import Iterator

from drafthead.eval.bench.changes import FigureChange, client_lag, repeats_by_side
from drafthead.eval.bench.comparison import BenchResult
from drafthead.eval.bench.guardrails import GuardrailCheck
from drafthead.eval.bench.measurement import SideMeasurement, successful
from drafthead.eval.bench.metrics import AGREEMENT_FIGURES, BROKEN_REPLY_FIGURES, FIGURES, SHARE_FIGURES
from drafthead.eval.report.render import Tone, Verdict

_NOTABLE_LENGTH_CHANGE = 0.1
_LARGEST_SHOWN_CHANGE = 100  # an interval that noise leaves open can reach into the millions
_TEXT_FIGURES = (*AGREEMENT_FIGURES, "reply_tokens")  # a change in these makes a server neither quicker nor slower


def verdict_of(result: BenchResult) -> Verdict:
    """Return the headline and the findings, those that decide the outcome first."""
    warnings = [*_request_warnings(result), *_measurement_warnings(result), *_reply_warnings(result)]
    tone: Tone = "unsure"
    if result.outcome == "no-go" or result.failing_sides:
        tone = "bad"
    elif result.outcome == "go" and not warnings:
        tone = "good"
    findings = [*_failed_checks(result), *_open_checks(result), *_speeds(result), *warnings, *_remarks(result)]
    return Verdict(tone=tone, headline=_headline(result), findings=findings)


def format_value(name: str, value: float | None) -> str:
    """Return the value of the figure with this name as text, or a dash if it was not measured."""
    return "-" if value is None else format(value, FIGURES[name].number_format)


def format_change(name: str, change: float | None) -> str:
    """Return a figure's change as text: in points for a share, and else in percent."""
    if change is None:
        return "-"
    if change > _LARGEST_SHOWN_CHANGE:
        return f"over +{_LARGEST_SHOWN_CHANGE:,.0%}"
    unit = " pt" if name in SHARE_FIGURES else "%"
    return f"{100 * change:+z,.1f}{unit}"


def error_counts(side: SideMeasurement) -> dict[str, int]:
    """Return how many of a side's requests failed in each way, the commonest first."""
    return dict(Counter(reply.error for reply in side.replies if reply.error).most_common())


def _headline(result: BenchResult) -> str:
    if result.failing_sides:
        outcome = "No-go" if result.checks else "Not usable"
        sides = " and the ".join(result.failing_sides)
        margin = _percent(result.margins["error_rate"])
        return f"{outcome}: the {sides} failed more than {margin} of the requests at some concurrency."
    if not result.checks:
        (side,) = result.sides
        return f"The {side} was measured alone, so there is no verdict yet."
    counts = Counter(check.status for check in result.checks)
    of_all = f"of {len(result.checks)} guardrail checks"
    if counts["tripped"]:
        return f"No-go: {counts['tripped']} {of_all} tripped."
    if counts["unmeasured"]:
        return f"No-go: {counts['unmeasured']} {of_all} could not be made."
    if counts["inconclusive"]:
        return f"Inconclusive: noise leaves {counts['inconclusive']} {of_all} open, so this is not a go."
    return f"Go: every guardrail held, and {_summary_of_differences(result)}."


def _summary_of_differences(result: BenchResult) -> str:
    directions = set()
    replies_differ = False
    for name, figure in result.differences:
        if name in _TEXT_FIGURES:
            replies_differ = True
        else:
            is_worse = (figure.change or 0) * FIGURES[name].worse > 0
            directions.add("worse" if is_worse else "better")
    clauses = []
    if directions:
        direction = "better in places and worse in others" if len(directions) > 1 else directions.pop()
        clauses.append(f"where it differs beyond noise the candidate is {direction}")
    if replies_differ:
        clauses.append("the replies differ")
    return "; ".join(clauses) or "there is no difference beyond noise"


def _failed_checks(result: BenchResult) -> Iterator[str]:
    for check in result.checks:
        if check.status == "tripped":
            yield f"Tripped: {_describe_check(result, check)}"
    unmeasured_names = dict.fromkeys(check.figure for check in result.checks if check.status == "unmeasured")
    if not unmeasured_names:
        return
    if result.failing_sides:
        reason = "Too many requests failed."
    else:
        reason = (
            "A p95 needs 20 replies, tokens need `usage`, and tpot and gap need replies of several chunks. "
            "If this traffic lacks those, give --guardrails without them."
        )
    yield f"Could not be checked: {', '.join(unmeasured_names)}. {reason}"


def _open_checks(result: BenchResult) -> Iterator[str]:
    """Yield each check that noise left open, and then what would decide them."""
    if result.outcome != "inconclusive":
        return
    open_checks = [check for check in result.checks if check.status == "inconclusive"]
    for check in open_checks:
        yield f"Open: {_describe_check(result, check)}"
    if all(check.figure in BROKEN_REPLY_FIGURES for check in open_checks):
        yield (
            "There are too few prompts to tell wrong replies from rounding, which can decide between two almost "
            "equally likely tokens. Measure again with more prompts."
        )
    elif any(_lag_at(result, check.concurrency) for check in open_checks):
        yield "Give bench a free core, or a lower --concurrency: more repeats do not make up for a late client."
    else:
        repeats = min(result.load_of(check).repeats for check in open_checks)
        yield (
            f"{repeats} repeats were too few to decide. Measure both sides again with --repeats {2 * repeats}, with "
            "more prompts or on a quieter machine. Or widen those margins with --guardrails."
        )


def _speeds(result: BenchResult) -> Iterator[str]:
    for load in result.loads:
        clauses = []
        for name in ("tokens_per_second", "tpot_p50"):
            figure = load.figures[name]
            if figure.interval:
                caveat = "" if figure.beyond_noise else ", within noise"
                clauses.append(f"{_describe_values(name, figure)} ({format_change(name, figure.change)}{caveat})")
        if clauses:
            yield f"At concurrency {load.concurrency}, {', and '.join(clauses)}."


# A warning does not decide the outcome, but should make the reader look again.


def _request_warnings(result: BenchResult) -> Iterator[str]:
    for name, side in result.sides.items():
        if errors := error_counts(side):
            kinds = ", ".join(f"{kind}: {count:,}" for kind, count in errors.items())
            yield f"The {name} failed {sum(errors.values()):,} of {len(side.replies):,} requests ({kinds})."
        if any(reply.tokens is None for reply in successful(side.replies)):
            yield f"The {name} sent no `usage`, so its tokens were not counted. Guard only figures that need none."


def _measurement_warnings(result: BenchResult) -> Iterator[str]:
    for load in result.loads:
        if lag := _lag_at(result, load.concurrency):
            yield (
                f"At concurrency {load.concurrency}, bench itself ran {1000 * lag:.0f} ms late, "
                "which widens the intervals of all times."
            )
    models = {side.model for side in result.sides.values() if side.model}
    if len(models) > 1:
        yield f"The sides name different models: {' and '.join(sorted(models))}."


def _reply_warnings(result: BenchResult) -> Iterator[str]:
    if any(abs(load.figures["reply_tokens"].change or 0) > _NOTABLE_LENGTH_CHANGE for load in result.loads):
        yield "The sides' replies differ in length, so compare the time per token rather than end-to-end latency."
    shares = [load.figures["different_replies"] for load in result.loads]
    worst = max(shares, key=lambda share: share.candidate or 0)
    if worst.candidate:
        yield (
            f"At some concurrency, {worst.candidate:.1%} of the candidate's greedy replies differ from the baseline's. "
            f"Between its own repeats, {worst.baseline:.1%} of the baseline's differ. In half precision, rounding "
            "changes some replies, mostly late in the text. In float32 none should differ."
        )


def _remarks(result: BenchResult) -> Iterator[str]:
    if all(load.figures["different_replies"].candidate == 0 for load in result.loads):
        yield "Greedy replies are identical on both sides."
    for side in result.sides:
        if acceptance := _acceptance_range(result, side):
            yield f"The {side}'s acceptance length is {acceptance}."
        elif side == "candidate":
            yield "The candidate's /metrics shows no drafts: it does not speculate, or its engine lacks the counters."
    if len({side.session for side in result.sides.values()}) > 1:
        yield "The sides were measured at different times. Whatever else changed in between counts as a difference."


def _acceptance_range(result: BenchResult, side: str) -> str | None:
    """Return a side's acceptance length over the loads, as in "2.10 to 2.35", or None if it counts no drafts."""
    by_load = [load.figures["acceptance_length"].on(side) for load in result.loads]
    lengths = [length for length in by_load if length]
    if not lengths:
        return None
    lowest = f"{min(lengths):.2f}"
    highest = f"{max(lengths):.2f}"
    return lowest if lowest == highest else f"{lowest} to {highest}"


def _describe_check(result: BenchResult, check: GuardrailCheck) -> str:
    name = check.figure
    figure = result.figure_of(check)
    values = f"at concurrency {check.concurrency}, {_describe_values(name, figure)}"
    margin = f"the margin is {_percent(check.margin)}"
    if name == "error_rate" and check.status == "tripped":
        return f"{values}; {margin} for each side."
    interval = " to ".join(format_change(name, end) for end in figure.interval or ())
    return f"{values} ({format_change(name, figure.change)}, interval {interval}); {margin}."


def _describe_values(name: str, figure: FigureChange) -> str:
    baseline = format_value(name, figure.baseline)
    candidate = format_value(name, figure.candidate)
    return f"{FIGURES[name].label} went from {baseline} to {candidate}"


def _percent(margin: float) -> str:
    return f"{100 * margin:g}%"


def _lag_at(result: BenchResult, concurrency: int) -> float:
    return client_lag(repeats_by_side(result.sides, concurrency))
