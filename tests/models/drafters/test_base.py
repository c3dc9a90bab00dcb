"""The drafter contract: what holds for every method."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from drafthead.configs.sections.train import TrainSettings
from drafthead.eval.decoding import likeliest
from drafthead.models.batch import Document, pack
from drafthead.models.costs.flops import drafter_flops
from drafthead.models.costs.sizes import served_drafter_size
from drafthead.models.costs.text import Text
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import DraftPass
from drafthead.models.drafters.block_config import Visibility
from drafthead.models.drafters.dflash import DFlash
from drafthead.models.drafters.registry import build
from drafthead.train.loss import Objective
from drafthead.train.target import TrainingTarget
from support import toy_method
from support.twins import batch_of, documents, joined, proposed_logits, unrolled_logits

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
TREE = Tree.of([[0], [1], [0, 0], [0, 1], [1, 0], [1, 0, 0]])


def document_in_vocabulary(drafter, first=0):
    """Return a document whose reply of twelve tokens the drafter could propose."""
    return Document.of_reply(range(20, 25), drafter.vocabulary[first : first + 12].tolist())


def assert_unroll_equals_proposals(target, drafter, document):
    batch = batch_of(target, drafter, [document])
    assert batch.valid.all(1).sum() > 3
    tokens = torch.cat([document.tokens, drafter.vocabulary[: batch.depth]])  # a round is whole at a text's end too
    for anchor, valid, logits in zip(batch.anchor_rows, batch.valid, unrolled_logits(drafter, batch), strict=True):
        proposed = proposed_logits(drafter, tokens, batch.features, anchor, batch.depth)
        assert_close(logits[valid], proposed[valid], **CLOSE)


@torch.no_grad()
def test_unroll_equals_step(target, any_drafter):
    two_turns = joined(document_in_vocabulary(any_drafter), document_in_vocabulary(any_drafter, first=14))
    assert_unroll_equals_proposals(target, any_drafter, two_turns)


@pytest.mark.parametrize(
    ("any_drafter", "changes"),
    [
        ("eagle3", {"switches": ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output", "qk_norm")}),
        ("eagle3", {"window": 5}),
        ("eagle3", {"window": 2}),
        ("eagle", {"switches": ("attention_bias", "fc_bias")}),
        ("medusa", {"blocks": 2}),
        ("dflash", {"visibility": (Visibility(window=5, causal=True), Visibility()), "sample_from_anchor": True}),
        ("dflash2", {"visibility": (Visibility(window=3),), "output_multiplier": 2, "final_logit_softcapping": 5}),
        ("dspark", {"switches": ("attention_bias",), "sample_from_anchor": False, "borrows_head": False}),
    ],
    indirect=["any_drafter"],
)
@torch.no_grad()
def test_unroll_equals_step_with_what_imported_drafters_have(target, any_drafter, changes):
    drafter = build(any_drafter.config.model_copy(update=changes))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    assert_unroll_equals_proposals(target, drafter, document_in_vocabulary(drafter, first=14))


@torch.no_grad()
def test_proposing_leaves_the_state_as_it_was(target, any_drafter):
    (document,) = documents(target, 1)
    state = any_drafter.start()
    any_drafter.extend(state, document.tokens, target.features(document.tokens, any_drafter.config.taps))
    logits = []

    def choose(node_logits, count):
        logits.append(node_logits)
        return likeliest(node_logits, count)

    drafts = any_drafter.propose(state, TREE, choose)
    assert len(drafts) == len(TREE)
    assert any_drafter.propose(state, TREE, choose) == drafts
    assert_close(logits[: TREE.depth], logits[TREE.depth :], atol=0, rtol=0)


@pytest.mark.parametrize("depth", [1, 2, 3])
@torch.no_grad()
def test_a_depth_ignores_later_features_and_tokens(target, any_drafter, depth):
    document = Document.of_reply(range(20, 25), range(30, 42))
    anchor = 7
    features = target.features(document.tokens, any_drafter.config.taps)

    def logits(last_feature, last_token):
        """Return the anchor's logits at this depth, with the features and the tokens after these rows changed."""
        positions = torch.arange(len(document))
        tokens = document.tokens.where(positions <= last_token, document.tokens + 50)
        changed = features.map(lambda rows: rows.where(positions[:-1, None] <= last_feature, -rows))
        batch = pack([Document(tokens, document.supervised)], [changed], 3, target.device)
        return unrolled_logits(any_drafter, batch)[batch.anchor_rows.index(anchor), depth - 1]

    untouched = logits(99, 99)
    assert torch.equal(logits(anchor, anchor + depth), untouched)
    assert torch.allclose(logits(anchor - 1, 99), untouched) != any_drafter.config.reads_hidden_states
    method = any_drafter.config.method
    ignores_the_token_before = method == "medusa" or (method == "dflash" and depth > 1)
    assert torch.allclose(logits(99, anchor + depth - 1), untouched) == ignores_the_token_before


@torch.no_grad()
def test_a_depth_is_drafted_alike_however_many_follow_it_unless_the_config_says_otherwise(target, any_drafter):
    """An evaluation then scores all shallower chains from one unroll."""
    samples = [document_in_vocabulary(any_drafter)]
    deep = any_drafter.unroll(batch_of(target, any_drafter, samples, 3))
    shallow = any_drafter.unroll(batch_of(target, any_drafter, samples, 2))
    assert torch.allclose(shallow, deep[:, :2], **CLOSE) != any_drafter.config.depths_interact


