"""The arithmetic that the target's passes and a drafter's training need, and how fast a device does it."""

import timeit
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.models.costs.sizes import Size, drafter_size
from drafthead.models.drafters.base import Drafter

LONG_ENOUGH = 0.005  # seconds of one product, beside which starting it costs nothing


class Text(NamedTuple):
    rows: float
    anchors: float
    length: float  # of the document of an average row


def pass_flops(target: Size, text: Text) -> float:
    """Through the target's layers. On average a row attends to half of its document."""
    return text.rows * 2 * (target.active + target.width * target.layers * text.length)


def target_flops(target: Size, text: Text, live: bool, joint: bool) -> float:
    """A jointly trained target also runs forward and backward, and is held to the original's logits."""
    return (live + 2 * joint) * pass_flops(target, text) + joint * 6 * target.head * text.anchors


def drafter_flops(drafter: Drafter, depth: int, taught: int, teacher_width: int, text: Text) -> float:
    """A weight costs a row 2 FLOPs forward, 2 for the gradient at its input and, if it is trained, 2 for its own.

    Only what the loss needs is counted: nothing that is recomputed, and no more of prompt rows than `read`.
    """
    size, head, entry = drafter_size(drafter, "vllm"), drafter.head(0), drafter.entry_weights()
    is_model = bool(drafter.config.language_model)
    # A model with a frozen head trains only an adapter, and Medusa's blocks hand nothing back to the target.
    body = 4 if (is_model and not head.requires_grad) or not size.cached else 6
    attention = 6 * size.width * size.layers * text.length * bool(size.cached)
    layers = (body * (size.body - entry) + attention) * (text.rows if is_model else text.anchors * depth)
    layers -= body * drafter.shared_weights() * text.anchors * (depth - 1)
    logits = taught * (depth * (4 + 2 * head.requires_grad) * size.width + 2 * teacher_width)
    return 4 * entry * text.rows + layers + logits * text.anchors


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """What `torch.mm` does in a second on this device: the best of a few tries, on matrices that keep it busy."""
    generator = torch.Generator(device).manual_seed(0)  # of its own, so that measuring changes no run
    for size in (256, 512, 1024, 2048, 4096, 8192):
        square = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
        seconds = min(timeit.repeat(partial(_multiply, square), repeat=4, number=1))
        if seconds > LONG_ENOUGH:
            break
    return 2 * size**3 / seconds


def _multiply(square: Tensor) -> None:
    (square @ square)[0, 0].item()  # reading waits for the device
