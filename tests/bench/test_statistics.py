"""Figures, noise and verdicts, on replies whose times are made up."""

from statistics import NormalDist

import numpy as np
import pytest

from drafthead.errors import InputError
from drafthead.eval.bench import engine_metrics, noise
from drafthead.eval.bench.comparison import compare
from drafthead.eval.bench.figures import of_load, of_replies
from drafthead.eval.bench.measurement import Measurement, Prompt, Repeat, Reply, Workload
from drafthead.eval.bench.verdict import verdict_of

PROMPTS = [Prompt(task="ab"[i % 2], messages=[{"role": "user", "content": str(i)}]) for i in range(8)]


def side(seed=0, slower=1.0, spread=0.0, changes=lambda repeat, prompt: {}, loads=(1,)):
    """A whole repeat is slow or quick together, by `spread`, as on a shared machine."""
    random, workload = np.random.default_rng(seed), Workload(prompts=PROMPTS, concurrency=loads)

    def repeat(load, number):
        pace, replies = slower * random.lognormal(0, spread), []
        for prompt in workload.order(load, number):
            times = np.cumsum(pace * (1 + prompt % 2) * 0.01 * random.lognormal(0, spread / 4, 3)).tolist()
            reply = {"chunks": times, "finished": times[-1], "tokens": 5, "prompt_tokens": 12 * (prompt + 1)}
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


def test_an_interval_around_a_share_of_zero():
    square = NormalDist().inv_cdf(0.975) ** 2
    bound = square / (100 + square)  # Wilson's, for none of 100
    assert noise.of_shares(0, 0, 100, 0.05) == pytest.approx((-bound, bound))


def test_equal_servers_seldom_differ_however_many_comparisons_are_made():
    margins = dict.fromkeys(["ttft_p50", "ttft_p95", "gap_p95", "latency_p95", "tokens_per_second"], 0)
    sides = [side(seed, spread=0.2, loads=(1, 2)) for seed in range(61)]
    results = [judged(sides[i], sides[i + 1], margins) for i in range(60)]
    assert sum(bool(result.differences) for result in results) <= 0.05 * len(results)
    assert all("no difference" in verdict_of(result).headline for result in results if not result.differences)


@pytest.mark.parametrize(
    ("slower", "spread", "expected"),
    [(1.3, 0.03, "tripped"), (1.08, 0.002, "held"), (1.3, 0.5, "within noise"), (0.5, 0.03, "held")],
)
@pytest.mark.parametrize("figure", ["latency_p95", "tokens_per_second"])
def test_a_guardrail_trips_only_beyond_its_margin_and_beyond_noise(figure, slower, spread, expected):
    result = judged(side(4, spread=spread), side(5, slower, spread), {figure: 0.1})
    assert status(result, figure) == expected
    assert result.passed == (expected != "tripped")
    assert bool(result.differences) == (expected != "within noise")
    assert ("over their margin" in verdict_of(result).headline) == (expected == "within noise")
    assert ("could hide" in str(verdict_of(result).findings)) == (spread == 0.5)


@pytest.mark.parametrize("stalls", [1, 2])
def test_a_stall_does_not_hide_a_steady_loss(stalls):
    stalling = side(5, 1.5, 0.02, lambda repeat, _: {"finished": 3.0} if repeat < stalls else {})
    assert status(judged(side(4, spread=0.02), stalling, {"tokens_per_second": 0.05}), "tokens_per_second") == "tripped"


@pytest.mark.parametrize("repeats", [3, 4, 6, 12])
def test_an_interval_misses_no_more_often_than_its_risk(repeats):
    draws = np.random.default_rng(0).normal(0, 0.1, (2000, repeats))
    intervals = [noise.of_ratio(np.exp(logs.mean()), np.exp(logs), 0.05) for logs in draws]
    assert 0.02 < np.mean([low > 0 or high < 0 for low, high in intervals]) < 0.06


@pytest.mark.parametrize(("figure", "fault"), [("error_rate", {"error": "cut"}), ("different_replies", {"text": "x"})])
def test_rare_faults_count_over_all_loads(figure, fault):
    loads = (1, 2, 3, 4)
    faulty = side(changes=lambda repeat, prompt: fault if prompt == 0 and repeat % 2 else {}, loads=loads)
    result = judged(side(loads=loads), faulty, {figure: 0})
    assert not any(load.figures[figure].beyond_noise for load in result.loads)
    assert not result.passed and result.differences


def test_errors_are_guarded_whatever_the_file_says():
    def failing(when):
        return side(changes=lambda repeat, prompt: {"error": "HTTP 500"} if when(repeat, prompt) else {})

    margins = {"ttft_p50": 9}
    assert status(judged(side(), failing(lambda *at: at == (0, 0)), margins), "error_rate") == "within noise"
    assert status(judged(side(), failing(lambda _, prompt: prompt < 2), margins), "error_rate") == "tripped"
    half = failing(lambda _, prompt: prompt < 4)
    assert not judged(half, half, margins).passed
    assert not judged(side(), failing(lambda repeat, _: repeat == 5), margins).passed  # it died near the end


def test_replies_differ_only_beyond_the_baselines_own_wavering():
    wavering = side(changes=lambda repeat, prompt: {"text": str(repeat) * (prompt == 0)})
    other = side(changes=lambda repeat, prompt: {"text": "x" * (prompt == 0)})
    assert judged(wavering, other, {"different_replies": 0}).passed
    result = judged(side(), other, {"different_replies": 0})
    assert status(result, "different_replies") == "tripped"
    assert result.loads[0].figures["different_replies"].candidate == 1 / 8
    unguarded = verdict_of(judged(side(), other))
    assert (unguarded.tone, unguarded.headline) == (
        "unsure",
        "Go: no guardrail tripped, and the greedy replies differ.",
    )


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


def test_a_client_that_could_not_keep_up_is_reported():
    timely = side()
    late = timely.changed(loads=[[one.changed(client_lag=0.04) for one in timely.loads[0]]])
    assert verdict_of(judged(timely, timely)).tone == "good"
    verdict = verdict_of(judged(timely, late))
    assert verdict.tone == "unsure" and "40 ms late" in str(verdict.findings)
