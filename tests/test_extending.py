"""A method and an engine that are defined wholly in the tests go through every command, with no edit to the source."""

import json

import pytest
import torch
from torch.testing import assert_close

from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.export.opening import open_drafter
from drafthead.train import job
from drafthead.train.warm_start import plan_run
from support import tiny, twins
from support.runs import assert_same_training, dying_at, metrics, on_two_ranks
from support.toy_engine import toy_engine
from support.toy_method import NAME, ToyDrafter, toy_method

TOY = [f"drafter.method={NAME}", "drafter.anchors=8", "train.learning_rate=0.01", "train.save_every=20"]


@pytest.fixture(scope="module", autouse=True)
def toys():
    with toy_method(), toy_engine(NAME):  # the method reads two taps
        yield


@pytest.fixture(scope="module")
def toy_run(recipe_file, tmp_path_factory):
    """The folder of a whole run of the toy method, exported for the toy engine."""
    output = tmp_path_factory.mktemp("toy")
    export = ["export.engines=[toy]", "export.toy.slots=5", "export.toy.depth=2"]
    run(load_recipe(recipe_file, [*TOY, *export, "data.max_samples=80", "eval.limit=6", f"output={output}"]))
    return output


def as_json(result):
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_a_toy_method_trains_and_is_exported_for_a_toy_engine(cli, toy_run):
    drafter = open_drafter(toy_run)
    assert isinstance(drafter.network, ToyDrafter)
    assert drafter.network.config.anchors == drafter.training.settings["drafter.anchors"] == 8
    assert drafter.training.validation_acceptance_length > 1.3

    export = toy_run / "export/toy"
    assert open_drafter(export).fingerprint == drafter.fingerprint
    assert "--slots 5" in (export / "README.md").read_text()
    checked = cli("check", export, "--engine", "toy")
    assert checked.code == 0, checked.out + checked.err


def test_a_saved_recipe_marks_the_defaults_of_a_toy_methods_own_keys(recipe, target, tmp_path):
    job.train(plan_run(recipe(f"drafter.method={NAME}", "train.max_steps=1", "export.engines=[]"), target))
    saved = load_recipe(tmp_path / "run/recipe.yaml")
    assert saved.value("drafter.anchors") == 6
    assert not saved.as_given().is_given("drafter.anchors")
    assert load_recipe(tmp_path / "run/recipe.yaml", ["drafter.anchors=6"]).as_given().is_given("drafter.anchors")


@pytest.mark.slow
def test_the_trainer_samples_its_anchors_and_weighs_its_depths(recipe, tmp_path, monkeypatch):
    anchors_by_document = []
    unroll = ToyDrafter.unroll

    def counting_unroll(drafter, batch):
        if torch.is_grad_enabled():
            anchors_by_document.extend(span.anchors.stop - span.anchors.start for span in batch.spans)
        return unroll(drafter, batch)

    monkeypatch.setattr(ToyDrafter, "unroll", counting_unroll)
    short = [*TOY, "drafter.anchors=3", "train.max_steps=3", "eval.limit=2", "export.engines=[]"]
    run(recipe(*short, f"output={tmp_path / 'whole'}"))
    run(recipe(*short, "train.micro_batch_tokens=16", f"output={tmp_path / 'cut'}"))
    assert max(anchors_by_document) == 3

    whole = metrics(tmp_path / "whole")[:3]
    cut = metrics(tmp_path / "cut")[:3]
    assert_close([step["loss"] for step in cut], [step["loss"] for step in whole], atol=1e-4, rtol=1e-4)
    weights = torch.exp(-torch.arange(3) / 2)
    losses = torch.tensor([whole[0][f"loss/depth_{depth}"] for depth in (1, 2, 3)])
    assert whole[0]["loss"] == pytest.approx(float(losses @ weights / weights.sum()), rel=1e-4)


