"""Figures, noise and verdicts, on replies whose times are made up."""

import random

import numpy as np
import pytest

from drafthead.errors import InputError
from drafthead.eval.bench import prometheus as engine_metrics
from drafthead.eval.bench import stats as noise
from drafthead.eval.bench.comparison import compare
from drafthead.eval.bench.measurement import Measurement, Prompt, Repeat, Reply, Workload
from drafthead.eval.bench.metrics import of_load, of_replies
from drafthead.eval.bench.report import as_json
from drafthead.eval.bench.verdict import verdict_of

PROMPTS = [Prompt(task="ab"[i % 2], messages=[{"role": "user", "content": str(i)}]) for i in range(8)]
WORDS = "the river stone light garden winter engine letter market silver window travel answer because under".split()  # noqa: SIM905


def sentence(seed):
    return " ".join(random.Random(seed).choices(WORDS, k=30))


TEXTS = [sentence(prompt) for prompt in range(len(PROMPTS))]


def side(seed=0, slower=1.0, spread=0.0, changes=lambda repeat, prompt: {}, loads=(1,), **settings):
    """A whole repeat is slow or quick together, by `spread`, as on a shared machine."""
    draws = np.random.default_rng(seed)
    workload = Workload(prompts=PROMPTS, concurrency=loads, **settings)

    def repeat(load, number):
        pace, replies = slower * draws.lognormal(0, spread), []
        for prompt in workload.order(load, number):
            times = np.cumsum(pace * (1 + prompt % 2) * 0.01 * draws.lognormal(0, spread / 4, 3)).tolist()
            reply = {"chunks": times, "finished": times[-1], "tokens": 5, "prompt_tokens": 12 * (prompt + 1)}
            reply["text"] = TEXTS[prompt]
            replies.append(Reply(prompt=prompt, **reply | changes(number, prompt)))
        return Repeat(replies=replies, seconds=sum(reply.finished for reply in replies) / load)

    repeats = [[repeat(load, number) for number in range(workload.repeats)] for load in loads]
    return Measurement(session="", url="", model=None, workload=workload, loads=repeats)


def judged(baseline, candidate, *margins):
    return compare({"baseline": baseline, "candidate": candidate}, *margins)


def status(result, figure):
    (found,) = (check.status for check in result.checks if check.figure == figure)
    return found


def test_figures_of_known_times():
    replies = [
        Reply(prompt=0, chunks=[i / 1000, i / 1000 + 0.03, i / 1000 + 0.06], finished=i / 1000 + 0.06, tokens=7)
        for i in range(101)
    ]
    found = of_load([Repeat(replies=[*replies, Reply(prompt=0, error="HTTP 500")], seconds=7)], price=3.6)
    expected = {"ttft_p50": 50, "ttft_p95": 95, "latency_p50": 110, "latency_p95": 155, "gap_p95": 30, "tpot_p50": 10}
    expected |= {"tokens_per_second": 101, "requests_per_second": 101 / 7, "error_rate": 1 / 102}
    expected |= {"cost_per_million_tokens": 1000 / 101, "acceptance_length": None}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert of_replies(replies[:19])["ttft_p95"] is None
    assert of_replies(replies[:20])["ttft_p95"] == pytest.approx(18.05)


@pytest.mark.parametrize(
    ("risk", "freedom", "tabled"), [(0.05, 2, 4.303), (0.001, 2, 31.599), (0.01, 5, 4.032), (0.05, 120, 1.980)]
)
def test_students_t(risk, freedom, tabled):
    assert noise.student(risk, freedom) == pytest.approx(tabled, abs=1e-3)


def test_equal_servers_seldom_differ_however_many_comparisons_are_made():
    margins = dict.fromkeys(["ttft_p50", "ttft_p95", "gap_p95", "latency_p95", "tokens_per_second"], 99)
    sides = [side(seed, spread=0.2, loads=(1, 2)) for seed in range(61)]
    results = [judged(sides[i], sides[i + 1], margins) for i in range(60)]
    assert sum(bool(result.differences) for result in results) <= 0.05 * len(results)
    assert all("no difference" in verdict_of(result).headline for result in results if not result.differences)


@pytest.mark.parametrize(
    ("slower", "spread", "expected", "verdict"),
    [
        (1.3, 0.03, "tripped", "no-go"),
        (1.08, 0.002, "held", "go"),
        (0.5, 0.03, "held", "go"),
        (1.3, 0.5, "inconclusive", "inconclusive"),
        (1.0, 0.1, "inconclusive", "inconclusive"),  # the change is within the margin, but its interval is not
    ],
)
@pytest.mark.parametrize("figure", ["latency_p95", "tokens_per_second"])
def test_a_guardrail_is_decided_by_its_whole_interval(figure, slower, spread, expected, verdict):
    result = judged(side(4, spread=spread), side(5, slower, spread), {figure: 0.1})
    assert result.passed == (verdict == "go")
    assert status(result, figure) == expected
    assert as_json(result)["verdict"] == verdict
    assert verdict_of(result).headline.lower().startswith(verdict)


