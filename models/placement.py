"""Where a target's weights go as it loads, and in what form."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from drafthead.configs.schema import TargetSettings
from drafthead.errors import InputError
from drafthead.models.device import device_memory, process, target_dtype
from drafthead.models.target_files import TargetFiles

MOST_OF_A_DEVICE = 0.7  # beyond this share, the weights leave too little room for keys and values
QUANTIZED_BYTES = {"4bit": 0.5 + 4 / 64, "8bit": 1.0, "fp8": 1.0, "mxfp4": 0.5 + 1 / 32}  # a weight, with its scale


def takes_all_devices(
    settings: TargetSettings, device: torch.device, memory: float, weight_bytes: Callable[[], float]
) -> bool:
    """Of a machine, and not one. The size is asked for only if it decides, as that may fetch the weights."""
    return bool(settings.device_map) or (device.type == "cuda" and weight_bytes() > MOST_OF_A_DEVICE * memory)


def is_spread(settings: TargetSettings, files: TargetFiles) -> bool:
    device = process().device
    each = QUANTIZED_BYTES.get(str(settings.quantization)) or target_dtype(settings.dtype, device).itemsize

    def weight_bytes() -> float:
        return (files.is_quantized and files.weights.size_in_bytes()) or files.facts.parameters * each

    return takes_all_devices(settings, device, device_memory(device), weight_bytes)


def loading_options(settings: TargetSettings, files: TargetFiles) -> dict[str, Any]:
    device = process().device
    spread = settings.device_map if isinstance(settings.device_map, dict) else "auto"
    if spread == "auto" and torch.cuda.device_count() > 1:
        spread = "balanced_low_0"  # the drafter trains on the first
    options = {
        "dtype": target_dtype(settings.dtype, device),
        "device_map": spread if is_spread(settings, files) else device,
    }
    if not settings.quantization:
        return options
    if not find_spec("bitsandbytes"):
        raise InputError("target.quantization needs bitsandbytes", "Run `pip install bitsandbytes`.")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": options["dtype"]}
    bits: dict[str, Any] = four if settings.quantization == "4bit" else {"load_in_8bit": True}
    return options | {"quantization_config": BitsAndBytesConfig(**bits)}
