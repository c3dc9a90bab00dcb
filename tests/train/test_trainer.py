"""The loop gives one result however it is resumed or cut up, and keeps the best checkpoint."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.data.prepare import prepare_data
from drafthead.data.reader import read_conversations
from drafthead.errors import CheckError
from drafthead.eval.evaluation import evaluate
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.linear_init import MLP_INPUT_RMS
from drafthead.models.drafters.registry import build
from drafthead.progress import SILENT
from drafthead.train import job
from drafthead.train.checkpoints import Checkpoints
from drafthead.train.tracking import Tracking
from drafthead.train.trainer import Trainer
from drafthead.train.warm_start import plan_run
from support import tiny
from support.methods import LIKE_DSPARK
from support.runs import (
    VARIANTS,
    assert_same_training,
    at_step,
    curve,
    dying_at,
    fake_validation,
    last_weights,
    metrics,
)


@pytest.fixture(params=[name for name in VARIANTS if name not in LIKE_DSPARK])
def variant(request):
    return VARIANTS[request.param]


@pytest.fixture
def finished_trainers(monkeypatch):
    """Return a list that collects each trainer that trains to the end."""
    trainers = []
    run = Trainer.run

    def run_and_collect(trainer, progress):
        position = run(trainer, progress)
        trainers.append(trainer)
        return position

    monkeypatch.setattr(Trainer, "run", run_and_collect)
    return trainers


def fake_validations(monkeypatch, accepted):
    """Make each validation in turn find a single round, which accepts that many drafts."""
    remaining = iter(accepted)
    fake_validation(monkeypatch, lambda _: [next(remaining)])


@pytest.mark.slow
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


@pytest.mark.slow
def test_micro_batches_give_the_gradient_of_one_batch(train, variant, tmp_path):
    train(*variant, f"output={tmp_path / 'whole'}")
    train(*variant, "train.micro_batch_tokens=20")  # the longer documents go in pieces
    assert_same_training(tmp_path / "run", tmp_path / "whole")


def test_the_drafter_is_the_best_checkpoint_and_not_the_last(train, tmp_path, monkeypatch):
    fake_validations(monkeypatch, accepted=[1, 3, 2, 0])
    drafter = train("train.max_steps=12")
    assert drafter.record.training.best_step == 6
    assert drafter.record.training.validation_acceptance_length == 4
    best, last = sorted((tmp_path / "run/checkpoints").glob("step-*"))
    assert (best.name, last.name) == ("step-00000006", "step-00000012")
    assert_close(drafter.network.state_dict(), load_file(best / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.slow
def test_if_the_best_checkpoint_is_deleted_the_latest_takes_its_place(train, tmp_path, monkeypatch):
    fake_validations(monkeypatch, accepted=[3, 1, 1, 0])
    with dying_at(8):
        train("train.max_steps=9")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000003")
    training = train("train.max_steps=9").record.training
    assert training.best_step == 6
    assert training.validation_acceptance_length == 2


def test_a_non_finite_loss_stops_and_keeps_the_last_checkpoint(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "drafthead.train.schedule.Schedule.learning_rate", lambda _, step: 1e-3 if step < 4 else float("inf")
    )
    with pytest.raises(CheckError, match="not finite at step 5"):
        train()
    assert all(weight.isfinite().all() for weight in last_weights(tmp_path / "run").values())


def test_live_features_that_are_not_finite_name_their_document(recipe):
    context = plan_run(recipe("data.features=live"))
    weight = context.target.whole().model.model.layers[1].mlp.up_proj.weight
    with at_step(2, lambda: weight.fill_(torch.inf)), pytest.raises(CheckError, match=r"states are not finite.*begins"):
        job.train(context)


@pytest.mark.slow
def test_eagle_trains_one_step_unless_told_and_each_of_its_settings_counts(train, tmp_path):
    settings = ["train.seed=0", "train.unroll_depth=3", "train.feature_noise=0", "train.regression_weight=0"]
    first_lines = []
    for number, setting in enumerate(settings):
        train("drafter.method=eagle", "train.max_steps=1", setting, f"output={tmp_path / str(number)}")
        first_lines.append(metrics(tmp_path / str(number))[0])
    assert ["loss/depth_3" in line for line in first_lines] == [False, True, False, False]
    assert all("validation/depth_3" in line for line in first_lines)
    assert len({line["loss"] for line in first_lines}) == 4


@pytest.mark.slow
def test_a_bfloat16_target_leaves_weights_and_moments_in_float32(recipe, variant, tmp_path):
    context = plan_run(recipe(*variant, "target.dtype=bfloat16", "train.precision=bfloat16"))
    assert context.target.whole().model.dtype == torch.bfloat16
    with dying_at(5):
        job.train(context)
    job.train(context)
    dtypes = set()
    for file in (tmp_path / "run/checkpoints").glob("step-*/*.safetensors"):
        dtypes |= {tensor.dtype for tensor in load_file(file).values()}
    assert dtypes == {torch.float32, torch.int64}


@pytest.mark.slow
def test_resumed_on_a_bfloat16_target_norms_move_and_rotary_frequencies_are_exact(recipe, finished_trainers):
    context = plan_run(recipe("target.dtype=bfloat16", "train.precision=bfloat16", "train.learning_rate=1e-4"))
    with dying_at(5):
        job.train(context)
    job.train(context)
    (resumed,) = finished_trainers
    frequencies = build(resumed.drafter.config).self_attn.rotary.inv_freq
    assert frequencies.dtype == torch.float32
    assert_close(resumed.drafter.self_attn.rotary.inv_freq, frequencies, atol=0, rtol=0)
    assert {value.dtype for state in resumed.optimizer.state.values() for value in state.values()} == {torch.float32}
    norm = resumed.drafter.post_attention_layernorm.weight
    assert (norm != MLP_INPUT_RMS).all()
    assert (norm.bfloat16() == MLP_INPUT_RMS).all()  # so in bfloat16 it would never have moved


@pytest.mark.parametrize("overrides", [["drafter.method=eagle"], ["drafter.method=medusa", "train.joint={rank: 4}"]])
def test_the_optimiser_holds_no_weight_of_the_target(train, target, finished_trainers, overrides):
    target_addresses = {weight.data_ptr() for weight in target.model.parameters()}
    train(*overrides, "train.max_steps=1")
    weights = [weight for group in finished_trainers[0].optimizer.param_groups for weight in group["params"]]
    assert weights
    assert all(weight.requires_grad for weight in weights)
    assert target_addresses.isdisjoint(weight.data_ptr() for weight in weights)


@pytest.mark.slow
def test_overfitted_on_one_sample_the_export_decodes_it_almost_perfectly(train, target, method, tmp_path):
    source = tiny.write_jsonl(tmp_path / "one.jsonl", tiny.prompts(1, seed=3))
    overrides = ["train.max_steps=80", "train.learning_rate=0.01", "train.save_every=80", "data.max_new_tokens=13"]
    if method == "eagle":  # with its noise and so few steps, it would end where rounding decides a draft
        overrides += ["train.unroll_depth=3", "train.feature_noise=0", "train.max_steps=160"]
    drafter = train(f"drafter.method={method}", f"data.sources=[{source}]", *overrides)
    export_drafter(drafter, "vllm", tmp_path / "out")
    exported = open_drafter(tmp_path / "out")
    evaluation = evaluate(exported, target, read_conversations(source), max_new_tokens=13, decode=True)
    assert evaluation.tokens == 12
    assert evaluation.acceptance_length == 4


@pytest.mark.parametrize("method", ["eagle3", "medusa"], indirect=True)
def test_the_accuracy_and_the_validation_loss_are_those_of_the_weights(recipe, target, method, tmp_path):
    """The last step trains on all the documents that the one before was validated on, with the same weights."""
    settings = ["train.max_steps=30", "train.save_every=29", "train.keep_checkpoints=2", "train.batch_tokens=9999"]
    settings.append("drafter.vocab_size=16")  # so that some tokens are missed
    context = plan_run(recipe(f"drafter.method={method}", "data.max_samples=8", *settings), target)
    data = prepare_data(context)
    checkpoints = Checkpoints(tmp_path / "run/checkpoints")
    checkpoints.begin({})
    with Tracking(context.recipe) as tracking:
        job.fit(context, replace(data, validation=data.train), checkpoints, tracking, SILENT)
    first, second = metrics(tmp_path / "run")[-2:]
    assert first["validation/loss"] == pytest.approx(second["loss"], rel=1e-4)
    scores = [line["validation/acceptance_length"] for line in (first, second)]
    assert second["validation/best_acceptance_length"] == max(scores)

    drafter = open_drafter(checkpoints.saved()[0])
    drafter.attach(target)
    batch = data.train.batch(range(8), depth=3)
    states = drafter.network.unroll(batch)
    for index in range(3):
        logits = drafter.network.logits(states[:, index], index, batch.previous_tokens[:, index])
        is_hit = drafter.network.vocabulary[logits.argmax(-1)] == batch.next_tokens[batch.depth_rows[:, index]]
        assert second[f"accuracy/depth_{index + 1}"] == pytest.approx(
            float(is_hit[batch.valid[:, index]].float().mean())
        )
    assert 0 < second["accuracy/depth_1"] < 1
