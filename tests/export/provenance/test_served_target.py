"""An export notices when its target is no longer the one that was trained for."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.target.model import load_target
from support import tiny
from support.export_files import card_text
from support.runs import edit_json


@pytest.fixture
def run(deep_run, tmp_path):
    return shutil.copytree(deep_run("eagle3"), tmp_path / "run")


def fine_tune(folder):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: tensor * 1.05 for name, tensor in tensors.items() if "layers.1." in name}
    save_file(tensors | changed, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.slow
def test_weights_that_changed_in_place_are_named_and_lose_the_old_figures(cli, run, deep_folder, tmp_path):
    model = shutil.copytree(deep_folder, tmp_path / "model")
    stored = json.loads((run / "drafter/config.json").read_text())
    edit_json(run / "drafter/config.json", target=stored["target"] | {"model": str(model)})
    command = ["export", run, "--engine", "vllm", "--output", tmp_path / "out"]
    readme = tmp_path / "out/README.md"
    assert "differ" not in cli(*command).out
    assert "Acceptance length **" in readme.read_text()

    fine_tune(model)
    assert "The weights of the served target differ" in cli(*command).out
    assert "Not measured" in readme.read_text()
    assert "The weights of the served target differ" in readme.read_text()

    assert cli("eval", run, "--limit", 2, "--output", tmp_path / "eval").code == 0
    assert "differ" in cli(*command, "--evaluation", tmp_path / "eval").out
    assert "Acceptance length **" in readme.read_text()
    cli(*command, "--evaluation", tmp_path / "eval", "--target", deep_folder)
    assert "Not measured" in readme.read_text()  # the fine-tune's figures are not the original's either

    tiny.save(tiny.random_model(seed=5, num_hidden_layers=8), model)
    with pytest.raises(InputError, match="unrelated weights"):
        export_drafter(open_drafter(run), "vllm", tmp_path / "out")


def test_a_tokenizer_that_changed_in_place_is_refused_as_eval_refuses_it(run, deep_folder, tmp_path):
    model = shutil.copytree(deep_folder, tmp_path / "model")
    stored = json.loads((run / "drafter/config.json").read_text())
    edit_json(run / "drafter/config.json", target=stored["target"] | {"model": str(model)})
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(model)
    with pytest.raises(InputError, match="its tokenizer differs"):
        export_drafter(open_drafter(run), "vllm", tmp_path / "out")


def test_a_target_whose_tensors_are_converted_is_loaded_once_to_compare_it(deep_run, tmp_path, monkeypatch):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "num_hidden_layers": 8}
    model = tiny.save(tiny.random_model("qwen3_moe", **sizes), tmp_path / "model")
    drafter = open_drafter(deep_run("eagle3"))
    identity = load_target(TargetSettings(model=str(model))).identity
    drafter = replace(drafter, record=drafter.record.model_copy(update={"target": identity}), folder=None)

    def differs():
        return any("differ" in caution for caution in export_drafter(drafter, "vllm", tmp_path / "out").cautions)

    assert not differs()
    with monkeypatch.context() as patch:
        patch.setattr(AutoModelForCausalLM, "from_pretrained", None)
        assert not differs()
    fine_tune(model)
    assert differs()


def test_a_cast_of_the_target_is_no_change(deep_run, deep_folder, tmp_path):
    halved = tiny.save(AutoModelForCausalLM.from_pretrained(deep_folder, dtype=torch.float16), tmp_path / "halved")
    export = export_drafter(open_drafter(deep_run("eagle3")), "vllm", tmp_path / "out", target=str(halved))
    assert "The weights of" not in card_text(export)
    assert "Acceptance length **" in card_text(export)
