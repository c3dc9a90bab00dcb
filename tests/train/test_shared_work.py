"""Work that is dealt out to the ranks or done beside the steps, and what must not change a gradient."""

import threading

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.configs.sections.train import TrainSettings
from drafthead.errors import CheckError
from drafthead.models import ranks
from drafthead.models.batch import Batch
from drafthead.train import checkpoints, job, optimizer
from drafthead.train.dataloader import Source, prefetched
from drafthead.train.loss import Objective
from drafthead.train.optimizer import Optimizer, deal_matrices, muon_flops
from drafthead.train.warm_start import plan_run
from support import twins
from support.runs import at_step, last_weights, metrics

EAGLE3_ONLY = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


@pytest.fixture
def train(recipe, target):
    return lambda *overrides: job.train(plan_run(recipe(*overrides), target))


def test_a_loss_scale_scales_every_gradient_alike_over_several_micro_batches(target, drafter):
    objective = Objective(drafter, Source(None), target.teacher, drafter.vocabulary, TrainSettings(precision="float32"))
    batches = [twins.batch_of(target, drafter, twins.documents(target, 2, seed)) for seed in (1, 2, 3)]

    def gradients(scale):
        drafter.zero_grad()
        for batch in batches:
            (scale * objective(batch, torch.ones(4))[0]).backward()
        return [weight.grad / scale for weight in drafter.parameters()]

    assert_close(gradients(1024), gradients(1), atol=0, rtol=0)


def test_the_launchers_settings_change_nothing(train, tmp_path, monkeypatch):
    overrides = "train.micro_batch_tokens=40", "train.max_steps=3"
    train(*overrides, f"output={tmp_path / 'plain'}")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    train(*overrides)
    assert_close(last_weights(tmp_path / "run"), last_weights(tmp_path / "plain"), atol=0, rtol=0)
    assert metrics(tmp_path / "run")[0]["gradient_norm"] == metrics(tmp_path / "plain")[0]["gradient_norm"]


def test_on_eight_ranks_none_orthogonalises_more_than_one_matrix_of_an_8b_drafter():
    shapes = [(4096, 12288), (4096, 8192), (1024, 8192), (1024, 8192), (4096, 4096), *[(14336, 4096)] * 3]
    assert sorted(deal_matrices(shapes, 8)) == list(range(8))
    owners = deal_matrices(shapes, 2)
    first = sum(muon_flops(shape) for shape, owner in zip(shapes, owners, strict=True) if owner == 0)
    assert first / sum(map(muon_flops, shapes)) == pytest.approx(0.5, abs=0.06)


@EAGLE3_ONLY
def test_a_rank_orthogonalises_only_what_it_sends(drafter, monkeypatch):
    done, owners = [], []
    for weight in drafter.parameters():
        weight.grad = torch.ones_like(weight)
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr(optimizer, "orthogonalized", lambda matrix: done.append(matrix) or matrix)
    monkeypatch.setattr(torch.distributed, "broadcast", lambda _, owner: owners.append(owner))
    Optimizer(drafter, [], TrainSettings(optimizer="muon")).step()
    assert len(owners) == 8
    assert 0 < len(done) == owners.count(0) < 8


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(train, tmp_path, monkeypatch):
    overrides = "train.max_steps=5", "train.keep_checkpoints=2"
    train(*overrides, f"output={tmp_path / 'plain'}")
    later_step, write = threading.Event(), checkpoints.write_tensors

    def write_later(*arguments):
        assert later_step.wait(60), "training waits for the checkpoint"
        write(*arguments)

    monkeypatch.setattr(checkpoints, "write_tensors", write_later)
    with at_step(5, later_step.set):
        train(*overrides)
    for file in ("model.safetensors", "optimizer.safetensors"):
        saved = (load_file(tmp_path / name / "checkpoints/step-00000003" / file) for name in ("run", "plain"))
        assert_close(*saved, atol=0, rtol=0)


def test_live_features_that_are_not_finite_name_their_document(recipe):
    plan = plan_run(recipe("data.features=live"))
    weight = plan.target.whole().model.model.layers[1].mlp.up_proj.weight
    with at_step(2, lambda: weight.fill_(torch.inf)), pytest.raises(CheckError, match=r"states are not finite.*begins"):
        job.train(plan)


@EAGLE3_ONLY
def test_only_the_callers_thread_gives_the_device_work(target, drafter, monkeypatch):
    """Metal aborts the process when two threads do. The meta device stands in for it."""
    batch, to, threads = twins.batch_of(target, drafter, twins.documents(target, 2)), Batch.to, {}

    def note(doing, result):
        threads.setdefault(doing, set()).add(threading.current_thread())
        return result

    monkeypatch.setattr(Batch, "to", lambda *arguments: note("uploading", to(*arguments)))
    batches = list(prefetched(lambda _: note("reading", batch), range(3), torch.device("meta")))
    assert [own.tokens.is_meta for own in batches] == [True] * 3
    assert threads["uploading"] == {threading.current_thread()}
    assert not threads["reading"] & threads["uploading"]
