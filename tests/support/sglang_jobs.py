"""Give jobs to SGLang's own code, which `tests/engines/sglang_runner.py` runs in another environment."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.export.deploy.places import Places
from drafthead.export.engines.sglang.engine import ENGINE
from drafthead.export.exporter import export_drafter
from drafthead.models.target.model import load_target
from support import tiny
from support.runs import ROOT, edit_json

PYTHON = os.environ.get("DRAFTHEAD_SGLANG_PYTHON")
NEEDS_SGLANG = [pytest.mark.outside, pytest.mark.skipif(not PYTHON, reason="run `make test-sglang`")]

TOKENS = torch.randint(4, 300, [24], generator=torch.Generator().manual_seed(0)).tolist()
PROMPT_LENGTH = 9

CUDA = {"is_cuda": True, "has_flashinfer": True}
GPUS = {
    "Ada": CUDA | {"device_sm": 89, "device_capability": [8, 9]},
    "Hopper": CUDA | {"device_sm": 90, "device_capability": [9, 0], "is_sm90": True, "is_hopper_with_cuda_12_3": True},
    "Blackwell": CUDA | {"device_sm": 100, "device_capability": [10, 0], "is_sm100": True, "is_blackwell": True},
}


def rope(rope_type, **more):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0, **more}}


# By name: the family of an untrained target, and what its config changes.
TARGETS = {
    "llama": ("llama", {}),
    "bfloat16": ("llama", {"dtype": "bfloat16"}),
    "llama3_rope": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "yarn": ("llama", rope("yarn", original_max_position_embeddings=128)),
    "linear_rope": ("llama", rope("linear")),
    "dynamic_rope": ("llama", rope("dynamic")),  # SGLang gives it a longer context than its position limit
    "mistral": ("mistral", {"sliding_window": None}),
    "phi3": ("phi3", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma3": ("gemma3_text", {"sliding_window": 5}),
}


def with_config(**changes):
    """Return a function that changes these keys of an export's config."""
    return lambda folder: edit_json(folder / "config.json", **changes)


def without_tensor(name):
    """Return a function that takes this tensor out of an export."""

    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        del tensors[name]
        save_file(tensors, folder / "model.safetensors")

    return damage


class Jobs:
    """Collects jobs for `sglang_runner.py`, runs them, and gives their reports by name."""

    def __init__(self, folder):
        self.folder = folder
        self.jobs = []
        self.drafters = {}
        self.targets = {}  # by their folders

    def add(self, name, task, folder=None, **inputs):
        places = {"folder": str(folder or self.folder), "output": str(self.folder / name)}
        self.jobs.append({"task": task, **places, **inputs})

    def target(self, name):
        """Return one of `TARGETS`."""
        family, changes = TARGETS[name]
        folder = self.folder / "targets" / name
        if not folder.exists():
            tiny.save(tiny.random_model(family, num_hidden_layers=8, initializer_range=0.1, **changes), folder)
        return self.load_target(str(folder))

    def load_target(self, model):
        """Return the target of this name, which is loaded once."""
        if model not in self.targets:
            self.targets[model] = load_target(TargetSettings(model=model, dtype="float32"))
        return self.targets[model]

    def add_export(self, name, drafter, task="run_models", depth=3, **inputs):
        """Run the command on an export's card, in the export's folder."""
        folder = self.folder / name
        if not folder.exists():
            export_drafter(drafter, "sglang", folder, settings=ExportSettings(sglang={"depth": depth}))
        self.drafters[name] = drafter
        target = drafter.record.target.model
        command = re.search(r"^sglang serve .*$", (folder / "README.md").read_text(), re.MULTILINE)[0]
        words = shlex.split(command.replace(f"path/to/{Path(target).name}", target))
        self.add(name, task, folder, command=words, tokens=TOKENS, prompt_length=PROMPT_LENGTH, **inputs)

    def add_pod(self, name, export, platform, drafting, record=None, **settings):
        """Parse the command of a pod whose files lie here. With nothing to draft, that is the baseline's."""
        drafter = self.drafters[export]
        record = record or drafter.record
        serving = ExportSettings(sglang=settings).serving(
            "sglang", drafter.network.config.method, target=record.target, drafting=drafting
        )
        deployment = ENGINE.deployment(record, serving, Places.on_this_machine(record, serving.settings, "."))
        command = deployment.speculative if drafting else deployment.baseline
        self.add(name, "resolve_arguments", self.folder / export, command=command, platform=platform)

    def run(self):
        file = self.folder / "jobs.json"
        file.write_text(json.dumps(self.jobs))
        command = [ROOT / PYTHON, ROOT / "tests/engines/sglang_runner.py", file]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-4000:]

    def report(self, name):
        report = json.loads((self.folder / f"{name}.json").read_text())
        assert "error" not in report, report["error"]
        return report
