"""Checkpoints outlive signals, kills, a full disk, too little memory and a second run."""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.data.shards import Shard
from drafthead.models.target.model import Target
from drafthead.run_dir import locked
from drafthead.train import checkpoints
from drafthead.train.trainer import Trainer
from support.forked import forked
from support.runs import (
    ROOT,
    Killed,
    at_step,
    contents,
    dying_at,
    fake_validation,
    last_weights,
    launcher,
    metrics,
    python,
)


@pytest.fixture
def command(cli, recipe_file, tmp_path):
    """Return a function that runs a command on the tiny recipe, with `tmp_path/run` as its output."""
    return lambda name, *arguments: cli(name, recipe_file, f"output={tmp_path / 'run'}", *arguments)


def saved_steps(output):
    return sorted(int(path.name.removeprefix("step-")) for path in output.glob("checkpoints/step-*"))


def weights_and_best_step(output):
    training = json.loads((output / "drafter/config.json").read_text())["training"]
    return load_file(output / "drafter/model.safetensors") | {"best": training["best_step"]}


def assert_same_file(name, output, other_output):
    assert_close(load_file(output / name), load_file(other_output / name), atol=0, rtol=0)


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(train, tmp_path, monkeypatch):
    overrides = ["train.max_steps=5", "train.keep_checkpoints=2"]
    train(*overrides, f"output={tmp_path / 'plain'}")
    later_step = threading.Event()
    write_tensors = checkpoints.write_tensors

    def write_later(*arguments):
        assert later_step.wait(60), "training waits for the checkpoint"
        write_tensors(*arguments)

    monkeypatch.setattr(checkpoints, "write_tensors", write_later)
    with at_step(5, later_step.set):
        train(*overrides)
    for file in ("model.safetensors", "optimizer.safetensors"):
        assert_same_file(f"checkpoints/step-00000003/{file}", tmp_path / "run", tmp_path / "plain")


@pytest.mark.slow
def test_a_kill_while_saving_resumes_from_the_checkpoint_before(train, tmp_path, monkeypatch):
    write_versioned = checkpoints.write_versioned
    train_step = Trainer._train_step
    trained_steps = []

    def die_saving_step_6(path, value):
        if value.get("step") == 6:
            raise Killed
        write_versioned(path, value)

    def record_step(trainer, *arguments):
        trained_steps.append(trainer.position.step)
        return train_step(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoints, "write_versioned", die_saving_step_6)
        train()
    (tmp_path / "run/checkpoints/.step-00000006.partial").mkdir()  # as a real kill leaves it
    monkeypatch.setattr(Trainer, "_train_step", record_step)
    train()
    assert trained_steps[0] == 4


@pytest.mark.slow
@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 2), (signal.SIGINT, 5)])
def test_a_signal_saves_the_step_and_changes_nothing(command, tmp_path, monkeypatch, number, step):
    # Acceptance falls with each step, so a validation out of turn would pick another checkpoint.
    fake_validation(monkeypatch, lambda step: [1] + [0] * step)
    command("train", f"output={tmp_path / 'calm'}")
    with at_step(step, lambda: signal.raise_signal(number)):
        stopped = command("train")
    assert stopped.code == 128 + number
    assert f"Step {step} of" in stopped.err
    assert saved_steps(tmp_path / "run")[-1] == step
    assert f"Resuming after step {step} " in command("train").err
    assert_close(weights_and_best_step(tmp_path / "run"), weights_and_best_step(tmp_path / "calm"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_signal_during_the_last_save_is_not_lost(command, monkeypatch):
    save = Trainer._save

    def save_after_signal(trainer, wait):
        signal.raise_signal(signal.SIGTERM)
        save(trainer, wait)

    monkeypatch.setattr(Trainer, "_save", save_after_signal)
    assert command("run", "train.max_steps=1").code == 143


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait(command, tmp_path):
    def press_twice():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with at_step(5, press_twice):
        assert command("train").code == 130
    assert saved_steps(tmp_path / "run") == [3]


def test_a_signal_in_the_data_stage_keeps_the_finished_shards(command, tmp_path, monkeypatch):
    write = Shard.write

    def write_then_signal(*arguments):
        write(*arguments)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Shard, "write", write_then_signal)
        stopped = command("data", "data.batch_size=7")
    assert stopped.code == 143
    assert "same command" in stopped.err
    assert [path.name for path in tmp_path.glob("run/data/train-*.json")] == ["train-00000.json"]


@pytest.mark.slow
def test_a_signal_to_the_launcher_saves_on_two_ranks(recipe_file, tmp_path):
    def has_logged():
        return (tmp_path / "metrics.jsonl").exists() and metrics(tmp_path)

    overrides = [f"output={tmp_path}", "train.max_steps=100000", "train.save_every=100000"]
    arguments, environment = launcher("drafthead.train", recipe_file, *overrides)
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | environment, stderr=subprocess.PIPE) as job:
        while job.poll() is None and not has_logged():
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(0.2)
        job.terminate()
        _, stderr = job.communicate(timeout=120)
    assert f"Step {saved_steps(tmp_path)[-1]} of 100000 is saved" in stderr.decode()


