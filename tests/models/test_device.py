"""What a process sets up for its device, what it refuses, and where a large target's layers go."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from accelerate.utils import check_device_map
from transformers import AutoConfig
from transformers.integrations import hub_kernels

from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import InputError
from drafthead.models import device
from drafthead.models.files import loading
from drafthead.models.target.device_map import even_map, takes_all_devices
from support.shapes import LLAMA_70B

H100 = 80e9


def test_attention_never_takes_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    device.process()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("kind", "setting"), [("mps", "1"), ("cuda", "0")])
def test_a_mac_loads_weights_on_one_thread(monkeypatch, kind, setting):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "0")
    monkeypatch.setattr(device, "PartialState", lambda cpu: SimpleNamespace(device=torch.device(kind)))
    device.process()
    assert os.environ["HF_DEACTIVATE_ASYNC_LOAD"] == setting


@pytest.mark.parametrize("variable", device.FOREIGN_TRAINERS)
def test_a_launcher_that_would_take_over_the_backward_pass_is_refused(
    cli, recipe_file, tmp_path, monkeypatch, variable
):
    monkeypatch.setenv(variable, "true")
    done = cli("run", recipe_file, f"output={tmp_path / 'run'}")
    assert done.code == 2
    assert "train.fsdp=true" in done.err
    assert not list(tmp_path.glob("run/data/*"))


def test_a_kernel_is_fetched_only_when_it_is_asked_for(monkeypatch):
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda name, **_: fetched.append(name), raising=False)
    monkeypatch.delenv(loading.KERNELS_VARIABLE, raising=False)
    loading._guard_hub_kernels.__wrapped__()
    with pytest.raises(InputError, match=r"(?s)`some/kernel`.*USE_HUB_KERNELS=1"):
        hub_kernels.get_kernel_hub("some/kernel")
    monkeypatch.setenv(loading.KERNELS_VARIABLE, "1")
    hub_kernels.get_kernel_hub("other/kernel")
    assert fetched == ["other/kernel"]


@pytest.mark.parametrize(
    ("devices", "layers"),
    [
        (1, {0: 39, "cpu": 41}),
        (2, {0: 39, 1: 40, "cpu": 1}),
        (3, {0: 26, 1: 27, 2: 27}),
        (4, {0: 20, 1: 20, 2: 20, 3: 20}),
    ],
)
def test_the_layers_of_llama_70b_are_shared_evenly_and_fill_no_device(devices, layers):
    with torch.device("meta"):
        model = loading.from_config(AutoConfig.for_model("llama", **LLAMA_70B))
    places = even_map(model, 2 * model.num_parameters(), devices, H100)
    check_device_map(model, places)  # every tensor has a place
    assert Counter(place for name, place in places.items() if ".layers." in name) == layers
    assert places["model.embed_tokens"] == places["lm_head"] == 0


@pytest.mark.parametrize(
    ("rank_count", "weights", "token_bytes", "spread"),
    [(8, 61e9, 96e3, False), (1, 61e9, 96e3, True), (8, 65.5e9, 256e3, True), (8, 50e9, 1e6, False)],
)
def test_a_target_is_spread_only_if_that_costs_no_rank_its_work(rank_count, weights, token_bytes, spread):
    arguments = TargetSettings(model="any"), torch.device("cuda"), H100, rank_count, lambda: weights, token_bytes
    assert takes_all_devices(*arguments) == spread
