"""Run folders of the first release open, evaluate and resume. `make_runs.py` says how they were made."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from drafthead.configs.loader import load_recipe
from drafthead.data.shards import DataFolder, Shard
from drafthead.export.opening import open_drafter
from drafthead.train.trainer import Trainer
from drafthead.train.warm_start import plan_run
from support import tiny
from support.runs import contents, metrics, unpack_release_runs

FINISHED = ["finished", "eagle", "medusa"]
ROUNDS = ["depth", "max_new_tokens", "prompts", "replies", "rounds", "per_depth", "distribution", "per_prompt"]


@pytest.fixture
def stored(tmp_path):
    """The folder that holds the target, the user's prompts and recipe, and the runs."""
    folder = tmp_path.resolve()
    unpack_release_runs(folder)
    return folder


@pytest.fixture(params=["the user's recipe", "the saved recipe"])
def run_again(request, stored, cli):
    def run(name):
        if request.param == "the saved recipe":
            result = cli("run", stored / name / "recipe.yaml", "--json")
        else:
            result = cli("run", stored / "recipe.yaml", f"output={stored / name}", "--json")
        assert result.code == 0, result.err
        assert {path.name for path in (stored / name).glob("replaced/*")} <= {"export-vllm-1"}
        return json.loads(result.out)

    return run


@pytest.fixture
def work(monkeypatch):
    """Lists the shards that are written and the steps that are trained."""
    done = {"shards": [], "steps": []}
    write, train_step = Shard.write, Trainer._train_step

    def counted_write(shard, *arguments, **options):
        done["shards"].append(shard.stem.name)
        return write(shard, *arguments, **options)

    def counted_step(trainer, *arguments):
        done["steps"].append(trainer.position.step)
        return train_step(trainer, *arguments)

    monkeypatch.setattr(Shard, "write", counted_write)
    monkeypatch.setattr(Trainer, "_train_step", counted_step)
    return done


def read_json(path):
    return json.loads(path.read_text())


def rounds_of(evaluation):
    return {key: evaluation[key] for key in ROUNDS}


def prepared(run):
    """Return the bytes of a run's replies, cached features and measured prompts."""
    files = contents(run / "data")
    return {path.name: held for path, held in files.items() if path.name.startswith(("train", "validation", "held"))}


def tokens_of(run):
    shards = (path for path in run.glob("data/*-?????.safetensors"))
    return {path.name: load_file(path)["tokens"].tolist() for path in shards}


def values_of(recipe_file):
    """Return the values whose defaults decide what a run makes."""
    recipe = yaml.safe_load(recipe_file.read_text())
    keys = ["data.max_length", "data.max_new_tokens", "drafter.depth", "drafter.vocab_size", "eval.max_new_tokens"]
    return {key: recipe[section][name] for key in keys for section, name in [key.split(".")]}


def assert_trained_as(run, finished):
    """Up to rounding, as the CPU may be another."""
    ours = open_drafter(run)
    theirs = open_drafter(finished)
    assert ours.network.config == theirs.network.config
    assert ours.training.steps == theirs.training.steps
    for line, expected in zip(metrics(run), metrics(finished), strict=True):
        assert (line["step"], line["tokens"]) == (expected["step"], expected["tokens"])
        assert line["learning_rate"] == pytest.approx(expected["learning_rate"])
        assert line["loss"] == pytest.approx(expected["loss"], rel=0.02)


@pytest.mark.parametrize("name", FINISHED)
def test_a_drafter_and_its_export_open_with_every_stored_weight(stored, name):
    weights = load_file(stored / name / "drafter/model.safetensors")
    drafter, export = open_drafter(stored / name), open_drafter(stored / name / "export/vllm")
    torch.testing.assert_close(dict(drafter.network.state_dict()), weights, rtol=0, atol=0)
    assert drafter.fingerprint == export.fingerprint
    assert read_json(stored / name / "eval/eval.json")["drafter"] in drafter.fingerprints


@pytest.mark.parametrize("part", ["", "export/vllm"])
@pytest.mark.parametrize("name", FINISHED)
def test_eval_gives_the_stored_rounds(cli, stored, name, part):
    expected = read_json(stored / name / "eval/eval.json")
    assert 1.2 < expected["acceptance_length"] < 3.8  # so that a change in either direction would show
    result = cli("eval", stored / name / part, "--accelerator", "H100", "--json")
    assert result.code == 0, result.err
    assert rounds_of(json.loads(result.out)) == rounds_of(expected)


def test_the_export_passes_its_check(cli, stored):
    result = cli("check", stored / "finished/export/vllm", "--engine", "vllm", "--target", stored / "target")
    assert result.code == 0, result.out + result.err


