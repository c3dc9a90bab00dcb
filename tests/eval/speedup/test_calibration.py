"""A saved A/B test calibrates the predicted speed-up."""

import json

import pytest

from drafthead.errors import InputError
from drafthead.eval.bench.step_times import StepTimes
from drafthead.eval.speedup import with_predictions
from drafthead.eval.speedup.calibration import Calibration
from support.bench_sides import FIRST_TOKEN, stepping_side
from support.evaluating import GrowingCosts, assert_one_message, one_method, use_costs, with_round_scores

BASELINE = stepping_side({1: 0.010, 8: 0.020})
CANDIDATE = stepping_side({1: 0.016, 8: 0.050}, tokens_per_chunk=2, depth=3)


@pytest.fixture
def saved(tmp_path):
    def save(baseline=BASELINE, candidate=CANDIDATE):
        folder = tmp_path / "bench"
        baseline.save(folder / "baseline.json")
        candidate.save(folder / "candidate.json")
        return folder

    return save


def test_a_step_and_a_round_are_the_usual_gaps_and_the_counters_give_the_depth(saved):
    times = StepTimes.load(saved())
    assert times.by_load == {1: pytest.approx((0.010, 0.016, 2, 3)), 8: pytest.approx((0.020, 0.050, 2, 3))}
    assert (times.first_token_seconds, times.prompt_length, times.reply_length) == (FIRST_TOKEN, 16, 11)


def test_an_engine_without_that_counter_takes_the_users_depth(saved):
    folder = saved(candidate=stepping_side({1: 0.016, 8: 0.050}, tokens_per_chunk=2))
    assert StepTimes.load(folder, depth=5).by_load[8].depth == 5
    with pytest.raises(InputError, match="--bench-depth"):
        StepTimes.load(folder)


@pytest.mark.parametrize(
    ("sides", "depth", "words"),
    [
        ({}, 2, "drafted to depth 3, not 2"),
        ({"baseline": CANDIDATE, "candidate": BASELINE}, None, "baseline streams several tokens"),
        ({"candidate": stepping_side({1: 0.016, 8: 0.050}, depth=3)}, None, "drafts none"),
        ({"candidate": stepping_side({1: 0.009, 8: 0.050}, 2, depth=3)}, None, "differ in more"),
        ({"candidate": stepping_side({1: 0.016, 8: 0.050}, 2, depth=2.6)}, None, "several depths"),
        ({"candidate": stepping_side({1: 0.016, 8: 0.050}, 2, depth=3, first_token=1)}, None, "kept requests waiting"),
        ({"candidate": stepping_side({1: 0.016, 8: 0.050}, 2, depth=3, preemptions=1)}, None, "kept requests waiting"),
        ({"candidate": stepping_side({1: 0.016}, 2, depth=3)}, None, "differ in concurrency"),
        (
            {"baseline": stepping_side({8: 0.02}), "candidate": stepping_side({8: 0.05}, 2, depth=3)},
            None,
            "no concurrency of 1",
        ),
    ],
)
def test_a_test_that_cannot_calibrate_is_refused(saved, sides, depth, words):
    with pytest.raises(InputError, match=words):
        StepTimes.load(saved(**sides), depth)


def test_a_higher_load_that_cannot_calibrate_is_refused_only_when_it_is_asked_for(saved):
    drafts_when_alone = CANDIDATE.model_copy(update={"loads": [CANDIDATE.loads[0], BASELINE.loads[1]]})
    calibration = Calibration(StepTimes.load(saved(candidate=drafts_when_alone)), drafter=None)
    assert list(calibration.times.by_load) == [1]
    with pytest.raises(InputError, match=r"At concurrency 8 .* drafts none"):
        calibration.require_load(8)


@one_method
def test_the_tested_depth_costs_what_was_measured_and_others_what_the_estimate_adds(
    saved, stored_evaluation, trained, target, monkeypatch
):
    use_costs(monkeypatch, GrowingCosts(draft_seconds=0.1))
    calibration = Calibration(StepTimes.load(saved()), trained.network)
    evaluation = with_round_scores(stored_evaluation)
    evaluation = with_predictions(evaluation, target, trained.network, "H100", calibration=calibration)
    lone, crowded = evaluation.speedup.by_load
    # Alone, the estimate's round adds only its drafts, so each takes a third of the measured 6 ms.
    assert lone.per_token[:3] == pytest.approx([1.7 * 10 / 12, 2.1 * 10 / 14, 2.3 * 10 / 16])
    # With 8 requests it adds 1.1 s for each draft, where the test has 10 ms.
    assert crowded.per_token[:3] == pytest.approx([1.7 * 20 / 30, 2.1 * 20 / 40, 2.3 * 20 / 50])
    assert (lone.concurrency, crowded.concurrency, lone.best_depth, crowded.best_depth) == (1, 8, 2, 1)
    assert evaluation.speedup_by_engine["vllm"] == evaluation.speedup
    assert not evaluation.speedup_by_engine["sglang"].calibrated


@pytest.mark.slow
def test_eval_predicts_other_drafters_and_the_export_takes_its_depth(cli, whole_run, saved, tmp_path):
    tested, other = whole_run("drafter.method=eagle3"), whole_run("drafter.method=medusa")
    flags = ["--bench", saved(), "--accelerator", "H100", "--json"]
    both = json.loads(cli("eval", tested, other, *flags, "--output", tmp_path / "eval").out)["drafters"]
    alone = json.loads(cli("eval", other, *flags, "--bench-drafter", tested, "--prompts", both[0]["prompt_set"]).out)
    assert alone["speedup"] == both[1]["speedup"]

    def steps_per_round(evaluation):
        chain = (evaluation["without_loops"] or evaluation)["by_depth"][2]
        return chain["acceptance_length"] / evaluation["speedup"]["by_load"][0]["per_token"][2]

    assert steps_per_round(both[0]) == pytest.approx(1.6, rel=1e-3)
    assert 1 < steps_per_round(both[1]) < 1.5  # Medusa's heads wait for no earlier draft

    cli("export", tested, "--engine", "vllm", "--evaluation", tmp_path / "eval", "--output", tmp_path / "export")
    assert "the tested servers (calibrated by `bench`)" in (tmp_path / "export/README.md").read_text()


@one_method
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--concurrency", 4], ["no concurrency of 4", "1, 8"]),
        (["--accelerator", "local"], ["no test of servers calibrates"]),
        (["--bench", "missing"], ["missing/baseline.json"]),
    ],
)
def test_flags_that_do_not_suit_the_test_are_refused(cli, finished_run, saved, flags, words):
    assert_one_message(cli("eval", finished_run, "--accelerator", "H100", "--bench", saved(), *flags), *words)


def test_a_description_of_no_test_is_refused(cli):
    assert_one_message(cli("eval", "somewhere", "--bench-depth", 3), "Name its folder with --bench")
