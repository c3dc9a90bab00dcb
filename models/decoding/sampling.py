"""Choose the target's next token, by the recipe's settings and nothing else."""

import numpy as np
import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings


def uniform_draws(prompt: list[int], count: int, seed: int, stream: int = 0) -> Tensor:
    """Return a reply's uniform random numbers, one for each token. Each `stream` is independent of the others.

    They follow from the prompt, so the reply is the same in any batch, on any rank, and with or without a drafter.
    """
    generator = np.random.Generator(np.random.PCG64([seed, *prompt]).jumped(stream))
    return torch.from_numpy(generator.random(count, dtype=np.float32))


def choose_tokens(logits: Tensor, settings: GenerationSettings, uniform: Tensor) -> Tensor:
    """Return one token for each row of `logits` [rows, vocabulary], given a `uniform` number in [0, 1) for each."""
    if settings.temperature == 0:
        return logits.argmax(-1)
    weights, ids = _candidates(logits, settings)
    index = sample_index(weights, uniform)
    return index if ids is None else ids.gather(-1, index[:, None]).squeeze(-1)


def target_probs(logits: Tensor, settings: GenerationSettings) -> Tensor:
    """Return the probabilities [rows, vocabulary] with which `choose_tokens` samples above temperature 0."""
    weights, ids = _candidates(logits, settings)
    probs = weights / weights.sum(-1, keepdim=True)
    return probs if ids is None else torch.zeros_like(logits).scatter(-1, ids, probs)


def draft_probs(logits: Tensor, settings: GenerationSettings) -> Tensor:
    """Return the probabilities of sampled drafts. As in vLLM, they follow the temperature, but not top-k or top-p."""
    return (logits.float() / settings.temperature).softmax(-1)


def sample_index(weights: Tensor, uniform: Tensor) -> Tensor:
    """Return an index for each row, drawn in proportion to its weights by its `uniform` number."""
    cumulative = weights.cumsum(-1)
    # 1 - u is in (0, 1], so the first entry that reaches it has a weight above zero.
    thresholds = (1 - uniform.to(weights.device))[:, None] * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, thresholds)
    return index.clamp(max=weights.shape[-1] - 1).squeeze(-1)  # The caller reports logits that are not finite.


def _candidates(logits: Tensor, settings: GenerationSettings) -> tuple[Tensor, Tensor | None]:
    """Return the weights that top-k and top-p leave, and their token ids if they have been reordered."""
    ids = None
    if settings.top_k or settings.top_p < 1:
        vocab_size = logits.shape[-1]
        logits, ids = logits.topk(min(settings.top_k or vocab_size, vocab_size))
    weights = (logits / settings.temperature).softmax(-1)
    if settings.top_p < 1:
        mass_before = weights.cumsum(-1) - weights
        weights = weights.masked_fill(mass_before >= settings.top_p, 0)
    return weights, ids
