"""What the block drafters have beyond the contract: their shapes, their first weights and their own heads."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import Qwen3Config

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.data.context import build_context
from drafthead.errors import InputError
from drafthead.models.drafters.block_config import Visibility
from drafthead.models.drafters.registry import build, configure, network_class, parse_config
from drafthead.train.loss import Objective
from drafthead.train.target import TrainingTarget
from drafthead.train.warm_start import continued_drafter, recipe_for_start
from support.random_drafter import random_drafter
from support.twins import batch_of, documents, unrolled_logits

QWEN3_8B = {"hidden_size": 4096, "num_hidden_layers": 36, "vocab_size": 151936, "eos_token_id": 151645}


def architecture(method="dflash", target=None, **keys):
    settings = DrafterSettings(method=method, **keys)
    return network_class(method).architecture(settings, Qwen3Config(**QWEN3_8B | (target or {})))


def initialized(target, method, **keys):
    torch.manual_seed(0)
    drafter = build(configure(DrafterSettings(method=method, **keys), target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    batch = batch_of(target, drafter, documents(target, 2))
    drafter.initialize(target.teacher.weight, batch)
    return drafter, batch


def test_an_8b_target_gets_the_published_shape():
    fields = architecture("dspark")
    assert fields["visibility"] == (Visibility(),) * 5
    assert fields["taps"] == (2, 10, 18, 26, 34)  # the published 1, 9, 17, 25 and 33 name the layers before these
    assert fields["markov_rank"] == 256


def test_a_small_target_gets_a_small_drafter():
    fields = architecture("dflash2", {"hidden_size": 576, "num_hidden_layers": 30})
    assert len(fields["visibility"]) == 2
    assert fields["taps"] == (2, 15, 27)
    assert fields["selector_rank"] == 128


@pytest.mark.parametrize("num_target_layers", range(1, 12))
def test_the_default_taps_are_distinct_layers_of_any_target(num_target_layers):
    taps = architecture(target={"num_hidden_layers": num_target_layers})["taps"]
    assert list(taps) == sorted(set(taps) & set(range(num_target_layers)))


@pytest.mark.parametrize(("stop_tokens", "expected"), [(7, 7), ([7, 9], 9), (None, 0), ([], 0)])
def test_the_mask_is_a_token_that_ends_a_text(stop_tokens, expected):
    assert architecture(target={"eos_token_id": stop_tokens})["mask_token_id"] == expected


def test_plain_rope_drops_the_targets_scaling():
    target = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}}
    assert architecture(target=target)["layer"]["rope_parameters"]["factor"] == 2
    plain = architecture(target=target, plain_rope=True)["layer"]["rope_parameters"]
    assert plain == {"rope_type": "default", "rope_theta": 5e5}


@pytest.mark.parametrize(
    ("method", "keys", "num_tokens"),
    [("dflash", {}, 384), ("dflash2", {}, 384), ("dspark", {}, 384), ("dspark", {"reduced_head": True}, 32)],
)
def test_every_token_that_can_be_drafted_is_taught(target, method, keys, num_tokens):
    """With the target's head and a smaller loss vocabulary, untaught tokens took nearly every draft."""
    settings = DrafterSettings(method=method, vocab_size=32, **keys)
    config = configure(settings, target.identity, target.layer_config)
    assert config.draft_vocab_size == num_tokens
    assert config.loss_vocab_size(settings) == num_tokens
    assert set(settings.method_settings.traits) == set(config.shape.traits)


def test_a_mask_token_must_be_one_of_the_targets():
    assert architecture(mask_token_id=0)["mask_token_id"] == 0
    with pytest.raises(InputError, match="mask_token_id is 151936, and the target has 151936 tokens"):
        architecture(mask_token_id=151936)


@pytest.mark.parametrize("method", ["dflash", "dflash2", "dspark"])
def test_a_config_keeps_its_recipe_keys_when_stored(target, method):
    keys = {"layers": 3, "window": 9, "causal": True, "anchors": 5, "depth_weighting": "decay", "taps": [0, 3]}
    config = configure(DrafterSettings(method=method, **keys), target.identity, target.layer_config)
    assert parse_config(config.model_dump(mode="json")) == config
    assert config.recipe_settings().items() >= keys.items()


