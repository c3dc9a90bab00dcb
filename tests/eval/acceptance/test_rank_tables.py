"""One table of a reply gives the rounds of every chain and tree, also where a shallower round is another pass."""

from itertools import chain

import pytest
import torch

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.eval.acceptance.rank_tables import Depths, tabulate, walk_chain, walk_tree
from drafthead.eval.acceptance.replay import walk
from drafthead.eval.decoding import decode
from drafthead.eval.references import Turn
from drafthead.models.decoding.tree import Tree
from support import twins

GREEDY = GenerationSettings()
SAMPLING = GenerationSettings(temperature=1.2, top_k=5)
ALL_DEPTHS = Depths(chains=[1, 2, 3], trees=[2])
block_drafters = pytest.mark.parametrize("any_drafter", ["dflash", "dflash2", "dspark"], indirect=True)


def table_of(target, drafter, request, reply, depths, sampling=None):
    turn = Turn(prompt_index=0, number=1, task="", style="", question="", request=request, reply=reply)
    features = target.features(torch.tensor(request.prompt + reply), drafter.config.taps)
    return tabulate(target, drafter, turn, features, depths, sampling)


def decoded(target, drafter, request, tree, settings=GREEDY):
    """Return the reply, and the drafts that each round accepted."""
    first, *rounds = decode(target, drafter, request, tree, settings)
    return list(chain(first, *rounds)), [len(emitted) - 1 for emitted in rounds]


def requests(target, count, length=12):
    return [Request(prompt, length) for prompt in twins.encoded(target, count, seed=11)]


def requests_until_any(target, findings):
    """Yield six requests, and more until a finding is true. What a drafter has learnt varies with the CPU."""
    for number, request in enumerate(requests(target, 60)):
        if number >= 6 and any(findings):
            return
        yield request


@pytest.fixture
def sensitive(any_drafter):
    """A block drafter that sees little but its own block, so that the block's size changes many drafts."""
    visibility = tuple(layer._replace(window=4) for layer in any_drafter.config.visibility)
    any_drafter.config = any_drafter.config.model_copy(update={"visibility": visibility})
    with torch.no_grad():
        for layer in any_drafter.layers:
            layer.self_attn.k_norm.weight.mul_(0.2)  # it has learnt to look past the masks
    return any_drafter


@block_drafters
@pytest.mark.parametrize("settings", [GREEDY, SAMPLING], ids=["greedy", "sampled"])
def test_each_depth_of_a_block_is_replayed_as_it_is_decoded(target, sensitive, settings):
    is_wrong_if_sliced = []
    for request in requests_until_any(target, is_wrong_if_sliced):
        (plain,) = LocalGenerator(target, settings).write([request])
        reply, rounds = decoded(target, sensitive, request, Tree.chain(1), settings)
        assert reply == plain.tokens
        table = table_of(target, sensitive, request, reply, ALL_DEPTHS)
        assert walk_chain([table], 1)[0].rounds == rounds
        assert (reply, walk_chain([table], 3)[0].rounds) == decoded(target, sensitive, request, Tree.chain(3), settings)
        is_wrong_if_sliced.append(walk([min(hits, 1) for hits in table.leading_hits[3]]) != rounds)
    assert any(is_wrong_if_sliced)


@block_drafters
def test_a_shallow_tree_is_replayed_from_a_block_of_its_own_depth(target, sensitive):
    tree = Tree.of([[0], [1], [2], [0, 0], [0, 1], [1, 0]])
    is_wrong_if_sliced = []
    for request in requests_until_any(target, is_wrong_if_sliced):
        reply, rounds = decoded(target, sensitive, request, tree)
        table = table_of(target, sensitive, request, reply, Depths(trees=[2, 3]))
        assert walk_tree([table], tree)[0].rounds == rounds
        is_wrong_if_sliced.append(walk(list(map(tree.accepts, table.ranks[3]))) != rounds)
    assert any(is_wrong_if_sliced)


@pytest.mark.parametrize("sampling", [None, SAMPLING], ids=["greedy drafts", "sampled drafts"])
def test_a_depths_rounds_do_not_depend_on_what_else_is_scored(target, any_drafter, sampling):
    for request in requests(target, 2):
        reply = twins.greedy(target, request.prompt, request.max_new_tokens)
        together = table_of(target, any_drafter, request, reply, ALL_DEPTHS, sampling)
        alone = table_of(target, any_drafter, request, reply, Depths(chains=[1]), sampling)
        assert alone.leading_hits == {1: together.leading_hits[1]}


def test_only_a_drafter_whose_depths_interact_is_unrolled_more_than_once(target, any_drafter):
    unroll = any_drafter.unroll
    depths = []
    any_drafter.unroll = lambda batch: depths.append(batch.depth) or unroll(batch)
    table_of(target, any_drafter, Request([5, 6], 4), [7, 8, 9, 10], ALL_DEPTHS)
    assert depths == ([1, 2, 3] if any_drafter.config.depths_interact else [3])


@block_drafters
@pytest.mark.parametrize("sampled_drafts", [False, True])
def test_the_last_rounds_of_a_reply_draft_the_whole_block(target, any_drafter, sampled_drafts):
    propose = any_drafter.propose
    depths = []
    any_drafter.propose = lambda state, tree, choose: depths.append(tree.depth) or propose(state, tree, choose)
    (request,) = requests(target, 1, length=3)
    rounds = decode(target, any_drafter, request, Tree.chain(3), SAMPLING, sampled_drafts=sampled_drafts)
    assert len(list(chain(*rounds))) == 3
    assert depths == [3]
