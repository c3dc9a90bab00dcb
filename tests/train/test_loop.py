import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.data.reader import read_conversations
from drafthead.errors import CheckError, InputError
from drafthead.eval.evaluation import evaluate
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.train import checkpoints, job
from drafthead.train import trainer as loop
from drafthead.train.warm_start import plan_run
from support import tiny
from support.runs import (
    VARIANTS,
    Killed,
    assert_same_training,
    contents,
    curve,
    dying_at,
    in_one_launch,
    last_weights,
    metrics,
    on_two_ranks,
    python,
)


@pytest.fixture
def train(recipe, target):
    return lambda *overrides, force=False: job.train(plan_run(recipe(*overrides), target), force)


@pytest.fixture(params=VARIANTS)
def variant(request):
    return VARIANTS[request.param]


def test_resumed_equals_uninterrupted(train, variant, tmp_path):
    whole = train(*variant, f"output={tmp_path / 'whole'}")
    steps = whole.record.training.steps
    assert steps >= 7
    for step in (2, steps - 1):  # before any checkpoint, and within the second epoch
        with dying_at(step):
            train(*variant)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    resumed = train(*variant)
    assert_close(resumed.network.state_dict(), whole.network.state_dict(), atol=0, rtol=0)
    assert_close(last_weights(tmp_path / "run"), last_weights(tmp_path / "whole"), atol=0, rtol=0)
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")
    assert [line["step"] for line in metrics(tmp_path / "run")] == list(range(1, steps + 1))


def test_a_kill_while_saving_resumes_from_the_checkpoint_before(train, tmp_path, monkeypatch):
    write_versioned, train_step, trained = checkpoints.write_versioned, loop.Trainer._train_step, []

    def mortal(path, value):
        if value.get("step") == 6:
            raise Killed
        write_versioned(path, value)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoints, "write_versioned", mortal)
        train()
    (tmp_path / "run/checkpoints/.step-00000006.partial").mkdir()  # as a real kill leaves it
    monkeypatch.setattr(
        loop.Trainer, "_train_step", lambda t, *rest: trained.append(t.position.step) or train_step(t, *rest)
    )
    train()
    assert trained[0] == 4


def test_micro_batches_give_the_gradient_of_one_batch(train, variant, tmp_path):
    train(*variant, f"output={tmp_path / 'whole'}")
    train(*variant, "train.micro_batch_tokens=20")  # the longer documents go in pieces
    assert_same_training(tmp_path / "run", tmp_path / "whole")


def test_two_ranks_equal_one(train, recipe_file, completed, tmp_path):
    """From a fresh folder, with more micro-batches in some steps than there are documents."""
    commands = []
    for name, variant in VARIANTS.items():
        overrides = [*variant, "data.batch_size=7", "train.batch_tokens=70", "train.micro_batch_tokens=20"]
        train(*overrides, f"output={tmp_path / name / 'one'}")
        arguments = ["run", recipe_file, *completed(overrides), f"output={tmp_path / name / 'two'}", "--json"]
        commands.append((arguments, {}))
    for name, said in zip(VARIANTS, in_one_launch(commands), strict=True):
        one, two = tmp_path / name / "one", tmp_path / name / "two"
        assert_same_training(one, two)
        assert json.loads(said.out)["prompts"] == len(read_conversations(two / "data/held_out.jsonl")), name


def test_a_run_begun_on_one_rank_resumes_on_two(train, recipe_file, tmp_path):
    train("train.batch_tokens=20", "train.epochs=1", f"output={tmp_path / 'one'}")  # one document a step
    with dying_at(8):
        train("train.batch_tokens=20", "train.epochs=1")
    done = on_two_ranks(
        "drafthead.train", recipe_file, "train.batch_tokens=20", "train.epochs=1", f"output={tmp_path / 'run'}"
    )
    assert "Resuming after step 6" in done.stderr
    assert_same_training(tmp_path / "one", tmp_path / "run")


def test_accelerate_launch_is_the_same_job(train, recipe_file, tmp_path):
    train()
    launch = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", "-m", "drafthead.train"]
    done = python(*launch, recipe_file, f"output={tmp_path / 'launched'}")
    assert done.returncode == 0, done.stderr
    assert_same_training(tmp_path / "run", tmp_path / "launched")


