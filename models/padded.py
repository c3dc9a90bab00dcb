"""Run a transformers model over a packed batch, so that no document sees another in any architecture."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from drafthead.models.architecture import decoder_of
from drafthead.models.batch import Batch

SHORTEST_SHARE = 0.75  # of the longest document of a pass


def final_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """[rows, hidden], with gradients. Documents of like length share a pass, padded on the right: no mask needed."""
    texts = [batch.tokens[span.rows] for span in batch.spans]
    left = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
    states: dict[int, Tensor] = {}
    while group := [i for i in left if len(texts[i]) >= SHORTEST_SHARE * len(texts[left[0]])]:
        padded = nn.utils.rnn.pad_sequence([texts[i] for i in group], batch_first=True)
        output = decoder_of(model)(input_ids=padded, use_cache=False).last_hidden_state
        states |= {i: rows[: len(texts[i])] for i, rows in zip(group, output, strict=True)}
        left = left[len(group) :]
    return torch.cat([states[i] for i in range(len(texts))]).float()
