"""An export holds no local path."""

import shlex
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from support.export_files import (
    files_naming,
)
from support.methods import distinct_exports
from support.runs import edit_json


@distinct_exports
def test_no_file_of_an_export_names_a_local_folder(deep_run, deep_folder, method, engine):
    run = deep_run(method)
    for private in (deep_folder.parent.name, run.name):
        assert files_naming(run / "export" / engine, private) == []
    assert not list((run / "export").rglob("trained_on*"))


@pytest.mark.slow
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
