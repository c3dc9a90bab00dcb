"""An export holds no local path, and still finds its target on the machine that made it."""

import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from drafthead.configs.sections.target import GenerationSettings
from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from support.runs import contents, edit_json


def files_naming(folder, text):
    return sorted(path.name for path, content in contents(folder).items() if text.encode() in content)


@pytest.fixture
def other_machine(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))


@pytest.mark.parametrize("engine", ["vllm", "nxdi"])
def test_no_file_of_an_export_names_a_local_folder(deep_run, deep_folder, method, engine):
    run = deep_run(method)
    for private in (deep_folder.parent.name, run.name):
        assert files_naming(run / "export" / engine, private) == []
    assert not list((run / "export").rglob("trained_on*"))


def test_nor_does_a_merged_target_or_its_adapter(whole_run, target_folder, tmp_path):
    model = shutil.copytree(target_folder, tmp_path / "secret-client" / "model")
    edit_json(model / "tokenizer_config.json", name_or_path="../secret-client/base")
    edit_json(model / "config.json", vision_tower="/data/secret-client/tower")
    adapter = tmp_path / "secret-client" / "adapter"
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(adapter)
    run = whole_run(f"target.model={model}", f"target.adapter={adapter}", "data.max_samples=12", "train.max_steps=1")
    export = export_drafter(open_drafter(run / "export/vllm"), "vllm", tmp_path / "secret-client" / "out")
    assert files_naming(export.folder, "secret-client") == []
    assert shlex.split(export.baseline_command)[2] == str(export.folder / "target")
    (export.folder / "target/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"would be lost: target/notes\.txt"):
        export_drafter(open_drafter(run), "vllm", export.folder)


def test_a_moved_export_finds_its_target_here_and_asks_for_it_elsewhere(
    cli, deep_run, deep_folder, tmp_path, other_machine
):
    inside = deep_run("eagle3") / "export/vllm"
    moved = shutil.copytree(inside, tmp_path / "moved")
    generate = ["generate", moved, "ban ken", "--max-new-tokens", 4]
    assert open_drafter(moved).record.target.model == str(deep_folder)
    assert cli(*generate).code == 0
    other_machine()
    refused = cli(*generate)
    assert refused.code == 2
    assert "--target" in refused.err
    assert cli(*generate, "--target", deep_folder).code == 0
    assert cli("check", moved, "--engine", "vllm").code == 0
    assert open_drafter(moved, str(deep_folder)).record.target.model == str(deep_folder)
    assert open_drafter(inside).record.target.model == str(deep_folder)  # its run knows


def test_targets_of_one_name_are_not_confused(deep_run, deep_folder, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    copies = [shutil.copytree(deep_folder, tmp_path / owner / "model") for owner in ("a", "b")]
    exports = [export_drafter(drafter, "vllm", copy.parent / "out", target=str(copy)) for copy in copies]
    assert [open_drafter(export.folder).record.target.model for export in exports] == list(map(str, copies))


def test_an_export_is_written_without_a_writable_home(deep_run, tmp_path, other_machine):
    (tmp_path / "another-user").write_text("no folder can be made here")
    other_machine()
    export = export_drafter(open_drafter(deep_run("eagle3")), "vllm", tmp_path / "out")
    assert json.loads((export.folder / "drafthead.json").read_text())["target_key"] is None


def test_a_user_without_a_home_gets_no_folder_named_tilde(deep_run, tmp_path, monkeypatch):
    drafter = open_drafter(deep_run("eagle3"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda user: {}[user])  # as in a container with an arbitrary user id
    export_drafter(drafter, "vllm", "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_card_names_template_arguments_and_quotes_only_switches(deep_run, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    generation = GenerationSettings(template_args={"persona": "You advise Ann Smith", "reasoning_effort": "low"})
    drafter = replace(drafter, record=drafter.record.model_copy(update={"generation": generation}))
    export_drafter(drafter, "vllm", tmp_path)
    assert files_naming(tmp_path, "Ann Smith") == ["drafthead.json"]
    assert '{"persona": "...", "reasoning_effort": "low"}' in (tmp_path / "README.md").read_text()


@pytest.mark.skipif(subprocess.run(["ln", "--version"], capture_output=True, check=False).returncode, reason="GNU ln")
def test_the_cards_command_works_in_the_exports_folder(deep_run, deep_folder, tmp_path):
    folder = shutil.copytree(deep_run("medusa") / "export/nxdi", tmp_path / "moved")
    (command,) = [line for line in (folder / "README.md").read_text().splitlines() if "inference_demo --" in line]
    command = command.replace(f"path/to/{deep_folder.name}", shlex.quote(str(deep_folder)))
    shell = f'inference_demo() {{ printf "%s\\n" "$@"; }}; {command}'
    words = subprocess.run(["sh", "-c", shell], cwd=folder, capture_output=True, text=True, check=True).stdout.split()
    model = folder / words[words.index("--model-path") + 1]
    assert (model / "medusa_heads.pt").is_file()
    assert (model / "model.safetensors").is_file()
    assert (folder / words[words.index("--medusa-tree-json") + 1]).is_file()