@pytest.mark.parametrize("method", ["dflash2", "dspark"])
@torch.no_grad()
def test_the_added_parts_start_by_changing_nothing(target, method):
    drafter, batch = initialized(target, method)
    plain, _ = initialized(target, "dflash")
    plain.config = plain.config.model_copy(update={"sample_from_anchor": drafter.config.sample_from_anchor})
    plain.load_state_dict({name: drafter.state_dict()[name] for name in plain.state_dict()})
    best, expected = (unrolled_logits(each, batch).topk(16) for each in (drafter, plain))
    assert_close(best.values, expected.values)
    assert torch.equal(best.indices, expected.indices)


@torch.no_grad()
def test_a_causal_block_is_drafted_alike_at_every_size(target):
    drafter, deep = initialized(target, "dflash2", causal=True)
    shallow = batch_of(target, drafter, documents(target, 2), depth=2)
    assert not drafter.config.depths_interact
    assert_close(drafter.unroll(shallow), drafter.unroll(deep)[:, :2], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("any_drafter", ["dflash2"], indirect=True)
@torch.no_grad()
def test_the_selector_drafts_only_candidates_and_reorders_them(target, any_drafter):
    batch = batch_of(target, any_drafter, documents(target, 4))
    states = any_drafter.unroll(batch)[:, 2]
    alone = any_drafter.logits(states, 2)
    selected = any_drafter.logits(states, 2, batch.previous_tokens[:, 2])
    assert torch.equal(selected.isfinite(), alone >= alone.topk(16).values[:, -1:])
    assert not torch.equal(selected.argmax(-1), alone.argmax(-1))


def test_dpace_weighs_a_depth_by_the_acceptance_that_hangs_on_it(target):
    drafter, _ = initialized(target, "dflash")
    label_probs = torch.tensor([[1.0, 0.0, 0.5], [0.0, 1.0, 1.0]])
    valid = torch.tensor([[True, True, True], [True, True, False]])
    assert_close(drafter.prediction_weights(label_probs, valid), torch.tensor([[1.875, 0.875, 0.375], [1, 0.5, 0]]))


@torch.no_grad()
def test_a_new_drafters_slots_read_the_newest_rows_most(target):
    drafter, _ = initialized(target, "dspark")
    (document,) = documents(target, 1, max_new_tokens=30)
    batch = batch_of(target, drafter, [document])
    batch = batch.select_anchors([len(batch.anchors) - 1])
    (anchor,) = batch.anchor_rows
    rows = torch.arange(len(batch.tokens))[:, None]

    def change_without(row):
        features = batch.features.map(lambda states: states.where(rows != row, 0))
        return (drafter.unroll(replace(batch, features=features)) - drafter.unroll(batch))[0, 0].norm()

    older = torch.stack([change_without(row) for row in range(anchor - 3)])
    assert change_without(anchor) > 2 * older.median()


def test_a_target_that_scales_its_logits_gets_drafts_of_the_same_sharpness(target):
    """Engines sample from the drafter's logits as they are, so training must not scale them."""
    plain, batch = initialized(target, "dspark")
    scaled, _ = initialized(target, "dspark")
    scaled.initialize(target.teacher.weight / 8, batch)
    assert_close(scaled.norm.weight, plain.norm.weight / 8)
    teacher = replace(target.teacher, scale=1 / 8)
    settings = TrainSettings(precision="float32", teacher_temperature=1)
    assert Objective(scaled, TrainingTarget(data=None), teacher, scaled.vocabulary, settings).logit_scale == 1


def test_a_warm_start_may_go_deeper(target, recipe):
    start, _ = initialized(target, "dspark", depth=3)
    deeper = recipe_for_start(recipe("drafter.depth=7"), start)
    assert continued_drafter(start, deeper.drafter, None, target).config.block_size == 7


@pytest.mark.parametrize("scale", [1 / 8, 2, 48])
def test_a_warm_start_keeps_a_scaled_copy_of_the_embedding(target, scale):
    start = random_drafter("dflash", target, switches=("own_embedding",)).network
    start.own_embedding.copy_(scale * target.embedding)
    continued = continued_drafter(start, DrafterSettings(method="dflash", depth=3), None, target)
    assert torch.equal(continued.own_embedding, scale * target.embedding)


def test_the_recipe_shows_how_many_tokens_are_taught(target, recipe):
    given = build_context(recipe("drafter.method=dflash"), target)
    assert "taught all 384 tokens, so drafter.vocab_size has no effect" in given.note
    unset = recipe("drafter.method=dflash", "drafter.vocab_size=null")
    assert unset.sized_for(hidden_size=4096, vocab_size=151936).drafter.vocab_size == 151936
