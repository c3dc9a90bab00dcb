"""`eval` of several drafters, its gate, its flags, and the replies that it keeps."""

import json
from itertools import permutations

import pytest

from drafthead.data.regenerate.local import LocalGenerator
from support import tiny
from support.mock_server import MockServer
from support.runs import contents, edit_json, on_two_ranks

one_method = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


@pytest.fixture
def written(monkeypatch):
    """The prompts that the target is made to answer."""
    write, prompts = LocalGenerator.write, []

    def counted(writer, requests, *more):
        prompts.extend(tuple(request.prompt) for request in requests)
        return write(writer, requests, *more)

    monkeypatch.setattr(LocalGenerator, "write", counted)
    return prompts


@pytest.fixture
def prompts(tmp_path):
    return ["--prompts", tiny.write_jsonl(tmp_path / "p.jsonl", tiny.prompts(20, seed=35))]


def test_drafters_share_one_text_and_are_paired_with_the_first(cli, whole_run, prompts, written, tmp_path):
    weak, strong = whole_run("drafter.method=medusa", "drafter.vocab_size=8"), whole_run("drafter.method=eagle3")
    written.clear()
    result = cli("eval", weak, strong, weak / "export/vllm", *prompts, "--json", "--output", tmp_path)
    first, second, copy = json.loads(result.out)["drafters"]
    assert len(written) == len(set(written)) == 20
    assert (first["gain"], copy["gain"]) == (None, {"difference": 0, "ci95": [0, 0]})
    low, high = second["gain"]["ci95"]
    assert 0 < low < second["gain"]["difference"] == second["acceptance_length"] - first["acceptance_length"] < high
    assert first["ngram"]["rounds"] == second["ngram"]["rounds"] > 0
    alone = json.loads(cli("eval", strong, *prompts, "--json").out)
    assert (alone["per_prompt"], second["name"]) == (second["per_prompt"], str(strong))
    assert f"{strong} accepts the most" in cli("eval", weak, strong, *prompts).out
    assert f"{weak} is behind {strong}" in cli("eval", strong, weak, *prompts).out
    cli("export", strong, "--engine", "vllm", "--output", tmp_path / "served", "--evaluation", tmp_path)
    assert f"**{second['acceptance_length']:.3f}**" in (tmp_path / "served/README.md").read_text()


@one_method
def test_replies_are_reused_only_while_they_would_be_the_same(cli, finished_run, prompts, written, tmp_path):
    def answered(*more):
        written.clear()
        return json.loads(cli("eval", finished_run, *prompts, "--output", tmp_path, "--json", *more).out), len(written)

    fresh, count = answered()
    assert count == 20
    assert answered() == (fresh, 0)
    assert answered("--temperature", 0.5)[1] == answered("--max-new-tokens", 9)[1] == 20 + 6  # and the validation's
    keys = json.loads((tmp_path / "replies.json").read_text())["replies"]
    edit_json(tmp_path / "replies.json", replies={key: [10**9] for key in keys})
    assert answered()[0] == fresh
    (tmp_path / "replies.json").write_text("{")
    assert answered() == (fresh, 20)


@one_method
def test_the_gate_exits_with_1_and_still_reports(cli, finished_run, tmp_path):
    length = json.loads((finished_run / "eval/eval.json").read_text())["acceptance_length"]
    assert cli("eval", finished_run, "--min-acceptance", length).code == 0
    failed = cli("eval", finished_run, "--min-acceptance", length + 0.01, "--json", "--output", tmp_path)
    assert (failed.code, json.loads(failed.out)["acceptance_length"]) == (1, length)
    assert f"has {length:.3f}" in failed.err
    assert (tmp_path / "report.html").exists()


@one_method
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--top-p", 0], "--top-p cannot be 0"),
        (["--temperature", "inf"], "--temperature cannot be inf"),
        (["--accelerator", "B200"], "'Trainium2'"),
        (["--min-acceptance", 0.7], "tokens per round"),
        (["--concurrency", 10**6], "--concurrency cannot be"),
        (["--output", f"{__file__}/below-a-file"], "Not a directory"),
        (["--tree-prompts", "missing.jsonl"], "no such file"),
    ],
)
def test_a_bad_flag_is_refused(cli, finished_run, flags, words):
    result = cli("eval", finished_run, *flags)
    assert (result.code, result.out) == (2, "")
    assert words in result.err


@one_method
def test_eval_and_bench_leave_each_others_report(cli, finished_run, prompts, tmp_path):
    with MockServer() as server:
        small = ["--limit", 2, "--concurrency", 1, "--repeats", 3, "--max-repeats", 3]
        commands = {"eval": [finished_run], "bench": ["--baseline", server.url, *small]}
        for first, second in permutations(commands):
            shared = [*prompts, "--output", tmp_path / first]
            assert cli(first, *commands[first], *shared).code == 0
            before, refused = contents(tmp_path), cli(second, *commands[second], *shared)
            assert refused.code == 2
            assert f"report.html of `drafthead {first}`" in refused.err
            assert contents(tmp_path) == before


@one_method
def test_what_is_left_out_or_has_no_effect_is_noted(cli, finished_run, tmp_path):
    (short,), long = tiny.prompts(1, seed=36), "".join(tiny.prompts(120, seed=1))
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", [short, short, {"turns": [short, long]}])
    result = cli("eval", finished_run, "--prompts", prompts, "--top-k", 3, "--json")
    assert json.loads(result.out)["replies"] == 1
    for words in ("1 prompts repeat others", "1 turns repeat", "1 later turns were left out", "At temperature 0"):
        assert words in result.err


def test_two_ranks_compare_as_one_does(cli, whole_run, prompts):
    runs = [whole_run(f"drafter.method={method}") for method in ("medusa", "eagle3")]
    command = ["eval", *runs, *prompts, "--limit", 5, "--tree", 6, "--decode", "--json"]
    assert json.loads(on_two_ranks("drafthead", *command).stdout) == json.loads(cli(*command).out)