@pytest.mark.slow
def test_twenty_kills_end_in_the_same_drafter(recipe_file, tmp_path):
    overrides = ["data.batch_size=5", "train.epochs=4", "train.save_every=2", "eval.trees=[]"]
    arguments = ["-m", "support.killer", 20, recipe_file, tmp_path, *overrides]
    result = forked(*arguments, cwd=ROOT / "tests")
    assert result.returncode == 0, result.stderr
    names_after_kills = json.loads(result.stdout)
    assert len(names_after_kills) == 20
    during_training = [names for names in names_after_kills if "checkpoints" in names and "drafter" not in names]
    assert during_training
    calm, *killed = sorted(tmp_path.iterdir())

    def losses(output):
        return [line["loss"] for line in metrics(output)]

    def shard_files(output, pattern):
        return [path.read_bytes() for path in sorted((output / "data").glob(pattern))]

    for output in killed:
        assert {path.name for path in output.rglob(".*") if "timing" not in path.name} == {".lock", ".claims"}
        assert shard_files(output, "*-?????.safetensors") == shard_files(calm, "*-?????.safetensors")
        if shard_files(output, "*.features.safetensors") != shard_files(calm, "*.features.safetensors"):
            # A reply that outlived a kill gets its hidden states from a later pass, which rounds otherwise.
            assert losses(output) == pytest.approx(losses(calm), rel=1e-2)
            continue
        assert_close(weights_and_best_step(output), weights_and_best_step(calm), atol=0, rtol=0)
        assert_same_file("export/vllm/model.safetensors", output, calm)
        assert losses(output) == losses(calm)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(command, tmp_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk():
        for _ in range(600):  # the checkpoint of step 3 is written on another thread
            if (tmp_path / "run/checkpoints/step-00000003").exists():
                break
            time.sleep(0.1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard_limit))

    try:
        with at_step(5, fill_disk):
            failed = command("train")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert failed.code == 1
    assert "the disk is full" in failed.err
    assert "Free some space" in failed.err
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-00000003", "training.json"]
    assert "Resuming after step 3" in command("train").err


@pytest.mark.slow
def test_running_out_of_memory_names_the_cure_of_its_stage(command, tmp_path, monkeypatch):
    def allocate_too_much(*_):
        torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch:
        patch.setattr(Target, "cache_slots", allocate_too_much)
        assert "Lower data.batch_size" in command("train").err
    with at_step(5, allocate_too_much):
        failed = command("train")
    assert failed.code == 1
    assert "Out of memory while training" in failed.err
    assert "micro_batch_tokens" in failed.err
    assert "Resuming after step 3" in command("train", "train.micro_batch_tokens=40").err


@pytest.mark.slow
def test_weights_that_are_not_finite_never_replace_a_checkpoint(command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "drafthead.train.schedule.Schedule.learning_rate", lambda _, step: 1e-3 if step < 6 else float("inf")
    )
    assert "weights are not finite at step 6" in command("train").err
    assert all(weight.isfinite().all() for weight in last_weights(tmp_path / "run").values())


@pytest.mark.slow
def test_old_checkpoints_are_pruned_but_for_the_best(command, tmp_path, monkeypatch):
    fake_validation(monkeypatch, lambda step: [1 if step == 2 else 0])
    with dying_at(8):
        command("train", "train.save_every=1", "train.keep_checkpoints=3", "train.max_steps=9")
    assert saved_steps(tmp_path / "run") == [2, 5, 6, 7]


@pytest.mark.slow
def test_a_second_run_on_a_folder_is_refused(command, recipe_file, tmp_path):
    command("data")
    files_before = contents(tmp_path)
    with locked(str(tmp_path / "run")):
        for name in ("run", "data", "train"):
            second = python("-m", "drafthead", name, recipe_file, f"output={tmp_path / 'run'}", "--force")
            assert second.returncode == 2
            assert "Another run is working" in second.stderr
    assert contents(tmp_path) == files_before
