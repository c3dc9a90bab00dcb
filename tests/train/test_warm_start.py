"""Continuing a drafter that exists."""

import pytest
import torch
from torch.testing import assert_close

from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.train import job
from drafthead.train.warm_start import plan_run
from support import twins
from support.methods import every_method
from support.random_drafter import random_drafter
from support.runs import metrics

STANDSTILL = ["train.max_steps=1", "train.learning_rate=1e-12"]  # a training that changes no weight


@pytest.fixture
def train_from(train, target):
    """Return a function that continues the drafter in a folder, and returns the new network."""

    def continue_drafter(start, *overrides):
        network = train(f"drafter.init={start}", *overrides).network
        return network.tie_to_target(target.embedding, target.teacher.weight)

    return continue_drafter


def logits(network, target):
    (document,) = twins.documents(target, 1, seed=3)
    return twins.chain_logits(network, target, document.tokens.tolist(), int(document.supervised.int().argmax()))


@pytest.mark.parametrize("part", ["drafter", "export/vllm"])
@every_method
def test_it_starts_as_the_drafter_that_it_continues(train_from, finished_run, drafter, target, part):
    continued = train_from(finished_run / part, *STANDSTILL, "data.seed=1", "drafter.vocab_size=20")
    assert continued.config.method == drafter.config.method
    assert torch.equal(continued.vocabulary, drafter.vocabulary)
    assert_close(logits(continued, target), logits(drafter, target), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_it_trains_on_from_a_lower_loss_than_a_new_one(train, train_from, whole_run, tmp_path):
    start = whole_run("drafter.method=eagle3")
    before = open_drafter(start).network
    assert not torch.equal(train_from(start).mlp.up_proj.weight, before.mlp.up_proj.weight)
    train("train.max_steps=1", f"output={tmp_path / 'new'}")
    assert metrics(tmp_path / "run")[0]["loss"] < 0.7 * metrics(tmp_path / "new")[0]["loss"]


@pytest.mark.parametrize("method", ["eagle3", "medusa"], indirect=True)
@pytest.mark.parametrize("size", [12, 60])
def test_a_rebuilt_token_map_carries_over_the_rows_that_survive(train_from, finished_run, drafter, target, size):
    rebuilt = train_from(finished_run, *STANDSTILL, "drafter.rebuild_vocabulary=true", f"drafter.vocab_size={size}")
    old_rows = drafter.draft_ids(rebuilt.vocabulary)
    kept = old_rows >= 0
    assert len(rebuilt.vocabulary) == size
    assert kept.sum() > 8
    expected = logits(drafter, target)[..., old_rows[kept]]
    assert_close(logits(rebuilt, target)[..., kept], expected, atol=1e-3, rtol=1e-3)
    assert rebuilt.head(0)[~kept].any(1).all()


@pytest.mark.parametrize(
    ("method", "override", "message"),
    [
        ("eagle3", "drafter.method=medusa", "drafter.method is medusa"),
        ("eagle3", "drafter.norms=[fc_norm]", "drafter.norms"),
        ("medusa", "drafter.depth=4", "only to depth 3"),
        ("eagle", "drafter.rebuild_vocabulary=true", "no token map"),
        ("eagle3", "train.lora={}", "takes no train.lora"),
    ],
    indirect=["method"],
)
def test_what_contradicts_the_start_is_refused(train_from, finished_run, override, message):
    with pytest.raises(InputError, match=message):
        train_from(finished_run, override)


@pytest.mark.slow
def test_frozen_copies_of_the_targets_tensors_are_borrowed_again(recipe, deep_run, deep_target):
    start = deep_run("eagle") / "export/nxdi"
    context = plan_run(recipe(f"target.model={deep_target.identity.model}", f"drafter.init={start}", *STANDSTILL))
    network = job.train(context).network
    assert {"own_head", "own_embedding"} == set(open_drafter(start).network.config.switches)
    assert network.config.switches == ()
    assert network.config.borrows_head


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_an_embedding_that_sglang_would_replace_is_refused_before_training(recipe, target, tmp_path, method):
    start = random_drafter(method, target, taps=(1, 2, 3), switches=("own_embedding",))

    def plan_for(engine):
        start.save(tmp_path / "start")
        return plan_run(recipe(f"drafter.init={tmp_path / 'start'}", f"export.engines=[{engine}]"), target)

    assert plan_for("sglang").recipe.export.engines == ["sglang"]  # a true copy is dropped
    start.network.own_embedding.mul_(8)
    assert plan_for("vllm").recipe.export.engines == ["vllm"]
    with pytest.raises(InputError, match=r"this one has another.*export.engines=\[vllm\]"):
        plan_for("sglang")


def test_another_targets_drafter_and_the_runs_own_are_refused(train_from, deep_run, tmp_path):
    with pytest.raises(InputError, match="another model"):
        train_from(deep_run("eagle3"))
    with pytest.raises(InputError, match="ANOTHER_FOLDER"):
        train_from(tmp_path / "run/drafter")


def test_a_training_is_kept_if_it_names_its_start_by_an_earlier_fingerprint(train, whole_run, monkeypatch):
    overrides = [f"drafter.init={whole_run('drafter.method=eagle3')}", *STANDSTILL]
    monkeypatch.setattr(TrainedDrafter, "fingerprint", "earlier")
    monkeypatch.setattr(TrainedDrafter, "fingerprints", ["earlier"])
    first = train(*overrides)
    monkeypatch.setattr(TrainedDrafter, "fingerprint", "present")
    monkeypatch.setattr(TrainedDrafter, "fingerprints", ["present", "earlier"])
    assert train(*overrides).training.id == first.training.id
    monkeypatch.setattr(TrainedDrafter, "fingerprints", ["present"])
    with pytest.raises(InputError, match=r"another drafter\.init"):
        train(*overrides)
