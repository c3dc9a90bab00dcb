import json
import shutil

import pytest

from drafthead.cli import evaluate as evaluating
from drafthead.configs.loader import load_recipe
from support import tiny, twins
from support.runs import contents

FIGURES = ("acceptance_length", "ci95", "depth", "per_depth", "by_task")
one_method = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


def figures(text):
    return {key: json.loads(text)[key] for key in FIGURES}


def assert_one_message(result, *words):
    assert (result.code, result.out) == (2, "")
    (line,) = result.err.splitlines()
    assert line.startswith("error: "), line
    assert all(str(word) in line for word in words), line


def test_a_run_ends_with_its_result_its_files_and_what_to_do_next(cli, recipe_file, tmp_path):
    output = tmp_path / "[red]run"
    result = cli("run", recipe_file, f"output='{output}'")
    evaluation = json.loads((output / "eval/eval.json").read_text())
    assert result.code == 0
    assert f"Acceptance length {evaluation['acceptance_length']:.3f} at depth 3" in result.out
    for words in (f"{evaluation['trained_tokens']} reply tokens", f"{output}/export/vllm", "vllm serve", "generate"):
        assert words in result.out
    assert "held_out" in result.out
    assert "tokens/s" in result.err
    assert load_recipe(output / "recipe.yaml").train.learning_rate is not None


def test_a_second_run_keeps_finished_stages_and_redoes_a_changed_one(cli, recipe_file, tmp_path):
    run = ["run", recipe_file, f"output={tmp_path}", "--json"]
    first = cli(*run)
    (tmp_path / "export/vllm/.gitattributes").write_text("mine")
    before = contents(tmp_path)
    second = cli(*run)
    assert "Training" not in second.err
    assert "Evaluating" not in second.err
    assert (second.out, contents(tmp_path)) == (first.out, before)
    third = cli(*run, "eval.limit=1")
    assert "Training" not in third.err
    assert json.loads(third.out)["prompts"] == 1
    assert "on 1 prompts" in (tmp_path / "export/vllm/README.md").read_text()


def test_a_second_run_keeps_edited_papers_and_restores_missing_ones(cli, recipe_file, tmp_path):
    run, export = ["run", recipe_file, f"output={tmp_path}"], tmp_path / "export/vllm"
    cli(*run)
    for path in (export / "README.md", export / "kubernetes-baseline.yaml"):
        path.write_text(path.read_text() + "# mine\n")
    before = contents(export)
    (export / "kubernetes-speculative.yaml").unlink()
    assert cli(*run, "eval.limit=1").code == 0
    assert {path.name for path, text in contents(export).items() if text != before[path]} == {"drafthead.json"}
    assert contents(export).keys() == before.keys()


def test_a_saved_recipe_leaves_the_methods_defaults_to_the_method(whole_run):
    saved = whole_run("drafter.method=eagle3") / "recipe.yaml"
    assert load_recipe(saved, ["drafter.depth=6"]).with_method_defaults().train.unroll_depth == 6
    assert load_recipe(saved, ["drafter.method=eagle"]).with_method_defaults().train.regression_weight > 0


