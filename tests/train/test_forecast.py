"""The forecast: its curve, the shares that it trains on, and what the command says."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from drafthead.data.prepare import prepare_data
from drafthead.export.opening import open_drafter
from drafthead.train.data_shares import SHARES, Share
from drafthead.train.scaling_curve import Point, ScalingCurve
from drafthead.train.trainer import Trainer
from drafthead.train.warm_start import plan_run
from support.runs import dying_at, fake_validation

ENOUGH = ["data.max_samples=64", "data.validation_samples=16", "train.epochs=4", "train.save_every=100"]


def chain_length(miss_rate):
    return sum((1 - miss_rate) ** depth for depth in range(4))


def points_of(miss_rates):
    """Return points that double in tokens, on 100 documents that differ in how easy they are."""
    ease = np.linspace(0.8, 1.2, 100)
    return [
        Point(1000 * 2**index, [(10_000, round(10_000 * share * (chain_length(rate) - 1))) for share in ease])
        for index, rate in enumerate(miss_rates)
    ]


def test_a_power_law_is_extended_exactly_and_its_range_widens():
    curve = ScalingCurve(points_of([0.8 * 2 ** (-0.15 * index) for index in range(4)]), depth=3)
    assert curve.rises
    estimates = [curve.at(factor) for factor in (2, 4, 10)]
    for factor, estimate in zip((2, 4, 10), estimates, strict=True):
        assert estimate.value == pytest.approx(chain_length(0.8 * (8 * factor) ** -0.15), abs=1e-3)
        assert estimate.low < estimate.value < estimate.high
    widths = [estimate.high - estimate.low for estimate in estimates]
    assert widths == sorted(widths)
    assert curve.at(1e9).high <= 4


def test_a_curve_that_levels_off_is_extended_by_its_last_gain_and_one_that_has_stopped_not_at_all():
    curve = ScalingCurve(points_of([0.8, 0.7, 0.6, 0.594]), depth=3)
    assert (curve.rises, curve.is_levelling_off) == (True, True)
    assert curve.at(4).value == pytest.approx(chain_length(0.594 * 0.99**2), abs=1e-3)
    assert not ScalingCurve(points_of([0.8, 0.7, 0.6, 0.6]), depth=3).rises


def test_a_gain_that_the_documents_do_not_agree_on_is_no_rise():
    before = [(10, 5)] * 40
    after = [(10, 9), (10, 2)] * 20
    assert not ScalingCurve([Point(1, before), Point(2, before), Point(4, after)], depth=3).rises


def test_the_shares_are_nested_and_read_their_own_hidden_states(recipe, target):
    context = plan_run(recipe("data.features=cached", "data.batch_size=5"), target)
    data = prepare_data(context)
    index_of = {tuple(document.tokens.tolist()): index for index, document in enumerate(data.train)}
    shares = [Share(context, data, share).data.train for share in SHARES]
    indices = [[index_of[tuple(document.tokens.tolist())] for document in share] for share in shares]
    assert list(map(len, indices)) == [3, 6, 12, 24]
    assert set(indices[0]) < set(indices[1]) < set(indices[2]) < set(indices[3])
    expected = data.train.batch(indices[1], depth=1)
    batch = shares[1].batch(range(6), depth=1)
    assert batch.tokens.equal(expected.tokens)
    assert batch.features.final.equal(expected.features.final)


@pytest.mark.slow
def test_the_command_trains_each_share_once_and_keeps_the_largest_as_the_run(cli, recipe_file, tmp_path, monkeypatch):
    run = tmp_path / "run"
    # The curve must rise on any CPU, and an EAGLE knows the tiny language from a quarter of the data.
    command = ["forecast", recipe_file, *ENOUGH, "drafter.method=medusa", "train.learning_rate=0.005", f"output={run}"]
    with dying_at(18):
        cli(*command)
    result = cli(*command, "--json")
    assert result.code == 0, result.err
    assert "25.0% of the data" not in result.err
    forecast = json.loads(result.out)
    assert forecast == json.loads((run / "forecast/forecast.json").read_text())
    assert forecast["verdict"] == "rising"
    assert [row["share"] for row in forecast["measured"]] == [0.25, 0.5, 1]
    whole = forecast["measured"][-1]
    assert whole["acceptance_length"] == pytest.approx(open_drafter(run).training.validation_acceptance_length)
    assert [row["reply_tokens"] / whole["reply_tokens"] for row in forecast["predicted"]] == [2, 4, 10]
    for key in ("acceptance_length", "speedup"):
        values = [row[key] for row in [whole, *forecast["predicted"]]]
        assert values == sorted(set(values))
    for row in forecast["predicted"]:
        assert row["training_hours"] == pytest.approx(row["factor"] * whole["training_hours"])
        assert row["hours"] == pytest.approx(row["training_hours"] + row["data_hours"])
    assert "forecast" in "".join(ElementTree.parse(run / "forecast/forecast.svg").getroot().itertext())

    monkeypatch.setattr(Trainer, "run", None)
    shown = cli(*command).out
    assert f"{forecast['predicted'][1]['acceptance_length']:.2f} (" in shown
    assert "More data pays" in shown


@pytest.mark.slow
def test_a_flat_curve_gives_hours_but_no_acceptance_and_spares_another_training(
    cli, train, recipe_file, tmp_path, monkeypatch
):
    fake_validation(monkeypatch, lambda _: [1, 0])
    other = train(*ENOUGH, "train.max_steps=2", "drafter.method=medusa")
    assert (
        "stops before the"
        in cli("forecast", recipe_file, *ENOUGH, "train.max_steps=2", f"output={tmp_path / 'run'}").err
    )
    result = cli("forecast", recipe_file, *ENOUGH, "drafter.method=medusa", f"output={tmp_path / 'run'}")
    assert "too flat to tell" in result.out
    assert result.out.count("unknown") == 6
    assert open_drafter(tmp_path / "run").fingerprint == other.fingerprint


def test_too_little_data_is_said_without_training(cli, recipe_file, tmp_path):
    command = ["forecast", recipe_file, f"output={tmp_path / 'run'}"]
    refused = cli(*command)
    assert refused.code == 2
    assert "at least 16 validation prompts, and there are 6" in refused.err
    assert not (tmp_path / "run").exists()
    forecast = json.loads(cli(*command, "data.validation_samples=16", "--json").out)
    assert (forecast["verdict"], forecast["predicted"]) == ("too_short", [])
    assert not (tmp_path / "run/checkpoints").exists()
