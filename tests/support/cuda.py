"""Run code on a CUDA device, simulated or real, in a process of its own."""

import json
import platform
import sys
from types import SimpleNamespace

import pytest
import torch

from support.forked import fork_server, forked
from support.runs import ROOT, python

SIMULATED_TORCH = "2.13.0+cpu"
NEEDS_SIMULATION = pytest.mark.skipif(
    (torch.__version__, sys.platform, platform.machine()) != (SIMULATED_TORCH, "linux", "x86_64"),
    reason=f"the simulated CUDA device depends on the binary layout of torch {SIMULATED_TORCH} on x86 Linux",
)
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ON_GPU = [pytest.mark.gpu, NEEDS_GPU]
ENVIRONMENT = {"ACCELERATE_USE_CPU": "false", "HF_HUB_OFFLINE": "1"}


def simulated(*command, devices=1, valueless=False, **environment):
    """Run a module or script on simulated devices, and return the finished process."""
    options = ["--devices", devices, *["--valueless"] * valueless]
    server = fork_server("support.simulated_cuda", *options, **ENVIRONMENT)
    arguments = command if str(command[0]).endswith(".py") else ["-m", *command]
    return forked(*arguments, server=server, cwd=ROOT / "tests", **ENVIRONMENT | environment)


def on_gpu(*command, **environment):
    """Run a module on the GPU. Where the tests themselves run on a simulated one, so does the module."""
    if "support.simulated_cuda" in sys.modules:
        return simulated(*command, **environment)
    return python("-m", *command, cwd=ROOT / "tests", **ENVIRONMENT | environment)


def last_json(done):
    """Return what a process that succeeded printed last."""
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1], object_hook=lambda keys: SimpleNamespace(**keys))


def commands(launch, *lines, **options):
    """Run these command lines of `drafthead` in one process, and return what `support.cuda_commands` says of each."""
    return last_json(launch("support.cuda_commands", json.dumps([list(map(str, line)) for line in lines]), **options))
