import re

import pytest

from support import tiny, twins
from support.methods import every_method


def num_rounds(result):
    return int(re.search(r"in (\d+) rounds?:", result.err)[1])


@every_method
def test_generate_prints_the_targets_own_reply_with_drafts_coloured(cli, finished_run, target, monkeypatch):
    (prompt,) = tiny.prompts(1, seed=3)
    (tokens,) = twins.encoded(target, 1, seed=3)
    expected = target.tokenizer.decode(twins.greedy(target, tokens, 16), skip_special_tokens=True) + "\n"
    assert cli("generate", finished_run, prompt, "--max-new-tokens", 16).out == expected
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured = cli("generate", finished_run, prompt, "--max-new-tokens", 16).out
    assert "\x1b[32m" in coloured
    assert coloured.replace("\x1b[32m", "").replace("\x1b[0m", "") == expected


@pytest.mark.parametrize("method", ["eagle"], indirect=True)
def test_generate_writes_the_same_reply_with_a_tree_in_fewer_rounds(cli, finished_run):
    command = ["generate", finished_run, tiny.prompts(1, seed=5)[0], "--temperature", 1]
    chain = cli(*command, "--depth", 1)
    tree = cli(*command, "--tree", 20)
    assert chain.out == tree.out
    assert num_rounds(tree) < num_rounds(chain)
