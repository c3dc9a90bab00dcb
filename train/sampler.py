"""Which documents each step trains on, and how a step is cut into micro-batches for the ranks.

A step's documents follow from the recipe and the step's number alone: not from the number of ranks, the size of a
micro-batch or a random state. That is what makes a resumed or distributed run the same run.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice

import numpy as np
import torch

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import group_by_budget
from drafthead.models.drafters.config import DrafterConfig

# A CPU is no faster with larger micro-batches, and a GPU is.
CPU_MICRO_BATCH_TOKENS = 1024
GPU_MICRO_BATCH_TOKENS = 4096
CPU_PASS_SLOTS = 512  # on a CPU, a larger pass of blocks takes more memory and is no faster
PIECE_SHARE = 0.75  # of a micro-batch that a piece's anchors may fill, which leaves room for the rows before them


def plan_steps(lengths: Sequence[int], settings: TrainSettings) -> list[list[int]]:
    """Return the indices of each step's documents. An epoch's last step is trained even if it is not full."""
    return list(islice(_shuffled_steps(lengths, settings), settings.max_steps))


def _shuffled_steps(lengths: Sequence[int], settings: TrainSettings) -> Iterator[list[int]]:
    assert settings.batch_tokens is not None
    epochs = count() if settings.max_steps else range(settings.epochs)
    for epoch in epochs:
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(lengths))
        yield from group_by_budget(order.tolist(), lengths, settings.batch_tokens)


def micro_batch_tokens(settings: TrainSettings, device: torch.device) -> int:
    """Return about how many tokens go through this device at once."""
    if settings.micro_batch_tokens:
        return settings.micro_batch_tokens
    return CPU_MICRO_BATCH_TOKENS if device.type == "cpu" else GPU_MICRO_BATCH_TOKENS


def max_anchors_per_pass(settings: TrainSettings, drafter: DrafterConfig, device: torch.device, longest: int) -> float:
    """Return the most anchors in one forward pass. Most methods have no limit unless a document is very long."""
    limit = micro_batch_tokens(settings, device)
    if drafter.tokens_per_anchor:
        if device.type == "cpu" and limit <= CPU_MICRO_BATCH_TOKENS:
            # Each pass forms a document's context anew, so a long document keeps the larger passes.
            limit = min(limit, max(CPU_PASS_SLOTS, longest))
        return max(1, limit // drafter.tokens_per_anchor)
    # A jointly trained target reads the whole document in every piece, so pieces would save nothing.
    can_cut = drafter.unrolls_in_pieces and not settings.joint
    if longest <= limit or not can_cut:
        return math.inf
    return math.ceil(PIECE_SHARE * limit)


def split_into_micro_batches(
    documents: Sequence[int], lengths: Sequence[int], num_ranks: int, micro_batch_tokens: int
) -> list[list[list[int]]]:
    """Return a step's documents in micro-batches of even size, indexed as [rank][micro-batch].

    All ranks get the same number of micro-batches, so some may be empty.
    """
    num_tokens = sum(lengths[index] for index in documents)
    needed_per_rank = math.ceil(num_tokens / (num_ranks * micro_batch_tokens))
    documents_per_rank = math.ceil(len(documents) / num_ranks)
    micro_batches = share_evenly(documents, lengths, min(needed_per_rank, documents_per_rank) * num_ranks)
    return [micro_batches[rank::num_ranks] for rank in range(num_ranks)]


def share_evenly(indices: Iterable[int], sizes: Sequence[int], num_bins: int) -> list[list[int]]:
    """Share the indices among bins of about equal total size: the largest first, each to the bin that holds least."""
    bins: list[list[int]] = [[] for _ in range(num_bins)]
    totals = [0] * num_bins
    for index in sorted(indices, key=lambda index: -sizes[index]):
        lightest = totals.index(min(totals))
        bins[lightest].append(index)
        totals[lightest] += sizes[index]
    return bins
