"""Run folders that hold a user's files, or were moved, damaged or replaced."""

import json
import shutil

import pytest

from support import tiny
from support.runs import contents


@pytest.fixture
def command(cli, recipe_file, tmp_path):
    return lambda name, *rest: cli(name, recipe_file, f"output={tmp_path / 'run'}", *rest)


@pytest.mark.parametrize("name", ["recipe.yaml", "metrics.jsonl", "data/mine.txt", "checkpoints/step-00001000/mine"])
@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_folder_that_is_not_a_run_is_left_alone(command, tmp_path, name, force):
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    result = command("run", *force)
    assert result.code == 2
    assert "output=ANOTHER_FOLDER" in result.err
    assert "did not write" in result.err or (name.startswith("checkpoints") and "unknown training" in result.err)
    assert contents(tmp_path) == {path: b"mine"}


def test_new_data_spares_the_users_files_and_its_own_source(command, tmp_path):
    command("data")
    source = tiny.write_jsonl(tmp_path / "run/data/train-mine.json", tiny.prompts(30, seed=5))
    assert command("data", f"data.sources=[{source}]").code == 0
    assert source.exists()
    before = contents(tmp_path)
    assert "Copy it" in command("data", f"data.sources=[{tmp_path / 'run/data/held_out.jsonl'}]").err
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "change"), [("data", "data.seed=1"), ("train", "drafter.method=medusa")])
def test_force_sets_all_that_was_trained_aside(command, tmp_path, stage, change):
    command("run")
    run = tmp_path / "run"
    weights = (run / "drafter/model.safetensors").read_bytes()
    shutil.rmtree(run / "data")
    assert command(stage, change).code == 2
    assert command(stage, change, "--force").code == 0
    assert not (run / "export").exists()
    assert not (run / "eval").exists()
    assert (run / "drafter").exists() == (stage == "train")
    assert (run / "replaced/drafter/model.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_checkpoints_without_their_record_are_not_discarded(command, tmp_path):
    command("train")
    shutil.rmtree(tmp_path / "run/drafter")
    (tmp_path / "run/checkpoints/training.json").unlink()
    assert "--force" in command("train").err


@pytest.mark.slow
def test_a_run_recovers_from_lost_and_damaged_results(command, tmp_path):
    first = command("run", "--json")
    (tmp_path / "run/drafter/config.json").unlink()
    (tmp_path / "run/eval/eval.json").write_text('{"format_version": 1}')
    weights = tmp_path / "run/export/vllm/model.safetensors"
    weights.write_bytes(b"")
    assert command("run", "--json").out == first.out
    assert weights.stat().st_size


@pytest.mark.slow
def test_a_moved_target_is_named_and_then_recorded(command, cli, target_folder, tmp_path):
    old = shutil.copytree(target_folder, tmp_path / "old")
    new = tmp_path / "new"
    command("run", f"target.model={old}")
    old.rename(new)
    assert "--target" in cli("eval", tmp_path / "run").err
    again = command("run", f"target.model={new}")
    assert "Training" not in again.err
    assert f"vllm serve {new} " in again.out
    assert "vllm serve path/to/new " in (tmp_path / "run/export/vllm/README.md").read_text()


def test_only_the_tokens_that_were_trained_on_are_reported(command):
    prepared = json.loads(command("data", "--json").out)["supervised_tokens"]
    assert 0 < json.loads(command("train", "train.max_steps=1", "--json").out)["supervised_tokens"] < 128 < prepared
