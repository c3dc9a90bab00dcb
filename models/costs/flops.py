"""The arithmetic that the target's passes and a drafter's training need, and how fast a device does it."""

import timeit
from functools import partial

import torch
from torch import Tensor

from drafthead.models.costs.sizes import Size
from drafthead.models.costs.text import Text
from drafthead.models.drafters.base import Drafter

LONG_ENOUGH = 0.005  # the seconds of one product, beside which starting it costs nothing


def pass_flops(target: Size, text: Text) -> float:
    """Return the arithmetic of one forward pass through the target's layers."""
    return text.rows * (2 * target.active + target.cache.flops_per_token(0, text.length))


def target_flops(target: Size, text: Text, live: bool, joint: bool) -> float:
    """Return the target's arithmetic in training: a pass for live hidden states, and more if it is trained jointly."""
    flops = pass_flops(target, text) if live else 0.0
    if joint:  # it also runs forward and backward with its adapter, and is held to the original's logits
        flops += 2 * pass_flops(target, text) + 6 * target.head * text.anchors
    return flops


def drafter_flops(drafter: Drafter, depth: int, loss_vocab_size: int, teacher_width: int, text: Text) -> float:
    """Return the arithmetic of training a drafter on this text, with the loss and without anything recomputed."""
    flops_per_weight = 6 if drafter.head(0).requires_grad else 4
    # Neighbouring anchors share the teacher's logits. Sampled ones may lie so far apart that each depth needs its own.
    teacher_rows = 1 if drafter.config.max_anchors is None else min(depth, text.rows / max(text.anchors, 1))
    head_flops = flops_per_weight * drafter.config.hidden_size + 6 * drafter.bias_rank
    flops_per_logit = depth * head_flops + teacher_rows * 2 * teacher_width
    return drafter.training_flops(text, depth) + loss_vocab_size * flops_per_logit * text.anchors


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return what `torch.mm` does in a second on this device: the best of a few tries, on matrices that fill it."""
    generator = torch.Generator(device).manual_seed(0)  # of its own, so that measuring changes no run
    for size in (256, 512, 1024, 2048, 4096, 8192):
        square = torch.randn(size, size, generator=generator, device=device, dtype=dtype)
        seconds = min(timeit.repeat(partial(_multiply, square), repeat=4, number=1))
        if seconds > LONG_ENOUGH:
            break
    return 2 * size**3 / seconds


def _multiply(square: Tensor) -> None:
    (square @ square)[0, 0].item()  # reading waits for the device
