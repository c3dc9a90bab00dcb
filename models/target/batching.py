"""The ways in which several texts can share a pass of the target, and the probe that finds the fastest exact one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from drafthead.models.batch import Features, fill
from drafthead.models.causal_lm import like_lengths, relative_error
from drafthead.models.device import upload
from drafthead.models.target.attention import Layout, PackedTexts

# Two kernels round differently in every layer. Mixed texts or wrong positions are off by far more.
PROBE_ROUNDINGS = 16
# What a model raises when it cannot use a layout.
UNFIT = (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError)


class Run(Protocol):
    def __call__(
        self, tokens: Tensor, taps: Sequence[int], *, positions: Tensor | None = None, layout: Layout | None = None
    ) -> Features: ...


class Batching(NamedTuple):
    """Both functions take the lengths of texts."""

    group: Callable[[Sequence[int], int], list[list[int]]]  # the texts of each pass of about so many tokens
    run: Callable[[Run, Tensor, Sequence[int], Sequence[int]], Features]  # one pass; tokens and result are end to end


def _run_packed(run: Run, tokens: Tensor, lengths: Sequence[int], taps: Sequence[int]) -> Features:
    positions = upload(torch.cat([torch.arange(length) for length in lengths]), tokens.device)
    return run(tokens[None], taps, positions=positions[None], layout=PackedTexts(lengths))[0]


def _run_padded(run: Run, tokens: Tensor, lengths: Sequence[int], taps: Sequence[int]) -> Features:
    """Padding on the right needs no mask, as no token sees a later one."""
    features = run(nn.utils.rnn.pad_sequence(tokens.split(list(lengths)), batch_first=True), taps)
    return Features.cat([features[row, :length] for row, length in enumerate(lengths)])


PACKED = Batching(lambda lengths, budget: list(fill(range(len(lengths)), lengths, budget)), _run_packed)
PADDED = Batching(like_lengths, _run_padded)
ALONE = Batching(lambda lengths, _: [[text] for text in range(len(lengths))], _run_padded)


def is_exact(batching: Batching, run: Run, probe: Tensor) -> bool:
    """Return whether parts of the `probe` [tokens] get the same states together as each does alone."""
    lengths = [len(probe) - 6, 6]
    alone = torch.cat([run(text[None], ()).final[0] for text in probe.split(lengths)])
    try:
        together = batching.run(run, probe, lengths, ()).final
    except UNFIT:
        return False
    return not relative_error(together, alone, PROBE_ROUNDINGS)


def extract(
    batching: Batching, run: Run, tokens: Tensor, lengths: Sequence[int], taps: Sequence[int], budget: int
) -> Features:
    """Return the features of texts whose `tokens` lie end to end, in passes of about `budget` tokens."""
    groups = batching.group(lengths, budget)
    if groups == [list(range(len(lengths)))]:
        return batching.run(run, tokens, lengths, taps)
    texts = tokens.split(list(lengths))
    by_text: dict[int, Features] = {}
    for group in groups:
        own_lengths = [lengths[text] for text in group]
        features = batching.run(run, torch.cat([texts[text] for text in group]), own_lengths, taps)
        by_text |= dict(zip(group, features.split(own_lengths), strict=True))
    return Features.cat([by_text[text] for text in range(len(lengths))])
