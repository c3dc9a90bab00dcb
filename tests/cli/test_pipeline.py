"""`drafthead run`: what it prints, and which stages it keeps when it runs again."""

import json
import shutil

import pytest

from drafthead.cli import evaluate as evaluate_command
from drafthead.configs.loader import load_recipe
from drafthead.export.opening import open_drafter
from support.runs import contents, edit_json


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


@pytest.mark.slow
def test_a_second_run_keeps_finished_stages_and_redoes_a_changed_one(cli, recipe_file, tmp_path):
    command = ["run", recipe_file, f"output={tmp_path}", "--json"]
    first = cli(*command)
    (tmp_path / "export/vllm/.gitattributes").write_text("mine")
    before = contents(tmp_path)
    second = cli(*command)
    assert "Training" not in second.err
    assert "Evaluating" not in second.err
    assert second.out == first.out
    assert contents(tmp_path) == before
    third = cli(*command, "eval.limit=1")
    assert "Training" not in third.err
    assert json.loads(third.out)["prompts"] == 1
    assert "on 1 prompts" in (tmp_path / "export/vllm/README.md").read_text()


@pytest.mark.slow
def test_an_evaluation_that_names_its_drafter_by_the_old_fingerprint_is_current_and_reaches_the_card(
    cli, recipe_file, tmp_path
):
    run = tmp_path / "run"
    command = ["run", recipe_file, f"output={run}", "--json"]
    cli(*command)
    _, old_fingerprint = open_drafter(run).fingerprints
    edit_json(run / "eval/eval.json", drafter=old_fingerprint)
    card = (run / "export/vllm/README.md").read_text()
    assert "per token at concurrency 1" in card
    shutil.rmtree(run / "export")

    again = cli(*command)
    assert json.loads(again.out)["drafter"] == old_fingerprint  # a new evaluation would have today's
    assert (run / "export/vllm/README.md").read_text() == card
    assert cli("export", run, "--engine", "vllm", "--output", tmp_path / "export").code == 0
    assert "per token at concurrency 1" in (tmp_path / "export/README.md").read_text()


@pytest.mark.slow
def test_a_second_run_drops_an_engines_refusal_once_its_cure_is_applied(cli, recipe_file, tmp_path):
    def run_with(max_model_len):
        overrides = ["drafter.method=eagle", "eval.accelerator=Trainium2", f"export.nxdi.max_model_len={max_model_len}"]
        return cli("run", recipe_file, *overrides, f"output={tmp_path}")

    assert "cannot compile for 8192 tokens" in run_with(8192).out
    assert "Evaluating" not in run_with(8192).err
    cured = run_with(128)
    assert cured.code == 0
    assert "cannot compile" not in cured.out


@pytest.mark.slow
def test_a_second_run_keeps_edited_papers_and_restores_missing_ones(cli, recipe_file, tmp_path):
    command = ["run", recipe_file, f"output={tmp_path}"]
    export = tmp_path / "export/vllm"
    cli(*command)
    for path in (export / "README.md", export / "kubernetes-baseline.yaml"):
        path.write_text(path.read_text() + "# mine\n")
    before = contents(export)
    (export / "kubernetes-speculative.yaml").unlink()
    assert cli(*command, "eval.limit=1").code == 0
    assert {path.name for path, text in contents(export).items() if text != before[path]} == {"drafthead.json"}
    assert contents(export).keys() == before.keys()


def test_a_saved_recipe_leaves_the_methods_defaults_to_the_method(whole_run):
    saved = whole_run("drafter.method=eagle3") / "recipe.yaml"
    assert load_recipe(saved, ["drafter.depth=6"]).with_method_defaults().train.unroll_depth == 6
    assert load_recipe(saved, ["drafter.method=eagle"]).with_method_defaults().train.regression_weight > 0


@pytest.mark.slow
def test_a_stage_that_fails_leaves_earlier_stages_whole(cli, recipe_file, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device", "eval.json")

    cli("train", recipe_file, f"output={tmp_path}")
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(evaluate_command, "compare", full_disk)
        failed = cli("run", recipe_file, f"output={tmp_path}")
    assert failed.code == 1
    assert "No space left" in failed.err
    assert contents(tmp_path) == before
    assert cli("run", recipe_file, f"output={tmp_path}").code == 0