def scoring(monkeypatch, *accepted):
    """Each validation in turn finds one round that accepts this many."""
    left = iter(accepted)
    monkeypatch.setattr(loop.Trainer, "validation_rounds", lambda _: [[next(left)]])


def test_the_drafter_is_the_best_checkpoint_and_not_the_last(train, tmp_path, monkeypatch):
    scoring(monkeypatch, 1, 3, 2, 0)
    drafter = train("train.max_steps=12")
    assert (drafter.record.training.best_step, drafter.record.training.validation_acceptance_length) == (6, 4)
    best, last = sorted((tmp_path / "run/checkpoints").glob("step-*"))
    assert (best.name, last.name) == ("step-00000006", "step-00000012")
    assert_close(drafter.network.state_dict(), load_file(best / "model.safetensors"), atol=0, rtol=0)


def test_if_the_best_checkpoint_is_deleted_the_latest_takes_its_place(train, tmp_path, monkeypatch):
    scoring(monkeypatch, 3, 1, 1, 0)
    with dying_at(8):
        train("train.max_steps=9")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000003")
    training = train("train.max_steps=9").record.training
    assert (training.best_step, training.validation_acceptance_length) == (6, 2)


def test_a_non_finite_loss_stops_and_keeps_the_last_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda step, *_: 1e-3 if step < 4 else float("inf"))
    with pytest.raises(CheckError, match="not finite at step 5"):
        train()
    assert all(weight.isfinite().all() for weight in last_weights(tmp_path / "run").values())


@pytest.mark.parametrize("change", ["drafter.vocab_size=40", "data.max_new_tokens=9", "generation.temperature=1"])
def test_a_drafter_of_other_settings_is_replaced_only_by_force(train, tmp_path, change):
    first = train()
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match=f"{change.partition('=')[0]}.*--force"):
        train(change)
    assert train().record == first.record
    assert contents(tmp_path / "run") == before
    forced, fresh = train(change, force=True), train(change, f"output={tmp_path / 'fresh'}")
    assert_close(forced.network.state_dict(), fresh.network.state_dict(), atol=0, rtol=0)


def test_eagle_trains_one_step_unless_told_and_each_of_its_settings_counts(train, tmp_path):
    settings = ["train.seed=0", "train.unroll_depth=3", "train.feature_noise=0", "train.regression_weight=0"]
    for i, setting in enumerate(settings):
        train("drafter.method=eagle", "train.max_steps=1", setting, f"output={tmp_path / str(i)}")
    lines = [metrics(tmp_path / str(i))[0] for i in range(4)]
    assert ["loss/depth_3" in line for line in lines] == [False, True, False, False]
    assert all("validation/depth_3" in line for line in lines)
    assert len({line["loss"] for line in lines}) == 4


def test_a_bfloat16_target_leaves_weights_and_moments_in_float32(recipe, variant, tmp_path):
    plan = plan_run(recipe(*variant, "target.dtype=bfloat16", "train.precision=bfloat16"))
    assert plan.target.whole().model.dtype == torch.bfloat16
    with dying_at(5):
        job.train(plan)
    job.train(plan)
    files = list((tmp_path / "run/checkpoints").glob("step-*/*.safetensors"))
    assert {tensor.dtype for file in files for tensor in load_file(file).values()} == {torch.float32, torch.int64}


def test_overfitted_on_one_sample_the_export_decodes_it_almost_perfectly(train, target, method, tmp_path):
    source = tiny.write_jsonl(tmp_path / "one.jsonl", tiny.prompts(1, seed=3))
    overrides = ["train.max_steps=80", "train.learning_rate=0.01", "train.save_every=80", "data.max_new_tokens=13"]
    # With its noise and so few steps, EAGLE-1 would end where rounding decides a draft.
    overrides += ["train.unroll_depth=3", "train.feature_noise=0", "train.max_steps=160"] * (method == "eagle")
    export_drafter(train(f"drafter.method={method}", f"data.sources=[{source}]", *overrides), "vllm", tmp_path / "out")
    found = evaluate(open_drafter(tmp_path / "out"), target, read_conversations(source), max_new_tokens=13, decode=True)
    assert (found.tokens, found.acceptance_length) == (12, 4)
