"""Signals, kills, a full disk, too little memory and a second run."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.data.shards import Shard
from drafthead.models.target.model import Target
from drafthead.run_dir import locked
from drafthead.train import trainer as loop
from support.runs import ROOT, at_step, contents, dying_at, last_weights, launcher, metrics, python


@pytest.fixture
def command(cli, recipe_file, tmp_path):
    return lambda name, *rest: cli(name, recipe_file, f"output={tmp_path / 'run'}", *rest)


def saved(output):
    return sorted(int(path.name.removeprefix("step-")) for path in output.glob("checkpoints/step-*"))


def drafter_of(output):
    training = json.loads((output / "drafter/config.json").read_text())["training"]
    return load_file(output / "drafter/model.safetensors") | {"best": training["best_step"]}


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 2), (signal.SIGINT, 5)])
def test_a_signal_saves_the_step_and_changes_nothing(command, tmp_path, monkeypatch, number, step):
    # Acceptance falls with each step, so a validation out of turn would pick another checkpoint.
    monkeypatch.setattr(loop.Trainer, "validation_rounds", lambda t: [[1] + [0] * t.position.step])
    command("train", f"output={tmp_path / 'calm'}")
    with at_step(step, lambda: signal.raise_signal(number)):
        stopped = command("train")
    assert stopped.code == 128 + number
    assert f"Step {step} of" in stopped.err
    assert saved(tmp_path / "run")[-1] == step
    assert f"Resuming after step {step} " in command("train").err
    assert_close(drafter_of(tmp_path / "run"), drafter_of(tmp_path / "calm"), atol=0, rtol=0)


def test_a_signal_during_the_last_save_is_not_lost(command, monkeypatch):
    save = loop.Trainer._save
    monkeypatch.setattr(loop.Trainer, "_save", lambda trainer: (signal.raise_signal(signal.SIGTERM), save(trainer)))
    assert command("run", "train.max_steps=1").code == 143


def test_a_second_ctrl_c_does_not_wait(command, tmp_path):
    with at_step(5, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]):
        assert command("train").code == 130
    assert saved(tmp_path / "run") == [3]


def test_a_signal_in_the_data_stage_keeps_the_finished_shards(command, tmp_path, monkeypatch):
    write = Shard.write
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "write", lambda *given: (write(*given), signal.raise_signal(signal.SIGTERM)))
        stopped = command("data", "data.batch_size=7")
    assert stopped.code == 143
    assert "same command" in stopped.err
    assert [path.name for path in tmp_path.glob("run/data/train-*.json")] == ["train-00000.json"]


def test_a_signal_to_the_launcher_saves_on_two_ranks(recipe_file, tmp_path):
    arguments = [recipe_file, f"output={tmp_path}", "train.max_steps=100000", "train.save_every=100000"]
    command, environment = launcher("drafthead.train", *arguments)
    with subprocess.Popen([sys.executable, *command], env=os.environ | environment, stderr=subprocess.PIPE) as job:
        while job.poll() is None and not (tmp_path.joinpath("metrics.jsonl").exists() and metrics(tmp_path)):
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(0.2)
        job.terminate()
        said = job.communicate(timeout=120)[1].decode()
    assert f"Step {saved(tmp_path)[-1]} of 100000 is saved" in said


def test_twenty_kills_end_in_the_same_drafter(recipe_file, tmp_path):
    overrides = ["data.batch_size=5", "train.epochs=4", "train.save_every=2", "eval.trees=[]"]
    done = python(
        "-m", "support.killer", 20, recipe_file, tmp_path, *overrides, cwd=ROOT / "tests", OMP_NUM_THREADS="1"
    )
    assert done.returncode == 0, done.stderr
    left = json.loads(done.stdout)
    assert len(left) == 20
    assert any("checkpoints" in names and "drafter" not in names for names in left)
    calm, *killed = sorted(tmp_path.iterdir())
    for output in killed:
        assert_close(drafter_of(output), drafter_of(calm), atol=0, rtol=0)
        assert_close(*(load_file(own / "export/vllm/model.safetensors") for own in (output, calm)), atol=0, rtol=0)
        assert [line["loss"] for line in metrics(output)] == [line["loss"] for line in metrics(calm)]
        assert [path.name for path in output.rglob(".*")] == [".lock"]


def test_a_full_disk_keeps_the_last_checkpoint(command, tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk():
        for _ in range(600):  # the checkpoint of step 3 is written on another thread
            if (tmp_path / "run/checkpoints/step-00000003").exists():
                break
            time.sleep(0.1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, usual[1]))

    try:
        with at_step(5, fill_disk):
            full = command("train")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert full.code == 1
    assert "the disk is full" in full.err
    assert "Free some space" in full.err
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-00000003", "training.json"]
    assert "Resuming after step 3" in command("train").err


def test_running_out_of_memory_names_the_cure_of_its_stage(command, tmp_path, monkeypatch):
    def allocate(*_):
        torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch:
        patch.setattr(Target, "cache_slots", allocate)
        assert "Lower data.batch_size" in command("train").err
    with at_step(5, allocate):
        failed = command("train")
    assert failed.code == 1
    assert "Out of memory while training" in failed.err
    assert "micro_batch_tokens" in failed.err
    assert "Resuming after step 3" in command("train", "train.micro_batch_tokens=40").err


def test_weights_that_are_not_finite_never_replace_a_checkpoint(command, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda step, *_: 1e-3 if step < 6 else float("inf"))
    assert "weights are not finite at step 6" in command("train").err
    assert all(weight.isfinite().all() for weight in last_weights(tmp_path / "run").values())


def test_old_checkpoints_are_pruned_but_for_the_best(command, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Trainer, "validation_rounds", lambda t: [[int(t.position.step == 2)]])
    with dying_at(8):
        command("train", "train.save_every=1", "train.keep_checkpoints=3", "train.max_steps=9")
    assert saved(tmp_path / "run") == [2, 5, 6, 7]


def test_a_second_run_on_a_folder_is_refused(command, recipe_file, tmp_path):
    command("data")
    before = contents(tmp_path)
    with locked(str(tmp_path / "run")):
        for name in ("run", "data", "train"):
            second = python("-m", "drafthead", name, recipe_file, f"output={tmp_path / 'run'}", "--force")
            assert second.returncode == 2
            assert "Another run is working" in second.stderr
    assert contents(tmp_path) == before
