"""Replay gives exactly the rounds of decoding."""

from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.eval.acceptance.replay import NEVER, rank_table, replay, walk
from drafthead.eval.acceptance.statistics import summarize
from drafthead.eval.decoding import decode
from drafthead.models.batch import Document
from drafthead.models.decoding.tree import Tree
from support import twins

GREEDY = GenerationSettings()


def make_all_logits_equal(drafter):
    """Make the drafter always propose its first token."""
    drafter.logits = lambda states, *_: states.new_zeros(len(states), len(drafter.vocabulary))


@pytest.mark.parametrize(
    "settings",
    [GREEDY, pytest.param(GenerationSettings(temperature=0.8, top_k=5), marks=pytest.mark.slow)],
    ids=["greedy", "sampled"],
)
@pytest.mark.parametrize("depth", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_replay_equals_decoding_round_for_round(target, any_drafter, depth, settings):
    prompts = twins.encoded(target, 40 if depth > 1 else 15, seed=11)  # it takes many to see every length of a round
    requests = [Request(prompt, 14 + i % 5) for i, prompt in enumerate(prompts)]
    replies = LocalGenerator(target, settings).write(requests)
    documents = [Document.of_reply(ask.prompt, reply.tokens) for ask, reply in zip(requests, replies, strict=True)]
    replayed = replay(any_drafter, twins.batch_of(target, any_drafter, documents, depth))
    decoded = [list(decode(target, any_drafter, request, Tree.chain(depth), settings))[1:] for request in requests]
    assert replayed == [[len(emitted) - 1 for emitted in rounds] for rounds in decoded]
    assert {accepted for rounds in replayed for accepted in rounds} == set(range(depth + 1))


def test_a_replayed_tree_equals_a_decoded_one(target, any_drafter):
    tree = Tree.of([[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 1, 0], [1, 0, 1]])
    for prompt in twins.encoded(target, 8, seed=13):
        first, *rounds = decode(target, any_drafter, Request(prompt, 14), tree, GREEDY)
        document = Document.of_reply(prompt, list(chain(first, *rounds)))
        ranks = rank_table(any_drafter, twins.batch_of(target, any_drafter, [document]))
        assert walk([tree.accepts(row) for row in ranks.tolist()]) == [len(emitted) - 1 for emitted in rounds]


@pytest.mark.parametrize("max_new_tokens", [1, 2, 20])
def test_speculative_output_equals_plain_greedy_output(target, any_drafter, max_new_tokens):
    for prompt in twins.encoded(target, 8, seed=12):
        rounds = decode(target, any_drafter, Request(prompt, max_new_tokens), Tree.chain(3), GREEDY)
        assert [token for emitted in rounds for token in emitted] == twins.greedy(target, prompt, max_new_tokens)


@pytest.mark.parametrize("any_drafter", ["eagle3", "medusa"], indirect=True)
def test_a_token_outside_the_draft_vocabulary_is_a_miss(target, any_drafter):
    inside = int(any_drafter.vocabulary[0])
    outside = 383
    assert outside not in any_drafter.vocabulary
    batch = twins.batch_of(target, any_drafter, [Document.of_reply([5], [inside, outside, inside])])
    assert (rank_table(any_drafter, batch) == NEVER).tolist() == [[True, True, True], [False, True, True]]


@pytest.mark.parametrize("any_drafter", ["dflash2"], indirect=True)
@torch.no_grad()
def test_a_token_outside_the_candidates_has_no_rank(target, any_drafter):
    any_drafter.config = any_drafter.config.model_copy(update={"selector_top_k": 2})
    batch = twins.batch_of(target, any_drafter, [Document.of_reply([5], [7, 0, 1, 2, 3, 4])], depth=1)
    is_ruled_out = twins.unrolled_logits(any_drafter, batch).gather(2, batch.labels[..., None]).isneginf()
    assert is_ruled_out.any()
    assert (rank_table(any_drafter, batch) == NEVER).tolist() == is_ruled_out[..., 0].tolist()


@torch.no_grad()
def test_ties_rank_as_argmax_breaks_them(target, any_drafter):
    make_all_logits_equal(any_drafter)
    batch = twins.batch_of(target, any_drafter, [Document.of_reply([5], any_drafter.vocabulary[[0, 2, 0, 1]].tolist())])
    assert rank_table(any_drafter, batch)[:, 0].tolist() == [2, 0, 1]


def test_each_reply_of_a_document_is_walked_on_its_own(target, any_drafter):
    reply = [int(any_drafter.vocabulary[0])] * 3
    document = Document(torch.tensor([5, *reply, 5, *reply]), torch.tensor([False, True, True, True] * 2))
    make_all_logits_equal(any_drafter)
    assert replay(any_drafter, twins.batch_of(target, any_drafter, [document])) == [[1, 1]]


def test_a_useless_drafter_scores_one_and_a_perfect_one_depth_plus_one():
    assert summarize([walk([0] * 12)], 3).acceptance_length == 1
    assert summarize([walk([3] * 9 + [3, 2, 1])], 3).acceptance_length == 4


def test_the_walk_skips_the_anchors_inside_a_round():
    assert walk([2, 3, 3, 0, 1, 3, 2, 1]) == [2, 0, 1, 1]


def test_figures_pool_the_rounds_of_all_prompts():
    summary = summarize([[0, 2, 1, 0], [3], []], 3)
    assert (summary.acceptance_length, summary.rounds, summary.tokens, summary.prompts) == (11 / 5, 5, 11, 3)
    assert summary.per_depth == [3 / 5, 2 / 5, 1 / 5]
    assert summary.per_depth_conditional == [3 / 5, 2 / 3, 1 / 2]


def test_the_interval_resamples_prompts_and_not_rounds():
    low, high = summarize([[0] * 50, [2] * 50] * 50, 2).ci95
    assert (low, high) == pytest.approx((2 - 1.96 / 10, 2 + 1.96 / 10), abs=0.03)


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), max_size=30), st.integers(1, 4))
def test_the_walk_equals_an_engine_that_checks_one_draft_at_a_time(right, depth):
    """`right[t][k]` says whether the draft at depth k + 1 from anchor t is the written token."""
    emitted = 0
    rounds = []
    while emitted < len(right):
        anchor = emitted
        accepted = 0
        while accepted < depth and right[anchor][accepted] and emitted < len(right) - 1:
            accepted += 1
            emitted += 1
        emitted += 1
        rounds.append(accepted)
    walked = walk([[*hits[:depth], False].index(False) for hits in right])
    assert walked == rounds
    assert sum(walked) + len(walked) == len(right)
