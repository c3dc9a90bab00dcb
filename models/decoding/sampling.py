"""Choose the target's next token, by the recipe's settings and nothing else."""

import numpy as np
import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings


def draws(prompt: list[int], count: int, seed: int, stream: int = 0) -> Tensor:
    """A reply's random numbers, one per token. Other streams than 0 are independent of those.

    They follow from the prompt, so the reply is the same in any batch, on any rank, with or without a drafter.
    """
    generator = np.random.Generator(np.random.PCG64([seed, *prompt]).jumped(stream))
    return torch.from_numpy(generator.random(count, dtype=np.float32))


def choose(logits: Tensor, settings: GenerationSettings, uniform: Tensor) -> Tensor:
    """One token for each row of `logits` [rows, vocabulary], given a number in [0, 1) for each."""
    if settings.temperature == 0:
        return logits.argmax(-1)
    weights, ids = _candidates(logits, settings)
    index = pick(weights, uniform)
    return index if ids is None else ids.gather(-1, index[:, None]).squeeze(-1)


def law(logits: Tensor, settings: GenerationSettings) -> Tensor:
    """[rows, vocabulary]: the probabilities with which `choose` samples, above temperature 0."""
    weights, ids = _candidates(logits, settings)
    weights = weights / weights.sum(-1, keepdim=True)
    return weights if ids is None else torch.zeros_like(logits).scatter(-1, ids, weights)


def draft_law(logits: Tensor, settings: GenerationSettings) -> Tensor:
    """As in vLLM, sampled drafts follow the target's temperature, and not its top-k or top-p."""
    return (logits.float() / settings.temperature).softmax(-1)


def pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """An index for each row, in proportion to its weights."""
    cumulative = weights.cumsum(-1)
    # 1 - u is in (0, 1], so the first entry that reaches it has a weight above zero.
    index = torch.searchsorted(cumulative, (1 - uniform.to(weights.device))[:, None] * cumulative[:, -1:])
    return index.clamp(max=weights.shape[-1] - 1).squeeze(-1)  # non-finite logits are reported by the caller


def _candidates(logits: Tensor, settings: GenerationSettings) -> tuple[Tensor, Tensor | None]:
    """The weights left by top-k and top-p, and their token ids if they have been reordered."""
    ids = None
    if settings.top_k or settings.top_p < 1:
        logits, ids = logits.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1]))
    weights = (logits / settings.temperature).softmax(-1)
    return weights * (weights.cumsum(-1) - weights < settings.top_p) if settings.top_p < 1 else weights, ids
