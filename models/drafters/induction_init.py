"""Start an EAGLE layer's attention as induction heads: find the newest token earlier on, and propose what followed it.

Replies repeat themselves and their prompts, and from random weights it takes much data to learn this. A slot's
input is [embedding of the next token, features of its own token]. So a query spells the newest token, a key spells
the slot's own token as far as a linear fit can read it from the features, and a value spells the token after that.
"""

import math

import torch
from torch import Tensor

from drafthead.models.drafters.attention import Attention

SHARPNESS = 1.5  # of queries and keys
GAIN = 2.0  # the length of a copied token, relative to the state that it is added to
ONE_HEAD_IN = 3


@torch.no_grad()
def wire_induction_heads(
    attention: Attention, vocabulary: Tensor, head: Tensor, tokens: Tensor, states: Tensor, state_length: float
) -> None:
    """`vocabulary` and `head` are each draft token's embedding and head row; `tokens` and `states` are the embeddings
    and features of sample rows. All but `head` are normed as the layer norms them.
    """
    size, hidden = attention.head_size, head.shape[1]
    queries, keys, values = (
        projection.weight.view(-1, size, 2 * hidden)
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    outputs = attention.o_proj.weight.mul_(0.1).view(hidden, -1, size)  # quiet, or the other heads drown the copy
    group = len(queries) // len(keys)
    # The other heads start by attending to like inputs nearby (mimetic initialisation).
    queries.copy_(keys.mul_(3**0.5).repeat_interleave(group, 0))

    wired = range(0, len(keys), math.ceil(ONE_HEAD_IN / group))
    spelling = _spelling(vocabulary, len(wired) * size)
    own_token = fit(states, tokens @ spelling.T, ridge=0.03)
    directions = torch.nn.functional.normalize(head - head.mean(0), dim=1)
    proposal = fit(vocabulary @ spelling.T, directions, ridge=0.03) * GAIN * state_length
    # RoPE turns these dimensions slowest, so a match holds at any distance.
    slow = torch.arange(size)[torch.arange(size) % (size // 2) >= size // 4]
    for i, key_head in enumerate(wired):
        query_head, share = key_head * group, slice(i, None, len(wired))
        queries[query_head], queries[query_head : query_head + group, slow] = 0, 0
        keys[key_head, slow], values[key_head] = 0, 0
        queries[query_head, slow, :hidden] = spelling[share][: len(slow)] * SHARPNESS
        keys[key_head, slow, hidden:] = own_token[share][: len(slow)] * SHARPNESS
        values[key_head, :, :hidden] = spelling[share]
        outputs[:, query_head] = proposal[:, share]


def _spelling(embeddings: Tensor, size: int) -> Tensor:
    """[size, hidden]: maps an embedding to its main components, each with mean 0 and variance 1."""
    centred = embeddings - embeddings.mean(0)
    components = torch.linalg.eigh((centred.T @ centred).cpu()).eigenvectors.flip(1)[:, : len(embeddings) - 1]
    codes = centred @ components[:, torch.arange(size) % components.shape[1]].to(centred.device)
    codes *= codes.pow(3).sum(0).sign()  # an eigenvector's sign is arbitrary, and the same run must repeat
    return fit(embeddings, codes / codes.std(0).clamp(min=1e-6), ridge=1e-3)


def fit(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    """The weight of a linear map, by ridge regression."""
    moments = inputs.T @ inputs
    moments.diagonal().add_(ridge * moments.diagonal().mean() + 1e-6)
    # In float64, which not every device has, so that the result hardly depends on the number of threads.
    weight: Tensor = torch.linalg.solve(moments.cpu().double(), (inputs.T @ outputs).cpu().double())
    return weight.T.float().to(inputs.device)