@pytest.mark.slow
def test_a_finished_run_keeps_its_replies_split_drafter_and_values(stored, run_again, work):
    run = stored / "finished"
    data, weights = prepared(run), (run / "drafter/model.safetensors").read_bytes()
    values, expected = values_of(run / "recipe.yaml"), read_json(run / "eval/eval.json")
    assert rounds_of(run_again("finished")) == rounds_of(expected)
    assert work == {"shards": [], "steps": []}
    assert prepared(run) == data
    assert (run / "drafter/model.safetensors").read_bytes() == weights
    assert values_of(run / "recipe.yaml") == values
    assert expected["drafter"] in open_drafter(run / "export/vllm").fingerprints


@pytest.mark.slow
def test_a_run_that_was_killed_in_training_goes_on_from_its_checkpoint(stored, run_again, work):
    run, finished = stored / "killed_in_training", stored / "finished"
    data, training = prepared(run), read_json(run / "checkpoints/training.json")["id"]
    run_again("killed_in_training")
    assert work == {"shards": [], "steps": list(range(81, metrics(finished)[-1]["step"] + 1))}
    assert prepared(run) == data
    assert open_drafter(run).training.id == training
    assert values_of(run / "recipe.yaml") == values_of(finished / "recipe.yaml")
    assert_trained_as(run, finished)


@pytest.mark.slow
def test_a_run_that_was_killed_in_the_data_stage_writes_only_the_rest_of_its_split(stored, run_again, work):
    run, finished = stored / "killed_in_data", stored / "finished"
    data = prepared(run)
    missing = sorted(Path(name).stem for name in tokens_of(finished).keys() - data.keys())
    run_again("killed_in_data")
    assert sorted(work["shards"]) == missing
    assert missing[0] == "train-00002"
    assert data.items() <= prepared(run).items()
    assert tokens_of(run) == tokens_of(finished)
    assert values_of(run / "recipe.yaml") == values_of(finished / "recipe.yaml")
    # Its training had not begun, so it has today's first weights, on the same steps.
    assert [line["tokens"] for line in metrics(run)] == [line["tokens"] for line in metrics(finished)]


@pytest.mark.parametrize("name", ["finished", "killed_in_training"])
def test_a_method_that_is_edited_in_a_saved_recipe_gets_its_own_rate(stored, name):
    path = stored / name / "recipe.yaml"
    path.write_text(path.read_text().replace("method: eagle3", "method: medusa"))
    expected = load_recipe(stored / "medusa/recipe.yaml").train.learning_rate
    assert plan_run(load_recipe(path)).recipe.train.learning_rate == expected != load_recipe(path).train.learning_rate


def test_a_target_that_is_edited_in_a_saved_recipe_gets_its_own_rate(stored):
    wide = tiny.random_model(hidden_size=1056, intermediate_size=8, num_hidden_layers=4)
    path = stored / "finished/recipe.yaml"
    path.write_text(path.read_text().replace(str(stored / "target"), str(tiny.save(wide, stored / "wide"))))
    assert plan_run(load_recipe(path)).recipe.train.learning_rate == 8e-4


def test_eval_may_replace_a_stored_report(cli, stored):
    folder = stored / "finished/eval"
    assert cli("eval", stored / "finished", "--accelerator", "H100", "--output", folder).code == 0
    assert "H100" in (folder / "report.html").read_text()


def test_stored_replies_that_were_set_aside_come_back_with_their_settings(cli, stored, work):
    run = stored / "finished"
    tokens, command = tokens_of(run), ["data", stored / "recipe.yaml", f"output={run}"]
    assert cli(*command, "data.max_samples=2", "--force").code == 0
    work["shards"].clear()
    assert cli(*command).code == 0
    assert work["shards"] == []
    assert tokens_of(run) == tokens


@pytest.mark.parametrize("shares_its_data", [False, True])
def test_more_prompts_use_the_stored_replies(cli, stored, shares_its_data):
    run = stored / "finished"
    num_stored = DataFolder(run / "data").counts("train").samples
    places = [f"output={stored / 'new'}", f"data.folder={run / 'data'}"] if shares_its_data else [f"output={run}"]
    every_prompt = ["data.max_samples=null", "data.validation_samples=0", "data.held_out_samples=0"]
    counts = json.loads(cli("data", stored / "recipe.yaml", *places, *every_prompt, "--force", "--json").out)
    assert counts["written_replies"] == counts["samples"] - num_stored > 0


@pytest.mark.slow
def test_a_finished_run_goes_on_for_more_steps(cli, stored, work):
    run = stored / "finished"
    steps = open_drafter(run).training.steps
    assert cli("train", run / "recipe.yaml", f"train.max_steps={steps + 2}").code == 0
    assert work == {"shards": [], "steps": [steps + 1, steps + 2]}
    assert open_drafter(run / "replaced/training-1").training.steps == steps
    assert open_drafter(max(run.glob("checkpoints/step-*"))).training.steps == steps + 2
