"""FlashAttention over sequences that lie end to end: one kernel for any number of them, with no padding and no mask.

This calls the operator behind `torch.nn.attention.varlen`. That wrapper's arguments differ between the supported
versions of torch, and it has a path to cuDNN.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from drafthead.models.device import upload

LARGEST_HEAD = 256


def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Return whether the kernel runs on this device for heads of this type and size."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return False
    return head_size % 8 == 0 and head_size <= LARGEST_HEAD and _is_ampere_or_newer(device)


@cache
def _is_ampere_or_newer(device: torch.device) -> bool:
    has_kernel = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    return has_kernel and torch.cuda.get_device_capability(device) >= (8, 0)


class Sequences:
    """The places of several sequences among the rows of a tensor."""

    def __init__(self, lengths: Sequence[int], starts: Sequence[int] | None = None) -> None:
        """Lay the sequences end to end, or at `starts`. Keys with unused rows between them get no gradient."""
        self.lengths = list(lengths)
        self.starts = starts
        self.longest = max(lengths)
        self._uploaded: dict[torch.device, tuple[Tensor, Tensor | None]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Return the offsets as the kernel takes them, and the lengths too if the offsets do not tell them."""
        if device not in self._uploaded:
            if self.starts is None:
                self._uploaded[device] = _int32([0, *accumulate(self.lengths)], device), None
            else:
                offsets = [*self.starts, self.starts[-1] + self.lengths[-1]]
                self._uploaded[device] = _int32(offsets, device), _int32(self.lengths, device)
        return self._uploaded[device]


def flash_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_sequences: Sequences,
    key_sequences: Sequences,
    scale: float,
    causal: bool = True,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output [queries, heads, head size], and the log-sum-exp of each query's scores [queries, heads].

    The inputs are [rows, heads, head size], and keys and values may have fewer heads. If it is causal, a sequence's
    queries belong to the last of its keys. A `window` counts the query's own key.
    """
    key_offsets, used_keys = key_sequences.on(keys.device)
    output, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
        queries,
        keys,
        values,
        query_sequences.on(queries.device)[0],
        key_offsets,
        query_sequences.longest,
        key_sequences.longest,
        0.0,  # dropout
        causal,
        False,  # whether to return a mask for debugging
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
        seqused_k=used_keys,
    )
    return output, logsumexp.T


def _int32(numbers: Sequence[int], device: torch.device) -> Tensor:
    return upload(torch.tensor(numbers, dtype=torch.int32), device)
