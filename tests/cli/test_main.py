"""The commands as a whole: bad input, the choice of engine, and a target's own code."""

import json
import shutil

import pytest

from drafthead.configs.engines.base import EngineSpec
from drafthead.configs.engines.registry import ENGINE_SPECS
from support import tiny
from support.evaluating import assert_one_message, one_method
from support.runs import edit_json, python

OWN_CODE = """
import os
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path(os.environ["WITNESS"]).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_data_prints_its_counts_and_samples(cli, recipe_file, tmp_path):
    result = cli("data", recipe_file, f"output={tmp_path}", "--json", "--show", 2)
    counts = json.loads(result.out)
    assert counts["samples"] == 24
    assert 0 < counts["supervised_tokens"] < counts["tokens"]
    assert counts["skipped"] == {}
    assert result.err.count("<|assistant|>⟦") == 2


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.sources=[missing.jsonl]", ["missing.jsonl", "no such file", "Check the path"]),
        ("data.sources=[empty.jsonl]", ["empty.jsonl", "empty", "at least one prompt"]),
        ("data.sources=[broken.jsonl]", ["broken.jsonl, line 2", "Fix or delete"]),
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
def test_a_drafter_for_another_target_or_no_drafter_is_refused(cli, finished_run, target_folder, tmp_path):
    other = tiny.save(tiny.random_model(seed=1), tmp_path / "other")
    assert_one_message(cli("eval", finished_run, "--target", other), target_folder, other, "another model")
    assert_one_message(cli("generate", finished_run, "hello", "--target", other), "another model")
    assert_one_message(cli("eval", tmp_path / "nothing"), "no such folder")
    assert_one_message(cli("eval", other), "--target")
    assert_one_message(cli("eval", tmp_path), "holds no drafter")
    moved = shutil.copytree(target_folder, tmp_path / "moved")
    result = cli("eval", finished_run, "--target", moved)
    assert "differ" not in result.err
    assert result.code == 0


class OutsideEngine(EngineSpec):
    name = "outside"
    title = "Outside"

    def modes(self, settings):
        return {}


@pytest.mark.parametrize("command", [["export", "--output", "served"], ["check"]])
def test_the_choice_of_engines_is_read_when_a_command_runs(cli, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    arguments = [*command, "./no/such/drafter", "--engine", "outside"]
    assert "outside" not in cli(*command, "--help").out
    assert_one_message(cli(*arguments), "`outside`", "vllm, nxdi")

    monkeypatch.setitem(ENGINE_SPECS, "outside", OutsideEngine())
    assert "outside" in cli(*command, "--help").out
    assert_one_message(cli(*arguments), "no such folder")


@pytest.mark.slow
def test_a_targets_own_code_runs_only_when_asked_for(cli, recipe_file, target_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(target_folder, tmp_path / "model")
    run = tmp_path / "run"
    witness = tmp_path / "witness"  # the model's code makes this file when it is imported
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    monkeypatch.setenv("WITNESS", str(witness))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    arguments = ["run", recipe_file, f"target.model={folder}", f"output={run}", "train.max_steps=1"]
    refused = cli(*arguments)
    assert refused.code == 2
    assert "target.trust_remote_code=true" in refused.err
    assert not witness.exists()

    trusted = python("-m", "drafthead", *arguments, "target.trust_remote_code=true")
    assert "--trust-remote-code" in trusted.stdout, trusted.stderr
    assert witness.exists(), trusted.stderr

    witness.unlink()  # the stored recipe and record do not speak for whoever opens the run next
    assert "DRAFTHEAD_TRUST_REMOTE_CODE=1" in cli("eval", run).err
    assert not witness.exists()
    asked = python("-m", "drafthead", "eval", run, "--json", DRAFTHEAD_TRUST_REMOTE_CODE="1")
    assert json.loads(asked.stdout)["prompts"]
