"""Before its first step, an EAGLE-3 copies from its context and predicts the target linearly."""

import pytest
import torch
from transformers import LlamaConfig

from drafthead.configs.methods import LOOKUP_ROPE
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.eval.acceptance.replay import rank_table
from drafthead.models.batch import Document
from drafthead.models.drafters.eagle_config import lookup_layer
from drafthead.models.drafters.induction_init import Lookup
from drafthead.models.drafters.registry import build, configure
from drafthead.models.drafters.regression import Regression, ridge_regression
from drafthead.models.target.model import Target
from support import tiny, twins


def fitted(target, documents, batch_of=twins.batch_of, **settings):
    torch.manual_seed(0)
    drafter = build(configure(DrafterSettings(**settings), target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    drafter.initialize(target.teacher.weight, batch_of(target, drafter, documents))
    drafter.fit(target.teacher.weight, lambda depth: iter([batch_of(target, drafter, documents, depth)]))
    return drafter


def wide_target(**overrides):
    model = tiny.random_model(hidden_size=384, head_dim=64, num_attention_heads=6, **overrides)
    return Target(model, tiny.tokenizer(), "tiny")


def random_texts(count, length):
    generator = torch.Generator().manual_seed(0)
    return [torch.randperm(384, generator=generator)[:length].tolist() for _ in range(count)]


@torch.no_grad()
def drawn_codes(drafter, batch):
    """Return what the three kinds of head draw at depth 1, and a function that gives the codes of tokens."""
    attention = drafter.self_attn
    lookup = Lookup(attention)
    heads = []
    with attention.o_proj.register_forward_pre_hook(lambda _, inputs: heads.append(inputs[0])):
        drafter.unroll(batch)
    values = attention.v_proj.weight.unflatten(0, (-1, attention.head_size))[..., : lookup.hidden_size]
    group_size = attention.q_proj.out_features // attention.k_proj.out_features
    encoder = values[[team.induction // group_size for team in lookup.teams]].transpose(0, 1).flatten(0, 1)
    return lookup.drawn(heads[0]).chunk(3, dim=1), lambda tokens: drafter.normed_embedding(tokens) @ encoder.T


def similarity(first, second):
    return torch.cosine_similarity(first, second).mean()


@pytest.mark.slow
@pytest.mark.parametrize("num_key_value_heads", [1, 2, 3, 6])
def test_the_heads_draw_what_followed_a_distant_match_the_newest_token_and_the_one_before(num_key_value_heads):
    target = wide_target(num_key_value_heads=num_key_value_heads)
    with torch.no_grad():
        target.embedding.add_(target.embedding.std())  # real embeddings share a large part
    texts = random_texts(44, length=60)
    drafter = fitted(target, [Document.of_reply(text[:10], text[10:]) for text in texts[4:]])
    filler = [383] * 300
    repeated = [Document.of_reply([*text, *filler, *text[:4]], text[4:]) for text in texts[:4]]
    batch = twins.batch_of(target, drafter, repeated)
    (induction, newest, previous), code_of = drawn_codes(drafter, batch)
    assert similarity(induction, code_of(batch.labels[:, 0])) > 0.85
    assert similarity(newest, code_of(batch.next_tokens[batch.anchors])) > 0.85
    assert similarity(previous, code_of(batch.tokens[batch.anchors])) > 0.7


def batch_of_a_sure_target(target, drafter, documents, *depth):
    """Return a batch whose final states point at the next token, while the taps know nothing of it."""
    batch = twins.batch_of(target, drafter, documents, *depth)
    batch.features.final.copy_(target.teacher.weight[batch.next_tokens])
    return batch


@pytest.mark.slow
def test_without_a_step_it_proposes_the_copy_of_a_text_that_it_has_never_seen():
    target = wide_target()
    copies = [Document.of_reply([*text, *text[:4]], text[4:]) for text in random_texts(44, length=60)]
    drafter = fitted(target, copies[4:], batch_of_a_sure_target)
    ranks = rank_table(drafter, batch_of_a_sure_target(target, drafter, copies[:4]))
    assert (ranks[:, 0] == 0).float().mean() > 0.8


@pytest.mark.slow
def test_the_self_heads_need_no_constant_in_the_embedding():
    target = wide_target(vocab_size=4096)
    generator = torch.Generator().manual_seed(0)
    texts = torch.randint(4096, (44, 60), generator=generator).tolist()
    documents = [Document.of_reply(text[:10], text[10:]) for text in texts]
    drafter = fitted(target, documents[4:])
    batch = twins.batch_of(target, drafter, documents[:4])
    (_, newest, _), code_of = drawn_codes(drafter, batch)
    assert similarity(newest, code_of(batch.next_tokens[batch.anchors])) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("norms", [[], ["fc_norm", "norm_output"], ["norm_before_fc", "norm_before_residual"]])
def test_a_fitted_drafter_predicts_new_replies_without_a_step(target, norms):
    drafter = fitted(target, twins.documents(target, 40), norms=norms)
    batch = twins.batch_of(target, drafter, twins.documents(target, 8, seed=8))
    assert (rank_table(drafter, batch)[:, 0] == 0).float().mean() > 0.5


def test_a_layer_that_is_too_small_is_not_fitted():
    target = Target(tiny.random_model(num_attention_heads=2, num_key_value_heads=1), tiny.tokenizer(), "tiny")
    assert build(configure(DrafterSettings(), target.identity, target.layer_config)).fitting_tokens == 0


@pytest.mark.parametrize(
    ("target", "head_size"),
    [
        ({"hidden_size": 576, "num_attention_heads": 9}, 128),
        ({"hidden_size": 2048, "num_attention_heads": 32}, 64),
        ({"hidden_size": 512, "num_attention_heads": 8, "layer_types": ["full_attention", "sliding_attention"]}, 64),
        ({"hidden_size": 1024, "num_attention_heads": 4}, 256),
    ],
)
def test_only_a_small_target_with_one_kind_of_layer_gets_wider_heads(target, head_size):
    layer = lookup_layer(LlamaConfig(num_hidden_layers=2, **target))
    assert (layer["head_dim"], layer["rope_parameters"]) == (head_size, LOOKUP_ROPE)


def test_a_regression_in_batches_is_that_of_all_rows():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(50, 6, generator=generator)
    weight = torch.randn(3, 6, generator=generator)
    regression = Regression(6, 3, inputs.device)
    for rows in inputs.split(16):
        regression.add(rows, rows @ weight.T)
    torch.testing.assert_close(regression.solve(ridge=0), weight, atol=1e-4, rtol=0)
    torch.testing.assert_close(regression.solve(ridge=0.5), ridge_regression(inputs, inputs @ weight.T, ridge=0.5))
