"""Run a transformers model over a packed batch, so that no document sees another in any architecture."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from drafthead.models.batch import Batch
from drafthead.models.causal_lm import decoder_of, input_device

SHORTEST_SHARE = 0.75  # of the longest document of a pass


def like_lengths(lengths: Sequence[int], budget: float = math.inf) -> list[list[int]]:
    """Group the indices of texts so that little is padding, and no group of several exceeds a budget of tokens."""
    groups: list[list[int]] = []
    for text in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[groups[-1][0]] if groups else math.inf
        if lengths[text] >= SHORTEST_SHARE * longest and longest * (len(groups[-1]) + 1) <= budget:
            groups[-1].append(text)
        else:
            groups.append([text])
    return groups


def final_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """[rows, hidden], with gradients. Documents of like length share a pass, padded on the right: no mask needed."""
    texts = batch.tokens.to(input_device(model)).split(batch.lengths)
    states: dict[int, Tensor] = {}
    for group in like_lengths(batch.lengths):
        padded = nn.utils.rnn.pad_sequence([texts[i] for i in group], batch_first=True)
        output = decoder_of(model)(input_ids=padded, use_cache=False).last_hidden_state
        states |= {i: rows[: len(texts[i])] for i, rows in zip(group, output, strict=True)}
    return torch.cat([states[i] for i in range(len(texts))]).to(batch.tokens.device, torch.float32)
