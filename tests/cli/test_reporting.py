"""What `eval` and `bench` log to W&B."""

import json
import shutil
from pathlib import Path

import pytest

from drafthead.cli.reporting import Reporter
from drafthead.configs.loader import save_recipe
from drafthead.configs.wandb_mode import wandb_mode
from support import tiny
from support.bench_sides import TEXTS, side
from support.mock_server import MockServer
from support.wandb_records import offline_runs

FEW_TOKENS = ["--max-new-tokens=8", "--accelerator=H100", "--json"]


@pytest.fixture
def prompts(tmp_path):
    tasks = ["math", "planted", "planted"]
    rows = [{"prompt": text, "task": task} for text, task in zip(tiny.prompts(3, seed=9), tasks, strict=True)]
    (tmp_path / "planted").mkdir()
    return tiny.write_jsonl(tmp_path / "planted/asked.jsonl", rows)


@pytest.mark.slow
def test_eval_gives_each_drafter_a_run_as_its_own_recipe_says(whole_run, prompts, tmp_path, no_login, monkeypatch, cli):
    monkeypatch.setenv("WANDB_MODE", "offline")
    edits = {"silent": {}, "usual": {"'off'": "online"}, "open": {"'off'": "auto", "names: false": "names: true"}}
    for name, changes in edits.items():
        recipe = shutil.copytree(whole_run("drafter.method=eagle3"), tmp_path / name) / "recipe.yaml"
        for old, new in changes.items():
            recipe.write_text(recipe.read_text().replace(old, new))
    _, expected, _ = json.loads(cli("eval", *edits, f"--prompts={prompts}", *FEW_TOKENS).out)["drafters"]

    assert offline_runs(tmp_path / "silent") == []
    (usual,) = offline_runs(tmp_path / "usual")
    assert (usual.start.display_name, usual.start.job_type, usual.start.project) == ("eval-usual", "eval", "drafthead")
    assert usual.summary["eval/acceptance_length"] == expected["acceptance_length"]
    assert usual.summary["eval/task/math"] == expected["by_task"]["math"]["acceptance_length"]
    assert usual.summary["eval/task/task 1"] == expected["by_task"]["planted"]["acceptance_length"]
    assert usual.summary["eval/gain"] == 0
    conditions = usual.config["evaluation"]
    assert (conditions["prompt_set"], conditions["prompts"], conditions["max_new_tokens"]) == ("asked.jsonl", 3, 8)
    assert conditions["drafter"]["fingerprint"] == expected["drafter"]
    assert b"planted" not in usual.content
    assert str(tmp_path.parent).encode() not in usual.content
    assert "eval/task/planted" in offline_runs(tmp_path / "open")[0].summary

    assert cli("eval", "silent", "--limit=1", "--wandb=auto", *FEW_TOKENS).code == 0
    assert len(offline_runs(tmp_path / "silent")) == 1


@pytest.mark.slow
def test_bench_logs_each_load_and_no_failure_of_wandb_changes_its_verdict(tmp_path, wandb_server, cli):
    private = {"url": "http://planted:8000", "model": "planted"}
    generation = {"template_args": {"customer": "planted"}}
    for name, slower in [("baseline", 1.0), ("candidate", 0.5)]:
        side(slower=slower, loads=(1, 2), repeats=3, generation=generation).changed(**private).save(tmp_path / name)
    compare = ["bench", "--baseline=baseline", "--candidate=candidate", "--json"]
    assert cli(*compare, "--wandb=off").code == 0
    assert wandb_server.received == []
    done = cli(*compare)
    expected = json.loads(done.out)

    (logged,) = wandb_server.runs.values()
    *loads, verdict = logged.history
    assert [row["bench/concurrency"] for row in loads] == [1, 2]
    for row, load in zip(loads, expected["loads"], strict=True):
        assert row["bench/candidate/tokens_per_second"] == load["figures"]["tokens_per_second"]["candidate"]
        assert row["bench/change/tokens_per_second"] == pytest.approx(1)
    assert (verdict["bench/verdict"], verdict["bench/passed"]) == ("go", 1)
    assert (logged.config["bench"]["prompts"], logged.fields["jobType"]) == (8, "bench")
    sent = b"".join(wandb_server.received).decode()
    for text in ("planted", TEXTS[0], str(tmp_path)):
        assert text not in sent

    wandb_server.is_read_only = True
    refused = cli(*compare)
    assert (refused.code, refused.out) == (done.code, done.out)
    assert "The result was not logged" in refused.err


def test_online_without_a_login_is_refused_before_any_request(no_login, cli):
    with MockServer() as server:
        done = cli("bench", f"--baseline={server.url}", "--output=saved", "--wandb=online")
    assert done.code == 2
    assert "wandb login" in done.err
    assert not Path("saved").exists()


@pytest.mark.parametrize("place", ["replaced", "replaced/drafter", "replaced/training-1/export/vllm"])
def test_a_drafter_that_was_set_aside_keeps_its_runs_tracking(recipe, tmp_path, place):
    save_recipe(recipe(), tmp_path / "run/recipe.yaml")
    assert Reporter.for_drafter(str(tmp_path / "run" / place), "eval", None).settings.wandb == "off"


def test_the_switch_that_transformers_knows_turns_logging_off(monkeypatch):
    assert wandb_mode("offline") == "offline"
    monkeypatch.setenv("WANDB_DISABLED", "True")
    assert wandb_mode("offline") is None
