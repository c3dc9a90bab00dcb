"""`drafthead eval`: its flags, its gate, a comparison of several drafters, and the replies that it keeps."""

import json
from itertools import permutations

import pytest

from drafthead.configs.methods import METHODS
from drafthead.data.regenerate.local import LocalGenerator
from support import tiny
from support.evaluating import assert_one_message, one_method
from support.methods import every_method
from support.mock_server import MockServer
from support.runs import contents, edit_json, on_two_ranks

FIGURES = ("acceptance_length", "ci95", "depth", "per_depth", "by_task")


def figures(text):
    return {key: json.loads(text)[key] for key in FIGURES}


@pytest.fixture
def written(monkeypatch):
    """The prompts that the target is made to answer."""
    write = LocalGenerator.as_written
    prompts = []

    def counted(writer, requests, *more):
        prompts.extend(tuple(request.prompt) for request in requests)
        return write(writer, requests, *more)

    monkeypatch.setattr(LocalGenerator, "as_written", counted)
    return prompts


@pytest.fixture
def prompts(tmp_path):
    return ["--prompts", tiny.write_jsonl(tmp_path / "p.jsonl", tiny.prompts(20, seed=35))]


@pytest.mark.slow
@every_method
def test_replay_decoding_and_the_export_all_give_the_runs_figures(cli, finished_run, tmp_path):
    stored = figures((finished_run / "eval/eval.json").read_text())
    assert 1.3 < stored["acceptance_length"] < 3.9
    for drafter in (finished_run, finished_run / "drafter", finished_run / "export/vllm"):
        assert figures(cli("eval", drafter, "--json").out) == stored
    cli("export", finished_run, "--engine", "vllm", "--output", tmp_path / "export")
    prompts = ["--prompts", finished_run / "data/held_out.jsonl", "--max-new-tokens", 20, "--accelerator", "H100"]
    assert cli("eval", tmp_path / "export", *prompts, "--decode", "--output", tmp_path / "eval").code == 0
    assert figures((tmp_path / "eval/eval.json").read_text()) == stored


@pytest.mark.slow
def test_eval_by_task_and_beyond_the_trained_depth(cli, finished_run, method, tmp_path):
    records = [{"turns": [text, "unused"], "category": "ab"[i % 2]} for i, text in enumerate(tiny.prompts(9, 20))]
    command = ["eval", finished_run, "--prompts", tiny.write_jsonl(tmp_path / "p.jsonl", records), "--json"]
    evaluation = json.loads(cli(*command, "--limit", 5, "--depth", 2).out)
    assert {task: part["prompts"] for task, part in evaluation["by_task"].items()} == {"a": 3, "b": 2}
    assert sum(part["rounds"] for part in evaluation["by_task"].values()) == evaluation["rounds"]
    assert len(evaluation["per_depth"]) == evaluation["depth"] == 2
    if METHODS[method].fixed_depth:
        assert_one_message(cli(*command, "--depth", 5), "depth 5", "1 to 3")
    else:
        assert figures(cli(*command, "--depth", 5).out) == figures(cli(*command, "--depth", 5, "--decode").out)


@pytest.mark.slow
def test_drafters_share_one_text_and_are_paired_with_the_first(cli, whole_run, prompts, written, tmp_path):
    weak = whole_run("drafter.method=medusa", "drafter.vocab_size=8")
    strong = whole_run("drafter.method=eagle3")
    written.clear()
    result = cli("eval", weak, strong, weak / "export/vllm", *prompts, "--json", "--output", tmp_path)
    first, second, copy = json.loads(result.out)["drafters"]
    assert len(written) == len(set(written)) == 20
    assert first["gain"] is None
    assert copy["gain"] == {"difference": 0, "ci95": [0, 0]}
    low, high = second["gain"]["ci95"]
    assert 0 < low < second["gain"]["difference"] == second["acceptance_length"] - first["acceptance_length"] < high
    assert first["ngram"]["rounds"] == second["ngram"]["rounds"] > 0
    alone = json.loads(cli("eval", strong, *prompts, "--json").out)
    assert alone["per_prompt"] == second["per_prompt"]
    assert second["name"] == str(strong)
    assert f"{strong} accepts the most" in cli("eval", weak, strong, *prompts).out
    assert f"{weak} is behind {strong}" in cli("eval", strong, weak, *prompts).out
    cli("export", strong, "--engine", "vllm", "--output", tmp_path / "served", "--evaluation", tmp_path)
    assert f"**{second['acceptance_length']:.3f}**" in (tmp_path / "served/README.md").read_text()


