"""Choose the target's next token, by the recipe's settings and nothing else."""

import numpy as np
import torch
from torch import Tensor

from drafthead.configs.schema import GenerationSettings


def draws(prompt: list[int], count: int, seed: int) -> Tensor:
    """A reply's random numbers, one per token.

    They follow from the prompt, so the reply is the same in any batch, on any rank, with or without a drafter.
    """
    return torch.from_numpy(np.random.default_rng([seed, *prompt]).random(count, dtype=np.float32))


def choose(logits: Tensor, settings: GenerationSettings, uniform: Tensor) -> Tensor:
    """One token for each row of `logits` [rows, vocabulary], given a number in [0, 1) for each."""
    if settings.temperature == 0:
        return logits.argmax(-1)
    ids = None
    if settings.top_k or settings.top_p < 1:
        logits, ids = logits.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = (logits / settings.temperature).softmax(-1)
    if settings.top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < settings.top_p)
    cumulative = probabilities.cumsum(-1)
    # 1 - u is in (0, 1], so the first entry that reaches it has a probability above zero.
    index = torch.searchsorted(cumulative, (1 - uniform.to(logits.device))[:, None] * cumulative[:, -1:])
    index = index.clamp(max=logits.shape[-1] - 1)  # non-finite logits are reported by the caller
    return (index if ids is None else ids.gather(-1, index)).squeeze(-1)
