"""Compiling parts of a model."""

import json
from functools import partial

import pytest
import torch

from drafthead.errors import InputError
from drafthead.models.parts import compiled
from drafthead.train import job
from drafthead.train.warm_start import plan_run
from support.cuda import NEEDS_GPU, on_gpu
from support.runs import assert_same_training, metrics


@pytest.mark.slow
def test_compiled_training_equals_plain_training_and_compiles_no_batch_anew(recipe, target, tmp_path, monkeypatch):
    """It goes through the compiler's tracing and autograd. Generating code would need a C++ compiler."""
    graphs = []
    backend = torch._dynamo.lookup_backend("aot_eager")
    counting = partial(torch.compile, backend=lambda *inputs: graphs.append(1) or backend(*inputs))
    monkeypatch.setattr(torch, "compile", counting)
    for name, flag in [("plain", "false"), ("compiled", "true")]:
        trained = job.train(plan_run(recipe(f"train.compile={flag}", f"output={tmp_path / name}"), target))
    assert_same_training(tmp_path / "plain", tmp_path / "compiled")
    assert trained.training.steps >= 7
    assert 6 <= len(graphs) <= 12  # six parts, some of them in two forms


def test_a_first_batch_of_as_many_rows_as_columns_is_not_compiled_apart(monkeypatch):
    graphs = []
    layer = torch.nn.Linear(8, 8)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph))
    project = compiled(lambda states: layer(states))
    for rows in (8, 11, 5):
        project(torch.ones(rows, 8))
    assert len(graphs) == 1


def test_a_missing_compiler_is_explained(monkeypatch):
    def broken(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    with pytest.raises(InputError, match=r"(?s)No working C\+\+ compiler.*train\.compile=false"):
        compiled(lambda states: states + 1)(torch.ones(2))


@pytest.mark.gpu
@NEEDS_GPU
def test_a_compiled_run_on_a_gpu_learns_as_on_the_cpu(cli, recipe_file, tmp_path):
    """The recipe's own two held-out prompts give too few rounds to tell a drafter that has learnt."""
    run = ["run", recipe_file, "data.held_out_samples=40", "eval.trees=[]", "--json"]
    on_cpu = json.loads(cli(*run, f"output={tmp_path / 'cpu'}").out)["acceptance_length"]
    overrides = f"output={tmp_path / 'gpu'}", "train.precision=auto", "target.dtype=float32", "train.compile=true"
    done = on_gpu("drafthead", *run, *overrides)
    assert done.returncode == 0, done.stderr
    assert on_cpu > 1.1
    assert json.loads(done.stdout)["acceptance_length"] == pytest.approx(on_cpu, rel=0.05)
    losses = [[line["loss"] for line in metrics(tmp_path / name)] for name in ("gpu", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)
