"""The device of this process, and the number format that suits it."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor

from drafthead.errors import CheckError, InputError, first_line, is_out_of_memory

# Each would take over the backward pass, and scale or accumulate the gradient by rules of its own.
FOREIGN_TRAINERS = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}


def process() -> PartialState:
    """This rank and its device. Without a launcher it is the only one."""
    for variable, name in FOREIGN_TRAINERS.items():
        if parse_flag_from_env(variable):
            cure = "Launch with `--multi_gpu` and no such config. To shard the target, set train.fsdp=true."
            raise InputError(f"The launcher asks for {name}, which drafthead does not train with", cure)
    # cuDNN's attention makes a plan for each new length, and lengths change at every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if "ACCELERATE_USE_FSDP" in os.environ:  # Accelerate would shard the drafter, and transformers load empty layers
        os.environ["DRAFTHEAD_FSDP"] = os.environ.pop("ACCELERATE_USE_FSDP")
    # Accelerate joins CPU ranks only when told that they are CPU ranks; else each would train alone.
    state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available())
    if state.device.type == "mps":  # transformers loads weights on several threads, and Metal aborts when two call it
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    return state


def launched_for_fsdp() -> bool:
    process()
    return bool(parse_flag_from_env("DRAFTHEAD_FSDP"))


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def device_memory(device: torch.device) -> int:
    gpu = device.type == "cuda"
    return int(torch.cuda.get_device_properties(device).total_memory if gpu else psutil.virtual_memory().total)


@contextmanager
def if_out_of_memory(doing: str, cure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = f"Out of memory while {doing} ({first_line(error).partition('. GPU')[0][-160:]})"
        raise CheckError(f"{cause}; all that was saved is kept", f"{cure} Then run again to go on.") from None


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16. Where it is emulated it is several times slower."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return False


def training_precision(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    return "bfloat16" if has_fast_bfloat16(device) else "float32"


def target_dtype(requested: str, device: torch.device) -> torch.dtype:
    if requested == "auto":
        # On a CPU, float32 keeps replay and decoding exactly equal.
        requested = "float32" if device.type == "cpu" else training_precision("auto", device)
    return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[requested]


# Copies between the host and a device. An ordinary copy to a GPU makes the host wait until the GPU is idle.


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on this device. A copy from the host to a GPU is only queued, through pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return copies on the host that later changes do not reach. Each GPU is waited for once."""
    copies = {name: tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True) for name, tensor in tensors.items()}
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return copies
