"""What a process sets up for its device, and which launchers it refuses."""

import os
from types import SimpleNamespace

import pytest
import torch

from drafthead.models import device


def test_attention_never_takes_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    device.process_state()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("kind", "setting"), [("mps", "1"), ("cuda", "0")])
def test_a_mac_loads_weights_on_one_thread(monkeypatch, kind, setting):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "0")
    monkeypatch.setattr(device, "PartialState", lambda cpu: SimpleNamespace(device=torch.device(kind)))
    device.process_state()
    assert os.environ["HF_DEACTIVATE_ASYNC_LOAD"] == setting


@pytest.mark.parametrize("variable", device.UNSUPPORTED_LAUNCHER_FLAGS)
def test_a_launcher_that_would_take_over_the_backward_pass_is_refused(
    cli, recipe_file, tmp_path, monkeypatch, variable
):
    monkeypatch.setenv(variable, "true")
    result = cli("run", recipe_file, f"output={tmp_path / 'run'}")
    assert result.code == 2
    assert "train.fsdp=true" in result.err
    assert not list(tmp_path.glob("run/data/*"))
