"""Start an EAGLE layer's attention as induction heads: find the newest token earlier on, and propose what followed it.

Replies repeat themselves and their prompts, and from random weights it takes much data to learn this. A row's input is
[embedding of the next token, features of its own token]. Each token gets a short code. A query is the code of the
newest token, a key is that of the row's own token as far as a linear fit can read it from the features, and a value is
that of the token after it.
"""

import math

import torch
from torch import Tensor

from drafthead.models.drafters.attention import Attention

SHARPNESS = 1.5  # the scale of queries and keys
GAIN = 2.0  # the length of a copied token, relative to the state that it is added to
HEADS_PER_INDUCTION_HEAD = 3
CODE_SAMPLE = 16384  # the most rows of an embedding that are held in float32 at once


@torch.no_grad()
def wire_induction_heads(
    attention: Attention, vocabulary: Tensor, head: Tensor, tokens: Tensor, states: Tensor, state_length: float
) -> None:
    """Turn some of the attention's heads into induction heads.

    `vocabulary` and `head` are each draft token's embedding and head row. `tokens` and `states` are the embeddings and
    the features of sample rows. All but `head` are normed as the layer norms them.
    """
    head_size = attention.head_size
    hidden_size = head.shape[1]
    # Views of the weights, head by head.
    queries = attention.q_proj.weight.view(-1, head_size, 2 * hidden_size)
    keys = attention.k_proj.weight.view(-1, head_size, 2 * hidden_size)
    values = attention.v_proj.weight.view(-1, head_size, 2 * hidden_size)
    outputs = attention.o_proj.weight.view(hidden_size, -1, head_size)
    group_size = len(queries) // len(keys)

    # The other heads start by attending to similar inputs nearby (mimetic initialisation). They start quiet, or they
    # would drown the copy.
    outputs.mul_(0.1)
    keys.mul_(3**0.5)
    queries.copy_(keys.repeat_interleave(group_size, 0))

    key_heads = range(0, len(keys), math.ceil(HEADS_PER_INDUCTION_HEAD / group_size))
    code_from_embedding = _token_encoder(vocabulary, len(key_heads) * head_size)
    code_from_state = ridge_regression(states, tokens @ code_from_embedding.T, ridge=0.03)
    head_directions = torch.nn.functional.normalize(head - head.mean(0), dim=1)
    output_from_code = (
        ridge_regression(vocabulary @ code_from_embedding.T, head_directions, ridge=0.03) * GAIN * state_length
    )

    # RoPE turns these dimensions slowest, so a match holds at any distance.
    dimensions = torch.arange(head_size)
    slow = dimensions[dimensions % (head_size // 2) >= head_size // 4]
    for index, key_head in enumerate(key_heads):
        query_head = key_head * group_size
        code_part = slice(index, None, len(key_heads))
        queries[query_head] = 0
        queries[query_head : query_head + group_size, slow] = 0
        queries[query_head, slow, :hidden_size] = code_from_embedding[code_part][: len(slow)] * SHARPNESS
        keys[key_head, slow] = 0
        keys[key_head, slow, hidden_size:] = code_from_state[code_part][: len(slow)] * SHARPNESS
        values[key_head] = 0
        values[key_head, :, :hidden_size] = code_from_embedding[code_part]
        outputs[:, query_head] = output_from_code[:, code_part]


def ridge_regression(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    """Return the weight [outputs, inputs] of the linear map between these rows, by ridge regression."""
    moments = inputs.T @ inputs
    moments.diagonal().add_(ridge * moments.diagonal().mean() + 1e-6)
    # In float64, which not every device has, so that the result hardly depends on the number of threads.
    weight: Tensor = torch.linalg.solve(moments.cpu().double(), (inputs.T @ outputs).cpu().double())
    return weight.T.float().to(inputs.device)


def token_codes(embedding: Tensor, code_size: int) -> Tensor:
    """Return a short code [vocabulary, code size] for each token, so that similar tokens get similar codes."""
    sample = embedding[:: math.ceil(len(embedding) / CODE_SAMPLE)].float()
    encoder = _token_encoder(sample, code_size)
    mean = sample.mean(0)
    return torch.cat([(rows.float() - mean) @ encoder.T for rows in embedding.split(CODE_SAMPLE)])


def _token_encoder(embeddings: Tensor, code_size: int) -> Tensor:
    """Return the map [code size, hidden] from an embedding to its main components, each with mean 0 and variance 1."""
    centred = embeddings - embeddings.mean(0)
    eigenvectors = torch.linalg.eigh((centred.T @ centred).cpu()).eigenvectors
    components = eigenvectors.flip(1)[:, : len(embeddings) - 1]  # the largest first
    components = components[:, torch.arange(code_size) % components.shape[1]]  # repeated, if there are too few
    codes = centred @ components.to(centred.device)
    codes *= codes.pow(3).sum(0).sign()  # an eigenvector's sign is arbitrary, and the same run must repeat
    return ridge_regression(embeddings, codes / codes.std(0).clamp(min=1e-6), ridge=1e-3)