@pytest.mark.parametrize("stalls", [1, 2])
@pytest.mark.parametrize("stalling", ["baseline", "candidate"])
def test_a_stall_earns_a_slow_candidate_no_go(stalling, stalls):
    changes = {"baseline": lambda *_: {}, "candidate": lambda *_: {}}
    changes[stalling] = lambda repeat, _: {"finished": 3.0} if repeat < stalls else {}
    baseline, candidate = side(4, 1, 0.02, changes["baseline"]), side(5, 1.5, 0.02, changes["candidate"])
    assert not judged(baseline, candidate, {"tokens_per_second": 0.05}).passed


@pytest.mark.parametrize("repeats", [3, 6, 48])
def test_an_interval_misses_as_often_as_its_risk(repeats):
    draws = np.random.default_rng(0).normal(0, 0.1, (20_000, repeats)).tolist()
    intervals = [noise.around(sum(changes) / repeats, changes) for changes in draws]
    assert np.mean([low > 0 or high < 0 for low, high in intervals]) == pytest.approx(noise.RISK, rel=0.5)


def failing(count, repeats=12):
    """So many of the 96 requests of 12 repeats fail, spread over the repeats."""

    def fault(repeat, prompt):
        return {"error": "HTTP 500"} if repeats * prompt + repeat < count else {}

    return side(changes=fault, repeats=repeats)


@pytest.mark.parametrize(("old", "new"), [(39, 39), (0, 5), (5, 0), (0, 1)])
def test_errors_beyond_the_margin_on_either_side_are_a_no_go(old, new):
    result = judged(failing(old), failing(new), {"ttft_p50": 9})  # whatever the file says
    assert as_json(result)["verdict"] == "no-go"
    assert status(result, "error_rate") == "tripped"
    headline = verdict_of(result).headline
    assert ("baseline" in headline, "candidate" in headline) == (old > 0, new > 0)


@pytest.mark.parametrize(
    ("errors", "repeats", "margin", "expected"),
    [(0, 3, 0, "held"), (1, 14, 0.01, "inconclusive"), (1, 60, 0.01, "held"), (5, 12, 0.2, "held")],
)
def test_errors_within_the_margin_hold_once_their_interval_does(errors, repeats, margin, expected):
    result = judged(failing(0, repeats), failing(errors, repeats), {"error_rate": margin})
    assert status(result, "error_rate") == expected


def test_a_side_with_too_many_errors_is_not_usable_alone():
    assert not compare({"baseline": failing(5)}).passed
    assert compare({"baseline": failing(5)}, {"error_rate": 0.1}).passed


def test_every_repeat_of_the_longer_side_counts():
    longer = side(changes=lambda repeat, prompt: {"error": "cut"} if (repeat, prompt) == (10, 0) else {}, repeats=11)
    baseline = side()
    result = judged(baseline, baseline.changed(loads=longer.loads), {})
    assert result.failing == ["candidate"]
    assert result.loads[0].repeats == 6


def replying(text, **settings):
    return side(changes=lambda repeat, prompt: {"text": text(repeat, prompt)}, **settings)


@pytest.mark.parametrize(
    ("text", "figure"),
    [
        (lambda repeat, prompt: "!!!!", "diverged_replies"),
        (lambda repeat, prompt: "", "diverged_replies"),
        (lambda repeat, prompt: TEXTS[prompt - 1], "diverged_replies"),  # fluent, but to another prompt
        (lambda repeat, prompt: TEXTS[prompt][:5] + sentence(99), "diverged_replies"),  # only the first token is right
        (lambda repeat, prompt: sentence(99) if prompt < 3 else TEXTS[prompt], "diverged_replies"),
        (lambda repeat, prompt: "!!!!" if prompt == repeat else TEXTS[prompt], "garbled_replies"),  # one in eight
    ],
)
def test_replies_that_diverge_from_their_first_tokens_are_a_no_go(text, figure):
    result = judged(side(), replying(text, slower=0.5), {"ttft_p50": 9})  # whatever the file says
    assert as_json(result)["verdict"] == "no-go"
    assert status(result, figure) == "tripped"


@pytest.mark.parametrize("stuck", ["!", " the", "的"])
def test_replies_that_begin_well_and_then_stick_are_a_no_go(stuck):
    result = judged(side(), replying(lambda repeat, prompt: TEXTS[prompt][:60] + stuck * 50, slower=0.5))
    assert status(result, "garbled_replies") == "tripped"


