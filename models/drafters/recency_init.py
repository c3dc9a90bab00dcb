"""Start a block drafter's attention with a preference for the root and the newest rows of the context.

A slot knows the text only through attention, and from random weights it takes much data to learn where to look. So
queries and keys get a constant part in the dimensions that RoPE turns fastest. Two such parts score highest at the same
position, and less with distance. A mask's key gets the opposite part, as it has nothing to tell.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from drafthead.models.drafters.attention import AttentionProjections
from drafthead.models.drafters.regression import ridge_regression

FAST_SHARE = 1 / 8  # of a head's dimensions that hold the constant part
STRENGTH = 3.0  # the length of that part, relative to what the random weights give
SHARPNESS = 1.5  # the weight of the norms on queries and keys, which bounds the scores
MASKS_PER_ROOT = 1 / 4  # the mask's weight in the fits
RIDGE = 0.03


@torch.no_grad()
def prefer_recent_rows(layers: Iterable[AttentionProjections], context: Tensor, roots: Tensor, mask: Tensor) -> None:
    """Change the random weights of each layer's attention.

    `context` and `roots` [n, hidden] are samples of what it reads, and `mask` [hidden] is the mask's embedding. All are
    normed as the layer norms them.
    """
    masks = mask.expand(int(MASKS_PER_ROOT * len(roots)) + 1, -1)
    to_query = _fit_constant(torch.cat([roots, masks]), against=masks[:0])
    to_key = _fit_constant(torch.cat([context, roots]), against=masks)
    for attention in layers:
        head_size = attention.head_size
        num_fast = max(1, int(FAST_SHARE * head_size))
        for projection, to_constant in ((attention.q_proj, to_query), (attention.k_proj, to_key)):
            by_head = projection.weight.unflatten(0, (-1, head_size))
            random_length = by_head[0].norm()
            by_head[:, :num_fast] += to_constant * (STRENGTH * random_length / num_fast**0.5)
        attention.q_norm.get_parameter("weight").fill_(SHARPNESS)
        attention.k_norm.get_parameter("weight").fill_(SHARPNESS)


def _fit_constant(inputs: Tensor, against: Tensor) -> Tensor:
    """Return the linear map [1, hidden] that best gives 1 for these inputs, and -1 for those that it is `against`."""
    signs = torch.cat([torch.ones_like(inputs[:, :1]), -torch.ones_like(against[:, :1])])
    return ridge_regression(torch.cat([inputs, against]), signs, RIDGE)
