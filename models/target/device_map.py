"""Where a target's weights go as it loads, and in what form."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from drafthead.configs.schema import Recipe
from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import InputError
from drafthead.models import ranks
from drafthead.models.causal_lm import layers_of
from drafthead.models.costs.cache_size import cache_size
from drafthead.models.device import device_memory, process, target_dtype
from drafthead.models.target.files import TargetFiles

MOST_OF_A_DEVICE = 0.7  # beyond this share, the weights may leave too little room for anything else
USABLE = 0.9  # of a device's memory, as its allocator needs slack
WRITING_TOKENS = 2**16  # a key-value cache of this many is enough to write replies at a fair speed
QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1.0, "fp8": 1.0, "mxfp4": 0.5 + 1 / 32}  # a weight, with its scale


def takes_all_devices(
    settings: TargetSettings,
    device: torch.device,
    memory: float,
    rank_count: int,
    weight_bytes: Callable[[], float],
    token_bytes: float,
) -> bool:
    """Return whether one copy of the target is spread over a machine's devices.

    `token_bytes` is the size of one token's keys and values. The weights' size is asked for only if it decides, as
    that may fetch them.
    """
    if settings.device_map or device.type != "cuda":
        return bool(settings.device_map)
    # Spreading leaves all ranks but one idle, so each keeps its own copy for as long as it can write with it.
    ranks_can_write = rank_count > 1 and weight_bytes() + WRITING_TOKENS * token_bytes <= USABLE * memory
    return weight_bytes() > MOST_OF_A_DEVICE * memory and not ranks_can_write


def is_spread(settings: TargetSettings, files: TargetFiles) -> bool:
    """Return whether the target takes all of this machine's devices."""
    device = process().device
    token_bytes = cache_size(files.config).per_slot * target_dtype(settings.dtype, device).itemsize
    return takes_all_devices(
        settings, device, device_memory(device), ranks.count(), lambda: weight_bytes(settings, files), token_bytes
    )


def may_shard(recipe: Recipe) -> bool:
    """Return whether the ranks may divide the target's layers among them while they train."""
    return not (recipe.train.joint or recipe.target.quantization or recipe.train.fsdp is False)


def weight_bytes(settings: TargetSettings, files: TargetFiles) -> float:
    """Return the size of the target once it is loaded."""
    each = QUANTIZED_BYTES.get(str(settings.quantization)) or target_dtype(settings.dtype, process().device).itemsize
    return (files.is_quantized and files.weights.size_in_bytes()) or files.facts.parameters * each


def layers_by_device(layers: int, devices: int) -> list[int]:
    """Return how many layers each device gets. The first gets no more than any other, as the drafter trains there."""
    return [(layers + device) // devices for device in range(devices)]


def even_map(model: PreTrainedModel, size: float, devices: int, memory: float) -> dict[str, int | str]:
    """Return a device map that shares the layers of a model of `size` bytes evenly, and puts the rest on the first.

    Layers that find no room on their device stay on the CPU. transformers' own maps are uneven: they fill some
    devices to the brim, and leave those no room for keys and values.
    """
    layers = layers_of(str(model.name_or_path), model)
    path = next(name for name, module in model.named_modules() if module is layers)
    in_layers = size * _weights(layers) / _weights(model)
    places: list[int | str] = []
    for device, share in enumerate(layers_by_device(len(layers), devices)):
        room = USABLE * memory - (size - in_layers if device == 0 else 0)
        fitting = min(share, max(0, int(room / in_layers * len(layers))))
        places += [device] * fitting + ["cpu"] * (share - fitting)
    return dict.fromkeys(_beside(model, path), 0) | {f"{path}.{i}": place for i, place in enumerate(places)}


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _beside(model: nn.Module, path: str) -> list[str]:
    """Return the names of the largest modules and tensors that make up the model without the module at `path`."""
    names, steps = [], path.split(".")
    for depth, step in enumerate(steps):
        parent = model.get_submodule(".".join(steps[:depth]))
        parts = *parent.named_children(), *parent.named_parameters(recurse=False), *parent.named_buffers(recurse=False)
        names += [".".join([*steps[:depth], name]) for name, _ in parts if name != step]
    return names


def _device_map(settings: TargetSettings, files: TargetFiles) -> object:
    device = process().device
    if isinstance(settings.device_map, dict):
        return settings.device_map
    if not is_spread(settings, files):
        return device
    if device.type != "cuda":
        return "auto"
    devices = torch.cuda.device_count()
    memory = min(device_memory(torch.device("cuda", index)) for index in range(devices))
    return even_map(files.skeleton, weight_bytes(settings, files), devices, memory)


def loading_options(settings: TargetSettings, files: TargetFiles) -> dict[str, Any]:
    """Return the arguments with which transformers loads the target."""
    options = {"dtype": target_dtype(settings.dtype, process().device), "device_map": _device_map(settings, files)}
    if not settings.quantization:
        return options
    if not find_spec("bitsandbytes"):
        raise InputError("target.quantization needs bitsandbytes", "Run `pip install bitsandbytes`.")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": options["dtype"]}
    bits: dict[str, Any] = four if settings.quantization == "4bit" else {"load_in_8bit": True}
    return options | {"quantization_config": BitsAndBytesConfig(**bits)}
