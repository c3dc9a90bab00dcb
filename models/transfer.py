"""Copies between the host and a device. An ordinary copy to a GPU makes the host wait until the GPU is idle."""

from collections.abc import Mapping

import torch
from torch import Tensor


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