@pytest.mark.slow
@one_method
def test_replies_are_reused_only_while_they_would_be_the_same(cli, finished_run, prompts, written, tmp_path):
    def answered(*more):
        written.clear()
        return json.loads(cli("eval", finished_run, *prompts, "--output", tmp_path, "--json", *more).out), len(written)

    fresh, count = answered()
    assert count == 20
    assert answered() == (fresh, 0)
    assert answered("--temperature", 0.5)[1] == answered("--max-new-tokens", 9)[1] == 20
    keys = json.loads((tmp_path / "replies.json").read_text())["replies"]
    edit_json(tmp_path / "replies.json", replies={key: [10**9] for key in keys})
    assert answered()[0] == fresh
    (tmp_path / "replies.json").write_text("{")
    assert answered() == (fresh, 20)


@pytest.mark.slow
@one_method
def test_the_gate_exits_with_1_and_still_reports(cli, finished_run, tmp_path):
    length = json.loads((finished_run / "eval/eval.json").read_text())["acceptance_length"]
    assert cli("eval", finished_run, "--min-acceptance", length).code == 0
    failed = cli("eval", finished_run, "--min-acceptance", length + 0.01, "--json", "--output", tmp_path)
    assert failed.code == 1
    assert json.loads(failed.out)["acceptance_length"] == length
    assert f"has {length:.3f}" in failed.err
    assert (tmp_path / "report.html").exists()


@one_method
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--top-p", 0], "--top-p cannot be 0"),
        (["--temperature", "inf"], "--temperature cannot be inf"),
        (["--accelerator", "B201"], "Trainium2"),
        (["--engine", "vllm", "--accelerator", "Trainium2"], "vLLM does not run on it"),
        (["--engine", "other"], "no export for the engine"),
        (["--min-acceptance", 0.7], "tokens per round"),
        (["--concurrency", 10**6], "--concurrency cannot be"),
        (["--output", f"{__file__}/below-a-file"], "Not a directory"),
        (["--tree-prompts", "missing.jsonl"], "no such file"),
    ],
)
def test_a_bad_flag_is_refused(cli, finished_run, flags, words):
    result = cli("eval", finished_run, *flags)
    assert result.code == 2
    assert result.out == ""
    assert words in result.err


@one_method
def test_eval_refuses_an_output_whose_links_loop(cli, finished_run, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert_one_message(cli("eval", finished_run, "--output", tmp_path / "loop/eval"), "form a loop")


@pytest.mark.slow
@one_method
def test_eval_and_bench_leave_each_others_report(cli, finished_run, prompts, tmp_path):
    with MockServer() as server:
        small = ["--limit", 2, "--concurrency", 1, "--repeats", 3, "--max-repeats", 3]
        commands = {"eval": [finished_run], "bench": ["--baseline", server.url, *small]}
        for first, second in permutations(commands):
            shared = [*prompts, "--output", tmp_path / first]
            assert cli(first, *commands[first], *shared).code == 0
            before = contents(tmp_path)
            refused = cli(second, *commands[second], *shared)
            assert refused.code == 2
            assert f"report.html of `drafthead {first}`" in refused.err
            assert contents(tmp_path) == before


@one_method
def test_what_is_left_out_or_has_no_effect_is_noted(cli, finished_run, tmp_path):
    (short,) = tiny.prompts(1, seed=36)
    long = "".join(tiny.prompts(120, seed=1))
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", [short, short, {"turns": [short, long]}])
    result = cli("eval", finished_run, "--prompts", prompts, "--top-k", 3, "--json")
    assert json.loads(result.out)["replies"] == 1
    for words in (
        "Left out 1 prompt: the same",
        "Left out 1 turn: the same",
        "Left out 1 later turn",
        "At temperature 0",
    ):
        assert words in result.err


@pytest.mark.slow
def test_two_ranks_compare_as_one_does(cli, whole_run, prompts):
    runs = [whole_run(f"drafter.method={method}") for method in ("medusa", "eagle3")]
    command = ["eval", *runs, *prompts, "--limit", 5, "--tree", 6, "--decode", "--json"]
    assert json.loads(on_two_ranks("drafthead", *command).stdout) == json.loads(cli(*command).out)
