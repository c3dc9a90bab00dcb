import json
import shutil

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


def test_a_targets_own_code_runs_only_when_asked_for(cli, recipe_file, target_folder, tmp_path, monkeypatch):
    folder, run, witness = shutil.copytree(target_folder, tmp_path / "model"), tmp_path / "run", tmp_path / "witness"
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
