"""The search for a tree, and that replaying a tree equals decoding with it."""

import json
from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.errors import InputError
from drafthead.eval.acceptance.replay import NEVER, rank_table, walk
from drafthead.eval.acceptance.tree_search import best_packed_tree, best_tree, count_paths
from drafthead.eval.decoding import decode, require_decodable
from drafthead.models.batch import Document
from drafthead.models.decoding.tree import Tree
from drafthead.models.target.model import load_target
from support import tiny, twins
from support.evaluating import one_method

# With a gap in the ranks, a leaf before a parent, and a deep branch off the chain.
TREE = Tree.of([[0], [1], [2], [4], [0, 0], [0, 1], [2, 0], [4, 0], [0, 0, 0], [0, 1, 0], [0, 1, 1], [2, 0, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [GenerationSettings(), GenerationSettings(temperature=1.5, top_k=5)])
def test_tree_replay_equals_tree_decoding_and_the_text_is_the_targets(target, drafter, settings):
    require_decodable(target, drafter, TREE)
    # A sampled text must leave the chain. How soon it does depends on the tiny models, which differ between CPUs.
    paths_to_take = {(2, 0), (0, 1, 0)} if settings.temperature else set()
    for seed in range(11, 19):
        taken_paths = decode_beside_replay(target, drafter, settings, seed)
        paths_to_take -= {path[:length] for path in taken_paths for length in (2, 3)}
        if not paths_to_take:
            break
    assert not paths_to_take


def decode_beside_replay(target, drafter, settings, seed):
    """Assert that decoding gives the target's text in replay's rounds, and return the paths that are accepted."""
    requests = [Request(prompt, 14 + i % 5) for i, prompt in enumerate(twins.encoded(target, 24, seed=seed))]
    taken_paths = set()
    for request, reply in zip(requests, LocalGenerator(target, settings).write(requests), strict=True):
        batch = twins.batch_of(target, drafter, [Document.of_reply(request.prompt, reply.tokens)])
        ranks = rank_table(drafter, batch).tolist()
        first, *rounds = decode(target, drafter, request, TREE, settings)
        assert [*first, *(token for emitted in rounds for token in emitted)] == reply.tokens
        assert [len(emitted) - 1 for emitted in rounds] == walk(list(map(TREE.accepts, ranks)))
        taken_paths |= {tuple(row[: TREE.accepts(row)]) for row in ranks}
    return taken_paths


@given(st.lists(st.lists(st.sampled_from([0, 0, 1, 2, NEVER]), min_size=2, max_size=2), max_size=12), st.integers(1, 4))
def test_no_tree_of_that_size_accepts_more_than_the_searched_one(rows, nodes):
    def accepted(tree):
        return sum(map(tree.accepts, rows))

    counts = count_paths(rows)
    searched = best_tree(counts, nodes)
    assert 1 <= len(searched) <= nodes
    assert all(path[:-1] in searched.nodes for path in searched.paths)
    assert all(accepted(Tree.of(paths)) <= accepted(searched) for paths in combinations(counts, nodes))


@given(st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), min_size=1, max_size=8), st.integers(1, 20))
def test_a_packed_tree_keeps_its_budget_and_has_the_shape_that_nxdi_drafts(rows, nodes):
    tree = best_packed_tree(count_paths(rows), nodes)
    assert len(tree) <= nodes
    assert all(path[:-1] in tree.nodes for path in tree.paths)
    for children in tree.children:
        assert [tree.paths[child - 1][-1] for child in children] == list(range(len(children)))
    assert {len(path) for path, node in tree.nodes.items() if not tree.children[node]} == {tree.depth}
    assert all(best_packed_tree(count_paths(rows), 99).accepts(ranks) == 3 for ranks in rows)


def test_ranks_are_counted_jointly():
    # Taken depth by depth, rank 0 would be the better one to follow rank 0 too.
    rows = [[0, 1]] * 4 + [[1, 0]] * 3 + [[2, 0]] * 2
    assert count_paths(rows) == Counter({(0,): 4, (0, 1): 4, (1,): 3, (1, 0): 3, (2,): 2, (2, 0): 2})
    assert best_tree(count_paths(rows), 2).paths == ((0,), (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["medusa"], indirect=True)
def test_a_searched_tree_beats_the_chain_on_other_prompts_and_decodes_as_replayed(cli, finished_run, tmp_path):
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", tiny.prompts(30, seed=31))
    command = ["eval", finished_run, "--prompts", prompts, "--tree", 12, "--temperature", 1, "--json"]
    replayed = json.loads(cli(*command).out)
    decoded = json.loads(cli(*command, "--decode").out)
    (tree,) = replayed["trees"]
    assert tree["over_chain"]["ci95"][0] > 0
    assert tree["paths"] == replayed["tree"]
    assert tree["rounds"] == replayed["rounds"]
    assert replayed | {"mode": "decode"} == decoded


@one_method
def test_a_tree_is_never_searched_on_the_prompts_that_score_it(cli, finished_run, tmp_path):
    validation = finished_run / "data/validation.jsonl"
    on_the_same = cli("eval", finished_run, "--prompts", validation, "--tree-prompts", validation, "--json")
    assert json.loads(on_the_same.out)["trees"] == []
    assert "No tree is searched" in on_the_same.err
    refused = cli("eval", finished_run, "--prompts", validation, "--tree", 5)
    assert refused.code == 2
    assert "--tree-prompts" in refused.err
    others = tiny.write_jsonl(tmp_path / "others.jsonl", tiny.prompts(4, seed=32))
    assert cli("eval", finished_run, "--prompts", validation, "--tree", 5, "--tree-prompts", others).code == 0


@one_method
@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_target_that_takes_distances_from_slots_is_refused_a_tree(drafter, family, tmp_path):
    absent = dict.fromkeys(["num_key_value_heads", "head_dim", "intermediate_size"], ...)
    alibi = load_target(TargetSettings(model=str(tiny.save(tiny.random_model(family, **absent), tmp_path))))
    require_decodable(alibi, drafter, Tree.chain(3))
    with pytest.raises(InputError, match="cannot follow a tree"):
        require_decodable(alibi, drafter, TREE)
