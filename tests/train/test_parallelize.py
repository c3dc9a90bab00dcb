"""Sharded, spread and quantised targets, and recomputed activations, on real CPU processes."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from drafthead.data.context import build_context
from drafthead.errors import InputError
from drafthead.models.causal_lm import layers_of
from drafthead.train import job, parallelize
from drafthead.train.plan.meta_run import Machine, MetaRun
from drafthead.train.warm_start import plan_run
from support import tiny
from support.hybrids import HYBRIDS
from support.runs import VARIANTS, last_weights, on_two_ranks


@pytest.fixture
def train(recipe):
    """Return a function that trains with a target of its own, as the shared one is never freed or sharded."""
    return lambda *overrides: job.train(plan_run(recipe(*overrides)))


@pytest.mark.slow
def test_each_rank_holds_half_of_the_layers_and_waits_beyond_the_launchers_limit(tmp_path):
    """Bloom, Gemma 2 and the hybrids take padded or single passes, of which the two ranks need unequal numbers."""
    sliding = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    kinds = {
        "llama": {},
        "gemma3_text": sliding,
        "qwen3_moe": {"moe_intermediate_size": 16},
        "gemma2": sliding,
        "bloom": {"head_dim": ...},
        "phi3": {"rope_parameters": longrope, "original_max_position_embeddings": 16},
    }
    kinds |= dict([HYBRIDS["delta"], HYBRIDS["compressed"]])
    folders = [tiny.save(tiny.random_model(kind, **sizes), tmp_path / kind) for kind, sizes in kinds.items()]
    comparisons = json.loads(on_two_ranks("support.sharded", *folders).stdout)
    for kind, comparison in zip(kinds, comparisons, strict=True):
        is_padded = kind in ("gemma2", "bloom", "qwen3_5_text")
        assert comparison["packed"] != (is_padded or kind == "deepseek_v4"), kind
        assert comparison["rows"] == (75 if is_padded else 74), kind  # hardly any is padding
        assert comparison["share"] == pytest.approx(0.5, abs=1e-3), kind  # a few rows are odd
        assert comparison["error"] < 1e-5, kind


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3", "dflash2", "draft_model", "joint"])
def test_activation_checkpointing_keeps_less_and_changes_nothing(train, tmp_path, name):
    def count_saved_values(checkpointing):
        sizes = []

        def record(tensor):
            sizes.append(tensor.numel())
            return tensor

        overrides = [*VARIANTS[name], "train.max_steps=3", f"train.activation_checkpointing={checkpointing}"]
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            train(*overrides, f"output={tmp_path / str(checkpointing)}")
        return sum(sizes)

    assert count_saved_values(checkpointing=True) < 0.6 * count_saved_values(checkpointing=False)
    assert_close(last_weights(tmp_path / "True"), last_weights(tmp_path / "False"))


@pytest.mark.slow
@pytest.mark.parametrize("offloaded", ["model.layers", "model.layers.1 model.embed_tokens lm_head"])
def test_a_device_map_that_offloads_gives_the_same_drafter(recipe, deep_folder, tmp_path, offloaded):
    parts = [
        "model.embed_tokens",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
        *(f"model.layers.{i}" for i in range(8)),
    ]
    places = {part: "disk" if part.startswith(tuple(offloaded.split())) else "cpu" for part in parts}
    common = [f"target.model={deep_folder}", "data.max_samples=6", "data.max_new_tokens=6", "train.max_steps=2"]
    context = plan_run(recipe(*common, f"target.device_map={json.dumps(places)}"))
    assert next(layers_of("", context.target.whole().model)[1].parameters()).is_meta
    spread = job.train(context)
    plain = job.train(plan_run(recipe(*common, f"output={tmp_path / 'plain'}")))
    assert spread.record.target == plain.record.target
    assert_close(spread.network.state_dict(), plain.network.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_quantised_target_is_trained_on_and_evaluated_as_such(cli, recipe_file, tmp_path, bits):
    pytest.importorskip("bitsandbytes")
    model = tiny.save(tiny.learnt_model(steps=40, hidden_size=64, intermediate_size=128, head_dim=16), tmp_path / "m")
    arguments = [recipe_file, f"target.model={model}", "data.max_samples=8", f"output={tmp_path / 'run'}"]
    first = cli("run", *arguments, f"target.quantization={bits}", "--json")
    assert first.code == 0, first.err
    again = json.loads(cli("eval", tmp_path / "run", "--json").out)
    assert again["acceptance_length"] == json.loads(first.out)["acceptance_length"]
    assert "target.quantization" in cli("run", *arguments).err


@pytest.mark.parametrize(
    "overrides",
    [["train.fsdp=true", "target.quantization=4bit"], ["train.fsdp=true", "drafter.method=medusa", "train.joint={}"]],
)
def test_what_cannot_be_sharded_is_refused_with_the_recipe(recipe, overrides):
    with pytest.raises(InputError, match=r"train\.fsdp"):
        build_context(recipe(*overrides))


@pytest.mark.parametrize("overrides", [VARIANTS["joint"], VARIANTS["lora"]])
def test_a_drafter_that_is_trained_with_an_adapter_is_not_sharded(recipe, overrides):
    with pytest.raises(InputError, match=r"Unset train\.shard_drafter"):
        build_context(recipe(*overrides, "train.shard_drafter=true"))


def test_a_run_shards_its_drafter_unasked_only_if_memory_is_short(recipe, target, monkeypatch):
    def shards(memory, *overrides):
        context = plan_run(recipe("drafter.method=dflash", "drafter.layers=5", "export.engines=[]", *overrides), target)
        outline = replace(MetaRun.of(context.recipe, context.target.files, Machine.here()), num_devices=8)
        outline = replace(outline, machine=outline.machine._replace(memory=memory))
        with monkeypatch.context() as patch:
            patch.setattr(MetaRun, "of", lambda *_: outline)
            patch.setattr(parallelize, "ranks", SimpleNamespace(count=lambda: 8, gather=list))
            return parallelize.should_shard_drafter(context, runs_target=False)

    assert not shards(1e10)
    assert shards(1e6)
    assert not shards(1e6, "train.shard_drafter=false")