@pytest.mark.parametrize("flipped", [sentence(99), "Certainly! Here's a quick overview of my reply"])
def test_one_early_flip_among_few_prompts_is_inconclusive(flipped):
    def of_four_prompts(measured):
        repeats = [one.changed(replies=[r for r in one.replies if r.prompt < 4]) for one in measured.loads[0]]
        return measured.changed(loads=[repeats])

    candidate = replying(lambda repeat, prompt: TEXTS[prompt] if prompt else flipped)
    result = judged(of_four_prompts(side()), of_four_prompts(candidate))
    assert result.loads[0].figures["diverged_replies"].change == 0.25
    assert result.outcome == "inconclusive"
    assert "again with more prompts" in str(verdict_of(result).findings)


def test_the_near_ties_of_half_precision_are_a_go():
    late = replying(lambda repeat, prompt: TEXTS[prompt][: 20 * prompt] + sentence(99))  # and one of them at once
    result = judged(side(), late)
    assert result.loads[0].figures["different_replies"].candidate == 1
    assert verdict_of(result)[:2] == ("unsure", "Go: every guardrail held, and the replies differ.")
    assert not judged(side(), late, {"different_replies": 0}).passed


@pytest.mark.parametrize("temperature", [0, 1])  # a server may also sample when it is asked not to
@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        (lambda repeat, prompt: sentence(f"new {repeat} {prompt}"), "go"),
        (lambda repeat, prompt: "!" * 99, "no-go"),
        (lambda repeat, prompt: f"zx{prompt}q 的是 ##oph {repeat}_ıл Ġkw", "no-go"),
    ],
)
def test_sampling_does_not_hide_garbled_replies(text, verdict, temperature):
    sampled = {"generation": {"temperature": temperature}}
    baseline = replying(lambda repeat, prompt: "<think>\n" + sentence(f"old {repeat} {prompt}"), **sampled)
    candidate = replying(lambda repeat, prompt: "<think>\n" + text(repeat, prompt), **sampled)
    assert as_json(judged(baseline, candidate))["verdict"] == verdict


def test_replies_differ_only_beyond_the_baselines_own_wavering():
    wavering = replying(lambda repeat, prompt: TEXTS[prompt] + str(repeat) * (prompt == 0))
    other = replying(lambda repeat, prompt: TEXTS[prompt] + "x" * (prompt == 0))
    assert judged(wavering, other, {"different_replies": 0}).passed
    result = judged(side(), other, {"different_replies": 0})
    assert status(result, "different_replies") == "tripped"
    assert result.loads[0].figures["different_replies"].candidate == 1 / 8


def test_replies_that_end_early_do_not_pass_for_quick_ones():
    cut_short = side(slower=0.3, changes=lambda _, prompt: {"text": TEXTS[prompt][:40], "tokens": 3})
    result = judged(side(), cut_short)
    assert not result.passed
    assert [check.figure for check in result.checks if check.status != "held"] == ["reply_tokens"]


def test_splits_follow_the_baseline():
    slow_at_b = side(changes=lambda _, prompt: {"finished": 0.12, "tokens": 99} if prompt % 2 else {})
    (load,) = judged(side(), slow_at_b).loads
    assert {task: pairs["latency_p50"].change for task, pairs in load.by_task.items()} == pytest.approx(
        {"a": 0, "b": 1}
    )
    counts = {label: pairs["requests"].candidate for label, pairs in load.by_prompt_length.items()}
    assert counts == {"1-31": 12, "32-63": 18, "64-127": 18}
    assert list(load.by_reply_length) == ["1-31"]


def test_different_loads_are_not_compared():
    with pytest.raises(InputError, match="differ in concurrency"):
        judged(side(), side(loads=(2,)))


def test_counters_that_fell_are_not_reported():
    before, after = (engine_metrics.parse(f"vllm:num_preemptions_total {count}\n") for count in (3, 8))
    assert engine_metrics.use_between(before, [], after).preemptions == 5
    assert engine_metrics.use_between(after, [], before).preemptions is None


def late_by(measured, seconds):
    return measured.changed(loads=[[one.changed(client_lag=seconds) for one in measured.loads[0]]])


@pytest.mark.parametrize("figure", ["ttft_p95", "tpot_p50", "latency_p95", "tokens_per_second"])
@pytest.mark.parametrize(
    ("pace", "lag", "verdict"),
    [(1, 0.001, "go"), (1, 0.04, "inconclusive"), (0.8, 0.04, "inconclusive"), (1.2, 0.04, "inconclusive")],
)
def test_times_that_a_late_client_could_explain_decide_nothing(figure, pace, lag, verdict):
    result = judged(late_by(side(), lag), side(slower=pace), {figure: 0.05})
    assert result.outcome == verdict
    assert ("40 ms late" in str(verdict_of(result).findings)) == (lag == 0.04)
    assert "--repeats" not in str(verdict_of(result).findings)


def test_a_lag_that_is_small_beside_the_times_leaves_the_verdict():
    baseline = late_by(side(slower=100), 0.008)  # its replies take seconds
    assert judged(baseline, side(slower=100)).outcome == "go"
    assert judged(baseline, side(slower=130)).outcome == "no-go"