@torch.no_grad()
def test_packed_equals_unpacked(target, any_drafter):
    samples = documents(target, 4)
    packed = batch_of(target, any_drafter, samples)
    alone = [batch_of(target, any_drafter, [sample]) for sample in samples]
    assert len(packed.tokens) == sum(len(sample) - 1 for sample in samples)
    assert torch.equal(packed.labels, torch.cat([batch.labels for batch in alone]))
    assert_close(any_drafter.unroll(packed), torch.cat([any_drafter.unroll(batch) for batch in alone]), **CLOSE)


@pytest.mark.parametrize("indices", [[0, 4, 9], [2, 3, 10, 11, 21], [15]])
@torch.no_grad()
def test_any_subset_of_anchors_unrolls_as_it_does_among_all(target, any_drafter, indices):
    samples = [document_in_vocabulary(any_drafter), document_in_vocabulary(any_drafter, first=14)]
    batch = batch_of(target, any_drafter, samples)
    subset = batch.select_anchors(indices)
    assert_close(any_drafter.unroll(subset)[subset.valid], any_drafter.unroll(batch)[indices][subset.valid], **CLOSE)


def test_nothing_of_the_target_is_trained_or_saved(target, any_drafter):
    drafter = any_drafter.tie_to_target(target.embedding, target.teacher.weight)
    addresses = {tensor.data_ptr() for tensor in [*drafter.parameters(), *drafter.state_dict().values()]}
    assert addresses.isdisjoint(weight.data_ptr() for weight in target.model.parameters())
    assert not any(weight.requires_grad for weight in target.model.parameters())


def test_the_flops_that_are_logged_are_those_that_are_done(target, any_drafter):
    drafter = any_drafter
    depth = 1 if drafter.config.spec.starts_from_language_model else 3
    batch = batch_of(target, drafter, [Document.of_reply([5] * 10, [300] * 90)], depth)
    settings = TrainSettings(precision="float32")
    objective = Objective(drafter, TrainingTarget(data=None), target.teacher, drafter.vocabulary, settings)
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        loss, _ = objective(batch, torch.ones(depth + 1))
        torch.autograd.grad(loss, list(drafter.parameters()))
    counts = counter.get_flop_counts()["Global"]
    products = sum(count for name, count in counts.items() if "mm" in str(name) and "bmm" not in str(name))
    text = Text(len(batch.tokens), len(batch.anchors), length=0)  # attention aside
    assert drafter_flops(drafter, depth, *objective.teacher.weight.shape, text) == pytest.approx(products, rel=0.1)


@pytest.mark.parametrize("any_drafter", [toy_method.NAME], indirect=True)
def test_the_teachers_flops_are_counted_at_each_depth_of_sampled_anchors(target, any_drafter):
    batch = batch_of(target, any_drafter, [document_in_vocabulary(any_drafter)]).select_anchors([0, 4, 8])
    text = Text(len(batch.tokens), len(batch.anchors), length=0)

    def flops(teacher_width):
        return drafter_flops(any_drafter, batch.depth, loss_vocab_size=1, teacher_width=teacher_width, text=text)

    assert flops(teacher_width=1) - flops(teacher_width=0) == 2 * len(batch.slot_rows())


def test_a_round_takes_a_pass_for_each_depth_or_one_for_a_block(any_drafter):
    passes = any_drafter.passes(TREE, num_verified=2)
    if any_drafter.config.method == toy_method.NAME:
        assert passes == [DraftPass(depth_index=0, num_tokens=5, num_scored=4)]
    elif isinstance(any_drafter, DFlash):
        num_slots = 3 if any_drafter.config.method == "dspark" else 4
        assert [each._replace(side_steps=()) for each in passes] == [DraftPass(0, num_slots, num_scored=3, num_rows=2)]
    else:
        waits = any_drafter.config.method != "medusa"
        assert passes == [DraftPass(0, 2, 1), DraftPass(1, 2, 2, waits), DraftPass(2, 1, 1, waits)]


@torch.no_grad()
def test_each_pass_can_be_rehearsed_and_runs_the_head(target, any_drafter, monkeypatch):
    features = target.features(torch.tensor([5, 6]), any_drafter.config.taps)
    head = any_drafter.head
    depth_indices = []
    monkeypatch.setattr(any_drafter, "head", lambda index: depth_indices.append(index) or head(index))
    cache = KVCache(32)
    any_drafter.rehearse(DraftPass(0, 1, 1), torch.tensor([[5]]), features, 0, cache)()  # which allots the cache's room
    for draft_pass in any_drafter.passes(Tree.chain(3), num_verified=2):
        tokens = torch.full((2, draft_pass.num_tokens), 5)
        any_drafter.rehearse(draft_pass, tokens, features, 10, cache)()
    assert set(depth_indices) == ({0} if isinstance(any_drafter, DFlash) else {0, 1, 2})


@pytest.mark.parametrize("any_drafter", [toy_method.NAME], indirect=True)
def test_every_layer_counts_in_a_drafters_size(any_drafter):
    size = served_drafter_size(any_drafter, reduced_head=True)
    assert size.layers == 2
    assert size.cached == 2 * 2 * any_drafter.config.hidden_size