@pytest.mark.slow
def test_a_toy_method_resumed_on_two_ranks_in_micro_batches_trains_as_on_one(recipe, recipe_file, target, tmp_path):
    overrides = [f"drafter.method={NAME}", "drafter.anchors=8", "train.batch_tokens=70", "export.engines=[]"]
    job.train(plan_run(recipe(*overrides, f"output={tmp_path / 'one'}"), target))
    with dying_at(5):
        job.train(plan_run(recipe(*overrides), target))
    pieces = "train.micro_batch_tokens=8"  # so that a document's sampled anchors take two passes
    result = on_two_ranks("support.toy_training", recipe_file, *overrides, pieces, f"output={tmp_path / 'run'}")
    assert "Resuming after step 3" in result.stderr
    assert_same_training(tmp_path / "one", tmp_path / "run")


def test_a_toy_method_is_continued_with_other_anchors_and_another_vocabulary(recipe, toy_run, target, tmp_path):
    standstill = [f"drafter.init={toy_run}", "train.max_steps=1", "train.learning_rate=1e-12", "export.engines=[]"]
    assert plan_run(recipe(*standstill), target).recipe.drafter.method_settings.anchors == 8

    changes = ["drafter.anchors=3", "drafter.rebuild_vocabulary=true", "drafter.vocab_size=60"]
    continued = job.train(plan_run(recipe(*standstill, *changes), target)).network
    assert continued.config.max_anchors == 3
    start = open_drafter(toy_run).network
    old_ids = start.draft_ids(continued.vocabulary)
    is_kept = old_ids >= 0
    assert is_kept.sum() > 8
    tokens = start.vocabulary
    assert_close(continued.logit_bias(tokens).codes, start.logit_bias(tokens).codes)
    assert_close(continued.logit_bias(tokens).table[is_kept], start.logit_bias(tokens).table[old_ids[is_kept]])


def test_a_toy_method_is_planned_with_its_sampled_anchors(cli, recipe_file, toy_run, tmp_path):
    def plan(anchors):
        overrides = [*TOY, f"drafter.anchors={anchors}", "export.engines=[toy]", f"output={tmp_path}"]
        return as_json(cli("plan", recipe_file, *overrides, "--json"))

    few = plan(anchors=2)
    many = plan(anchors=99)
    assert few["parameters"]["drafter"] == sum(map(torch.numel, open_drafter(toy_run).network.parameters()))
    assert {name: engine["serves"] for name, engine in few["engines"].items()} == {
        "vllm": False,
        "nxdi": False,
        "sglang": False,
        "toy": True,
    }
    assert few["stages"]["training"]["flops"] < many["stages"]["training"]["flops"]


@pytest.mark.slow
def test_a_toy_methods_replay_equals_its_decoding(cli, toy_run):
    options = ["--limit", 6, "--max-new-tokens", 12, "--accelerator", "H100", "--json"]
    replayed = as_json(cli("eval", toy_run, *options))
    decoded = as_json(cli("eval", toy_run, *options, "--decode"))
    assert replayed["acceptance_length"] > 1
    assert decoded["per_depth"] == replayed["per_depth"]


def test_a_toy_method_generates_the_targets_own_text(cli, toy_run, target):
    (prompt,) = tiny.prompts(1, seed=5)
    (tokens,) = twins.encoded(target, 1, seed=5)
    expected = target.tokenizer.decode(twins.greedy(target, tokens, 12), skip_special_tokens=True)
    assert cli("generate", toy_run, prompt, "--max-new-tokens", 12).out.strip() == expected.strip()


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["H100", "Trainium2", "local"])
def test_a_method_is_evaluated_for_hardware_whose_engine_does_not_serve_it(cli, toy_run, hardware):
    options = ["--limit", 2, "--max-new-tokens", 8, "--temperature", 1, "--drafts", "sampled"]
    evaluation = as_json(cli("eval", toy_run, *options, "--accelerator", hardware, "--json"))
    assert evaluation["method"] == NAME
    assert len(evaluation["by_depth"]) == 3  # a block cannot draft beyond its size
    assert evaluation["speedup"]["per_token"] > 0
