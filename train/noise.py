"""Noise on the features that a drafter reads, so that it learns to cope with its own imperfect ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drafthead.models.batch import Batch


def with_noise(batch: Batch, amount: float, seeds: Sequence[Sequence[int]]) -> Batch:
    """Uniform noise of up to `amount` times each row's RMS, so that one setting suits targets of any scale.

    Each document has its own seed: its noise does not depend on the rank or micro-batch that it lands in.
    """
    if not amount:
        return batch
    device = batch.tokens.device
    words = [int(np.random.SeedSequence(seed).generate_state(1)[0]) for seed in seeds]
    generators = [torch.Generator(device).manual_seed(word) for word in words]

    def jitter(state: Tensor) -> Tensor:
        noise = torch.empty_like(state, dtype=torch.float32)
        for span, generator in zip(batch.spans, generators, strict=True):
            noise[span.rows].uniform_(-amount, amount, generator=generator)
        return state + noise * state.float().square().mean(-1, keepdim=True).sqrt()

    return replace(batch, features=batch.features.map(jitter))
