"""A training goes on when it is made longer, and each of its checkpoints is a drafter."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.data.reader import read_conversations
from drafthead.data.splits.history import trained_on
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.train.checkpoints import Checkpoints
from support.runs import VARIANTS, Killed, contents, curve, dying_at, last_weights, metrics


def optimizer_steps(run):
    state = load_file(max(run.glob("checkpoints/step-*")) / "optimizer.safetensors")
    return max(int(value) for key, value in state.items() if key.endswith(".step"))


@pytest.mark.slow
def test_more_epochs_continue_the_run_and_keep_what_it_had_finished(cli, recipe_file, tmp_path):
    run = tmp_path / "run"
    command = ["run", recipe_file, f"output={run}", "eval.limit=2"]
    assert cli(*command).code == 0
    first = open_drafter(run)
    first_metrics = metrics(run)
    first_files = {name: list(contents(run / name).values()) for name in ("drafter", "eval", "export")}

    result = cli(*command, "train.epochs=4")
    assert result.code == 0, result.err
    longer = open_drafter(run)
    assert longer.training.id == first.training.id
    assert longer.training.steps >= 2 * first.training.steps - 1
    assert optimizer_steps(run) == longer.training.steps
    assert metrics(run)[: first.training.steps] == first_metrics
    assert [line["step"] for line in metrics(run)] == list(range(1, longer.training.steps + 1))
    assert metrics(run)[first.training.steps]["learning_rate"] > 3 * first_metrics[-1]["learning_rate"]
    assert json.loads((run / "eval/eval.json").read_text())["drafter"] == longer.fingerprint

    earlier = run / "replaced/training-1"
    assert str(earlier) in result.err
    for name, files in first_files.items():
        assert sorted(contents(earlier / name).values()) == sorted(files)
    assert open_drafter(earlier).fingerprint == first.fingerprint
    alone = json.loads(cli("eval", earlier, "--json").out)
    assert alone["per_prompt"] == json.loads((earlier / "eval/eval.json").read_text())["per_prompt"]


@pytest.mark.slow
def test_a_continuation_that_is_killed_ends_as_one_that_is_not(train, tmp_path, monkeypatch):
    steps = train().training.steps
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    longer = f"train.max_steps={steps + 7}"
    train(longer, f"output={tmp_path / 'whole'}")

    def die(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Checkpoints, "extend", die)
        train(longer)
    with dying_at(steps + 5):
        train(longer)
    train(longer)
    assert_close(last_weights(tmp_path / "run"), last_weights(tmp_path / "whole"), atol=0, rtol=0)
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")


def test_only_a_longer_training_with_its_checkpoints_goes_on(train, tmp_path):
    with dying_at(5):
        train()
    assert train("train.max_steps=12").training.steps == optimizer_steps(tmp_path / "run") == 12
    before = contents(tmp_path / "run")
    for overrides, cause in [
        (["train.max_steps=11"], "another train.max_steps"),
        (["train.epochs=1"], "a training of 12 steps"),
        (["train.max_steps=20", "train.clip=2"], "another train.clip"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(*overrides)
    assert contents(tmp_path / "run") == before
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match=r"checkpoints are gone.*drafter\.init="):
        train("train.max_steps=20")


@pytest.mark.parametrize("variant", ["eagle3", "joint", "lora"])
def test_the_best_checkpoint_is_the_finished_drafter(train, variant, tmp_path):
    finished = train(*VARIANTS[variant], "train.max_steps=4")
    checkpoint = open_drafter(tmp_path / f"run/checkpoints/step-{finished.training.best_step:08d}")
    assert_close(checkpoint.network.state_dict(), finished.network.state_dict(), atol=0, rtol=0)
    assert checkpoint.record.model_dump(exclude={"training": "steps"}) == finished.record.model_dump(
        exclude={"training": "steps"}
    )
    assert (checkpoint.adapter is not None) == (variant == "joint")


@pytest.mark.slow
def test_a_checkpoint_of_an_unfinished_run_is_evaluated_and_exported(train, cli, recipe, tmp_path):
    with dying_at(5):
        train()
    checkpoint = tmp_path / "run/checkpoints/step-00000003"
    assert str(checkpoint) in cli("eval", tmp_path / "run").err

    result = cli("eval", checkpoint, "--prompts", tmp_path / "run/data/validation.jsonl", "--json")
    (validated,) = (line for line in metrics(tmp_path / "run") if line["step"] == 3)
    assert json.loads(result.out)["acceptance_length"] == pytest.approx(validated["validation/acceptance_length"])
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    assert sum(trained_on(open_drafter(copy), read_conversations(recipe().data.sources[0].path))) >= 24
    assert cli("export", checkpoint, "--engine", "vllm", "--output", tmp_path / "export").code == 0
