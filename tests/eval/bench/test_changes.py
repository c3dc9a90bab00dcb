"""The confidence interval of a change, under noise and with a late client."""

import numpy as np
import pytest

from drafthead.eval.bench.changes import RISK, confidence_interval, critical_t
from drafthead.eval.bench.verdict import verdict_of
from support.bench_sides import judged, side


@pytest.mark.parametrize(
    ("risk", "freedom", "tabled"), [(0.05, 2, 4.303), (0.001, 2, 31.599), (0.01, 5, 4.032), (0.05, 120, 1.980)]
)
def test_students_t(risk, freedom, tabled):
    assert critical_t(risk, freedom) == pytest.approx(tabled, abs=1e-3)


@pytest.mark.parametrize("repeats", [3, 6, 48])
def test_an_interval_misses_as_often_as_its_risk(repeats):
    draws = np.random.default_rng(0).normal(0, 0.1, (20_000, repeats)).tolist()
    intervals = [confidence_interval(sum(changes) / repeats, changes) for changes in draws]
    assert np.mean([low > 0 or high < 0 for low, high in intervals]) == pytest.approx(RISK, rel=0.5)


def test_equal_servers_seldom_differ_however_many_comparisons_are_made():
    margins = dict.fromkeys(["ttft_p50", "ttft_p95", "gap_p95", "latency_p95", "tokens_per_second"], 99)
    sides = [side(seed, spread=0.2, loads=(1, 2)) for seed in range(61)]
    results = [judged(sides[i], sides[i + 1], margins) for i in range(60)]
    assert sum(bool(result.differences) for result in results) <= 0.05 * len(results)
    assert all("no difference" in verdict_of(result).headline for result in results if not result.differences)


@pytest.mark.parametrize("stalls", [1, 2])
@pytest.mark.parametrize("stalling", ["baseline", "candidate"])
def test_a_stall_earns_a_slow_candidate_no_go(stalling, stalls):
    changes = {"baseline": lambda *_: {}, "candidate": lambda *_: {}}
    changes[stalling] = lambda repeat, _: {"finished": 3.0} if repeat < stalls else {}
    baseline = side(seed=4, spread=0.02, changes=changes["baseline"])
    candidate = side(seed=5, slower=1.5, spread=0.02, changes=changes["candidate"])
    assert not judged(baseline, candidate, {"tokens_per_second": 0.05}).passed


def test_every_repeat_of_the_longer_side_counts():
    longer = side(changes=lambda repeat, prompt: {"error": "cut"} if (repeat, prompt) == (10, 0) else {}, repeats=11)
    baseline = side()
    result = judged(baseline, baseline.changed(loads=longer.loads), {})
    assert result.failing_sides == ["candidate"]
    assert result.loads[0].repeats == 6


def late_by(measured, seconds):
    return measured.changed(loads=[[repeat.changed(client_lag=seconds) for repeat in measured.loads[0]]])


@pytest.mark.parametrize("figure", ["ttft_p95", "tpot_p50", "latency_p95", "tokens_per_second"])
@pytest.mark.parametrize(
    ("slowdown", "lag", "verdict"),
    [(1, 0.001, "go"), (1, 0.04, "inconclusive"), (0.8, 0.04, "inconclusive"), (1.2, 0.04, "inconclusive")],
)
def test_times_that_a_late_client_could_explain_decide_nothing(figure, slowdown, lag, verdict):
    result = judged(late_by(side(), lag), side(slower=slowdown), {figure: 0.05})
    assert result.outcome == verdict
    assert ("40 ms late" in str(verdict_of(result).findings)) == (lag == 0.04)
    assert "--repeats" not in str(verdict_of(result).findings)


def test_a_lag_that_is_small_beside_the_times_leaves_the_verdict():
    baseline = late_by(side(slower=100), 0.008)  # its replies take seconds
    assert judged(baseline, side(slower=100)).outcome == "go"
    assert judged(baseline, side(slower=130)).outcome == "no-go"
