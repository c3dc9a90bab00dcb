import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Message
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.local import Request
from drafthead.eval.acceptance.breakdown import Walked, breakdown
from drafthead.eval.acceptance.ngram import lookup_rounds
from drafthead.eval.references import Turn, style_of
from support import tiny, twins

one_method = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


def walked(conversation, number, context, rounds):
    return Walked(Turn(conversation, number, "task", "structured", "", Request([0] * context, 99), []), rounds)


def test_rounds_are_grouped_by_their_own_context_and_tails_are_over_conversations():
    replies = [walked(0, 1, 124, [2, 0, 1]), walked(0, 2, 300, [3]), walked(1, 1, 5, [0, 0]), walked(2, 1, 5, [])]
    found = breakdown(replies, 3)
    figures = {name: (part.prompts, part.rounds, part.tokens) for name, part in found["by_context"].items()}
    assert figures == {"0-127": (2, 3, 5), "128-255": (1, 2, 3), "256-511": (1, 1, 4)}
    assert {name: part.tokens for name, part in found["by_turn"].items()} == {"1": 8, "2": 4}
    assert found["distribution"] == [3 / 6, 1 / 6, 1 / 6, 1 / 6]
    assert (found["per_prompt"], found["p5"], found["p50"]) == ([2.5, 1, None], pytest.approx(1.075), 1.75)


@pytest.mark.parametrize(
    ("reply", "style"),
    [
        ('{"name": "Ada"}', "structured"),
        ("Here is the function that you asked for:\n```\npass\n```\nIt does nothing at all", "structured"),
        ("The towns are these\n| town | size |\nand no others were found in the text", "structured"),
        ("So 12 * 4 = 48, and 48 + 7 = 55.", "structured"),
        ("In 1969, after years of work, two people walked on the Moon.", "open-ended"),
        ("天空是蓝色的。", "open-ended"),
    ],
)
def test_an_untagged_reply_gets_its_style_from_its_text(reply, style):
    assert style_of(reply) == style


@one_method
def test_a_later_turn_follows_the_targets_own_answer(cli, finished_run, target, tmp_path):
    first, second, third = tiny.prompts(3, seed=33)
    records = [{"turns": [first, second], "Style": "Open ended"}, {"turns": [third], "style": "structured"}]
    command = ["eval", finished_run, "--prompts", tiny.write_jsonl(tmp_path / "p.jsonl", records), "--json"]
    found, chat = json.loads(cli(*command).out), Chat(target, GenerationSettings())
    answer = chat.text(twins.greedy(target, chat.prompt([Message("user", first)]), 20))
    history = chat.prompt([Message("user", first), Message("assistant", answer), Message("user", second)])
    reply = twins.greedy(target, history, 20)
    assert (found["prompts"], found["replies"], found["longest_context"]) == (2, 3, len(history) + len(reply))
    assert found["by_turn"]["2"]["tokens"] == len(reply) - 1
    assert found["by_style"]["open-ended"]["rounds"] > found["by_turn"]["2"]["rounds"]
    for part in ("by_task", "by_style", "by_context", "by_turn"):
        assert sum(group["rounds"] for group in found[part].values()) == found["rounds"]
    assert json.loads(cli(*command, "--turns", 1).out)["by_turn"] == {"1": found["by_turn"]["1"]}


@one_method
def test_one_evaluation_gives_every_depth_and_flags_those_beyond_the_trained(cli, finished_run):
    command = ["eval", finished_run, "--temperature", 1, "--drafts", "sampled", "--json"]
    deep, shallow = (json.loads(cli(*command, "--depth", depth).out) for depth in (15, 2))
    assert [chain["beyond_trained"] for chain in deep["by_depth"]] == [False] * 3 + [True] * 12
    assert deep["by_depth"][:2] == shallow["by_depth"]
    assert deep["by_depth"][1]["acceptance_length"] == shallow["acceptance_length"] < deep["acceptance_length"]


def test_coverage_and_long_contexts_are_warned_of(cli, whole_run, tmp_path):
    run = whole_run("drafter.method=medusa", "drafter.vocab_size=8")
    prompts = tiny.write_jsonl(tmp_path / "long.jsonl", ["".join(tiny.prompts(40, seed=1)), *tiny.prompts(5, seed=34)])
    result = cli("eval", run, "--prompts", prompts, "--output", tmp_path)
    found = json.loads((tmp_path / "eval.json").read_text())
    assert 0 < found["vocabulary_coverage"] < 0.7
    assert f"holds only {found['vocabulary_coverage']:.0%}" in result.out
    assert f"trained on at most {found['trained_length']}:" in result.out


def slow_lookup(text, depth):
    for size in (5, 4, 3, 2):
        for start in range(len(text) - size):
            if text[start : start + size] == text[-size:]:
                return text[start + size :][:depth]
    return []


@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=30)] * 2, st.integers(1, 5))
def test_lookup_equals_decoding_with_a_search_in_every_round(prompt, reply, depth):
    whole, text, rounds, drafted = prompt + reply, prompt + reply[:1], [], 0
    while text != whole:
        drafts, before = slow_lookup(text, depth), len(text)
        for token in drafts:
            if token != whole[len(text)] or len(text) + 1 == len(whole):
                break
            text.append(token)
        rounds.append(len(text) - before)
        text.append(whole[len(text)])
        drafted += len(drafts)
    assert lookup_rounds(prompt, reply, depth) == (rounds, drafted)