def test_a_stage_that_fails_leaves_earlier_stages_whole(cli, recipe_file, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device", "eval.json")

    cli("train", recipe_file, f"output={tmp_path}")
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(evaluating, "compare", full_disk)
        failed = cli("run", recipe_file, f"output={tmp_path}")
    assert failed.code == 1
    assert "No space left" in failed.err
    assert contents(tmp_path) == before
    assert cli("run", recipe_file, f"output={tmp_path}").code == 0


def test_data_prints_its_counts_and_samples(cli, recipe_file, tmp_path):
    result = cli("data", recipe_file, f"output={tmp_path}", "--json", "--show", 2)
    counts = json.loads(result.out)
    assert counts["samples"] == 24
    assert 0 < counts["supervised_tokens"] < counts["tokens"]
    assert counts["skipped"] == {}
    assert result.err.count("<|assistant|>⟦") == 2


def test_replay_decoding_and_the_export_all_give_the_runs_figures(cli, finished_run, tmp_path):
    stored = figures((finished_run / "eval/eval.json").read_text())
    assert 1.3 < stored["acceptance_length"] < 3.9
    for drafter in (finished_run, finished_run / "drafter", finished_run / "export/vllm"):
        assert figures(cli("eval", drafter, "--json").out) == stored
    cli("export", finished_run, "--engine", "vllm", "--output", tmp_path / "export")
    prompts = ["--prompts", finished_run / "data/held_out.jsonl", "--max-new-tokens", 20, "--accelerator", "H100"]
    assert cli("eval", tmp_path / "export", *prompts, "--decode", "--output", tmp_path / "eval").code == 0
    assert figures((tmp_path / "eval/eval.json").read_text()) == stored


def test_eval_by_task_and_beyond_the_trained_depth(cli, finished_run, method, tmp_path):
    records = [{"turns": [text, "unused"], "category": "ab"[i % 2]} for i, text in enumerate(tiny.prompts(9, 20))]
    command = ["eval", finished_run, "--prompts", tiny.write_jsonl(tmp_path / "p.jsonl", records), "--json"]
    found = json.loads(cli(*command, "--limit", 5, "--depth", 2).out)
    assert {task: part["prompts"] for task, part in found["by_task"].items()} == {"a": 3, "b": 2}
    assert sum(part["rounds"] for part in found["by_task"].values()) == found["rounds"]
    assert len(found["per_depth"]) == found["depth"] == 2
    if method == "medusa":
        assert_one_message(cli(*command, "--depth", 5), "depth 5", "1 to 3")
    else:
        assert figures(cli(*command, "--depth", 5).out) == figures(cli(*command, "--depth", 5, "--decode").out)


def test_generate_prints_the_targets_own_reply_with_drafts_coloured(cli, finished_run, target, monkeypatch):
    (prompt,), (tokens,) = tiny.prompts(1, seed=3), twins.encoded(target, 1, seed=3)
    expected = target.tokenizer.decode(twins.greedy(target, tokens, 16), skip_special_tokens=True) + "\n"
    assert cli("generate", finished_run, prompt, "--max-new-tokens", 16).out == expected
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    coloured = cli("generate", finished_run, prompt, "--max-new-tokens", 16).out
    assert "\x1b[32m" in coloured
    assert coloured.replace("\x1b[32m", "").replace("\x1b[0m", "") == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.sources=[missing.jsonl]", ["missing.jsonl", "no such file", "Check the path"]),
        ("data.sources=[empty.jsonl]", ["empty.jsonl", "empty", "at least one prompt"]),
        ("data.sources=[broken.jsonl]", ["broken.jsonl, line 2", "Mend or delete"]),
        ("eval.prompts=broken.jsonl", ["broken.jsonl, line 2"]),
        ("target.model=./no/such/model", ["no/such/model", "Hugging Face id"]),
        ("target.model=.", ["Cannot load the model"]),
        ("target.chat_template=broken.jinja", ["chat template"]),
        ("target.chat_template=empty.jsonl", ["empty.jsonl is empty"]),
        ("target.chat_template=broken.jsonl", ["leaves out the user's message"]),
        ("generation.template_args.continue_final_message=true", ["chat template"]),
        ("drafter.metod=medusa", ["`drafter.metod`", "`drafter.method`"]),
        ("output=empty.jsonl", ["empty.jsonl"]),
        ("data.sources=[~nobody-here/a.jsonl]", ["~nobody-here/a.jsonl", "no such file"]),
        ("drafter.init=~nobody-here/drafter", ["~nobody-here/drafter", "no such folder"]),
        ('eval.prompts="data\\01.jsonl"', ["is not a path", "single quotes"]),
        ("output=loop/run", ["loop/run", "form a loop"]),
    ],
)
def test_bad_input_gets_exit_2_and_one_message(cli, recipe_file, tmp_path, monkeypatch, override, words):
    monkeypatch.chdir(tmp_path)
    files = {"empty.jsonl": "", "broken.jsonl": '{"prompt": "a"}\n{"prompt": b}\n', "broken.jinja": "{% for %}"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "loop").symlink_to("loop")
    assert_one_message(cli("run", recipe_file, "output=run", override), *words)
    assert not (tmp_path / "run").exists()


@one_method
def test_eval_refuses_an_output_whose_links_loop(cli, finished_run, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert_one_message(cli("eval", finished_run, "--output", tmp_path / "loop/eval"), "form a loop")


@one_method
def test_a_drafter_for_another_target_or_no_drafter_is_refused(cli, finished_run, target_folder, tmp_path):
    other = tiny.save(tiny.random_model(seed=1), tmp_path / "other")
    assert_one_message(cli("eval", finished_run, "--target", other), target_folder, other, "another model")
    assert_one_message(cli("generate", finished_run, "hello", "--target", other), "another model")
    assert_one_message(cli("eval", tmp_path / "nothing"), "no such folder")
    assert_one_message(cli("eval", other), "--target")
    assert_one_message(cli("eval", tmp_path), "holds no drafter")
    moved = shutil.copytree(target_folder, tmp_path / "moved")
    assert "differ" not in (result := cli("eval", finished_run, "--target", moved)).err
    assert result.code == 0
