import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.errors import CheckError, InputError
from drafthead.eval.decoding import decode, require_decodable
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree, tree_inputs
from drafthead.models.drafters.registry import build, configure
from drafthead.models.target.model import Target, load_target
from support import tiny, twins
from support.families import FAMILIES, NO_GROUPS


def wrap(model):
    return Target(model, tiny.tokenizer(), "tiny")


@pytest.mark.parametrize("family", FAMILIES)
def test_any_family_gives_its_own_states_logits_and_text(family):
    target = wrap(tiny.random_model(family, initializer_range=0.2, **FAMILIES[family]))
    tokens = torch.arange(5, 25)
    expected = target.model(tokens[None, :-1], output_hidden_states=True)
    features = target.features(tokens, taps=[0, 2])
    assert list(features.taps) == [0, 2]
    assert_close(features.states(), [expected.hidden_states[i][0] for i in (-1, 0, 2)])
    assert_close(target.teacher.logits(features.final), expected.logits[0])

    requests = [Request(prompt, 8) for prompt in twins.encoded(target, 3, seed=1)]
    plain = [twins.greedy(target, request.prompt, 8) for request in requests]
    assert [reply.tokens for reply in LocalGenerator(target, GenerationSettings()).write(requests)] == plain
    drafter = build(configure(DrafterSettings(), target.identity, target.layer_config)).tie_to_target(
        target.embedding, target.teacher.weight
    )
    drafter.initialize(target.teacher.weight, twins.batch_of(target, drafter, twins.documents(target, 2)))
    assert all(weight.isfinite().all() for weight in drafter.parameters())
    rounds = decode(target, drafter, requests[0], Tree.chain(3), GenerationSettings())
    assert [token for emitted in rounds for token in emitted] == plain[0]

    tree, cache = Tree.of([[0], [1], [0, 0], [1, 0], [1, 0, 0]]), KVCache()
    if family == "llama4_text":  # its attention is chunked
        with pytest.raises(InputError, match="cannot follow a tree"):
            require_decodable(target, drafter, tree)
        return
    require_decodable(target, drafter, tree)
    target.run(tokens[None, :14], cache=cache)
    attention_mask = torch.cat([torch.ones(6, 14, dtype=torch.bool), tree.ancestors], dim=1)
    nodes = target.run(tokens[None, 14:], (), cache, *tree_inputs(target.model, attention_mask)).final[0]
    assert_close(nodes[[0, 2, 4, 5]], target.run(tokens[None, attention_mask[-1]]).final[0, 14:], atol=1e-4, rtol=1e-4)


def test_eagle3_takes_the_engines_default_taps_and_eagle_the_targets_rope():
    target = wrap(tiny.random_model(num_hidden_layers=30, **FAMILIES["llama"]))
    assert configure(DrafterSettings(), target.identity, target.layer_config).taps == (2, 15, 27)
    drafter = build(configure(DrafterSettings(method="eagle"), target.identity, target.layer_config))
    assert drafter.config.layer["rope_parameters"] == target.config.rope_parameters
    assert_close(drafter.self_attn.rotary.inv_freq, target.model.model.rotary_emb.inv_freq)


def test_a_head_narrower_than_the_layers_is_refused():
    with pytest.raises(InputError, match="differ in width"):
        wrap(tiny.random_model("opt", word_embed_proj_dim=24, ffn_dim=96, intermediate_size=..., **NO_GROUPS))


def test_a_head_that_the_teacher_cannot_rebuild_stops_the_run():
    model = tiny.random_model()
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 1.01)
    with pytest.raises(CheckError, match="wrong teacher"):
        wrap(model)


@pytest.mark.parametrize(("family", "message"), [("bert", "encoder"), ("mamba", "no attention layer")])
def test_an_architecture_that_cannot_work_is_named(family, message):
    with pytest.raises(InputError, match=message):
        wrap(tiny.random_model(family, initializer_range=0.2, **NO_GROUPS))


@pytest.mark.parametrize(("family", "message"), [("rwkv", "no attention layer"), ("minimax", "cache of its own kind")])
def test_a_model_whose_state_cannot_be_run_is_refused_by_its_config(tmp_path, family, message):
    AutoConfig.for_model(family, num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        load_target(TargetSettings(model=str(tmp_path)))


def test_a_non_finite_feature_names_the_sample_and_the_cure():
    target = wrap(tiny.random_model())
    tokens = torch.tensor(target.tokenizer.encode(" ban den fin"))
    target.embedding[tokens[1]] = torch.inf
    with pytest.raises(CheckError, match=r"ban den fin.*target.dtype"):
        target.features(tokens, taps=[])


def test_a_model_with_missing_weights_is_refused(tmp_path):
    with pytest.raises(InputError, match="no weights for lm_head"):
        load_target(TargetSettings(model=str(tiny.save(tiny.random_model().model, tmp_path))))


def test_identity_tells_itself_from_a_fine_tune_and_from_another_model():
    own = wrap(tiny.random_model()).identity
    assert own.compare(wrap(tiny.random_model().bfloat16()).identity) is None
    tuned = tiny.random_model()
    tuned.model.layers[1].self_attn.q_proj.weight.data += 0.001
    assert "acceptance may be lower" in own.compare(wrap(tuned).identity)
    for other, message in [({"seed": 1}, "unrelated"), ({"num_hidden_layers": 3}, "num_layers 3, not 4")]:
        with pytest.raises(InputError, match=message):
            own.compare(wrap(tiny.random_model(**other)).identity)
    retokenized = tiny.tokenizer()
    retokenized.add_tokens(["<new>"])
    with pytest.raises(InputError, match="tokenizer"):
        own.compare(Target(tiny.random_model(), retokenized, "other").identity)
