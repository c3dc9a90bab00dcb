"""What holds for every method."""

import pytest
import torch
from torch.testing import assert_close

from drafthead.models.batch import Document, pack
from drafthead.models.drafters.registry import build
from support.twins import batch_of, documents, stepped_states


@torch.no_grad()
def test_unroll_equals_step(target, drafter):
    first, second = documents(target, 2)
    two_turns = Document(torch.cat([first.tokens, second.tokens]), torch.cat([first.supervised, second.supervised]))
    batch = batch_of(target, drafter, [two_turns])
    assert batch.valid.all(1).sum() > 3
    for anchor, valid, unrolled in zip(batch.anchors.tolist(), batch.valid, drafter.unroll(batch), strict=True):
        stepped = stepped_states(drafter, two_turns.tokens, batch.features, anchor, int(valid.sum()))
        assert_close(unrolled[valid], stepped, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", [1, 2, 3])
@torch.no_grad()
def test_a_depth_ignores_later_features_and_tokens(target, drafter, depth):
    document, anchor = Document.of_reply(range(20, 25), range(30, 42)), 7
    features = target.features(document.tokens, drafter.config.taps)

    def state(last_feature, last_token):
        tokens = document.tokens + 50 * (torch.arange(len(document)) > last_token)
        changed = features.map(lambda rows: rows.where(torch.arange(len(rows))[:, None] <= last_feature, -rows))
        batch = pack([Document(tokens, document.supervised)], [changed], 3, target.device)
        return drafter.unroll(batch)[batch.anchors == anchor][0, depth - 1]

    untouched = state(99, 99)
    assert torch.equal(state(anchor, anchor + depth), untouched)
    assert torch.allclose(state(anchor - 1, 99), untouched) == (drafter.config.method == "draft_model")
    assert torch.allclose(state(99, anchor + depth - 1), untouched) == (drafter.config.method == "medusa")


@torch.no_grad()
def test_packed_equals_unpacked(target, drafter):
    samples = documents(target, 4)
    packed = batch_of(target, drafter, samples)
    alone = [batch_of(target, drafter, [sample]) for sample in samples]
    assert len(packed.tokens) == sum(len(sample) - 1 for sample in samples)
    assert torch.equal(packed.labels, torch.cat([batch.labels for batch in alone]))
    assert_close(drafter.unroll(packed), torch.cat([drafter.unroll(batch) for batch in alone]), atol=1e-4, rtol=1e-4)


def test_nothing_of_the_target_is_trained_or_saved(target, drafter):
    own = {tensor.data_ptr() for tensor in [*drafter.parameters(), *drafter.state_dict().values()]}
    assert own.isdisjoint(weight.data_ptr() for weight in target.model.parameters())
    assert not any(weight.requires_grad for weight in target.model.parameters())


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("eagle3", {"switches": ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output", "qk_norm")}),
        ("eagle3", {"window": 5}),
        ("eagle3", {"window": 2}),
        ("eagle", {"switches": ("attention_bias", "fc_bias")}),
        ("medusa", {"blocks": 2}),
    ],
    indirect=["method"],
)
@torch.no_grad()
def test_unroll_equals_step_with_what_imported_drafters_have(target, drafter, changes):
    drafter = build(drafter.config.model_copy(update=changes)).tie_to_target(target.embedding, target.teacher.weight)
    document = Document.of_reply(range(20, 25), range(30, 42))
    batch = batch_of(target, drafter, [document])
    for anchor, unrolled in zip(batch.anchors[:8].tolist(), drafter.unroll(batch), strict=False):
        assert_close(
            unrolled, stepped_states(drafter, document.tokens, batch.features, anchor, 3), atol=1e-4, rtol=1e-4
        )
