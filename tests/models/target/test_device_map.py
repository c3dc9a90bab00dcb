"""Where a large target's layers go."""

from collections import Counter

import pytest
import torch
from accelerate.utils import check_device_map
from transformers import AutoConfig

from drafthead.configs.sections.target import TargetSettings
from drafthead.models.files import loading
from drafthead.models.target.device_map import even_map, takes_all_devices
from support.shapes import LLAMA_70B

H100 = 80e9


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
