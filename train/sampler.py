"""Which documents each step trains on, and at what rate.

Both follow from the recipe and the step's number alone: not from the number of ranks, the micro-batch size
or a random state. That is what makes a resumed or distributed run the same run.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, count, islice

import numpy as np
import torch

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import fill
from drafthead.models.drafters.base import DrafterConfig

FINAL_RATE = 0.05  # of the peak


def plan_steps(lengths: Sequence[int], settings: TrainSettings) -> list[list[int]]:
    """The documents of each step. An epoch's last step is trained even if it is not full."""
    assert settings.batch_tokens is not None
    epochs = count() if settings.max_steps else range(settings.epochs)
    orders = (np.random.default_rng([settings.seed, epoch]).permutation(len(lengths)).tolist() for epoch in epochs)
    steps = chain.from_iterable(fill(order, lengths, settings.batch_tokens) for order in orders)
    return list(islice(steps, settings.max_steps))


def micro_batch_tokens(settings: TrainSettings, device: torch.device) -> int:
    """A CPU is no faster with more, and a GPU is."""
    return settings.micro_batch_tokens or (1024 if device.type == "cpu" else 4096)


def most_anchors(settings: TrainSettings, drafter: DrafterConfig, device: torch.device, longest: int) -> float:
    """At once. Only a document that outgrows a micro-batch is cut, with room left for the rows before each piece."""
    limit = micro_batch_tokens(settings, device)
    if longest <= limit or drafter.language_model or settings.joint:  # a language model has to read all of it anyway
        return math.inf
    return math.ceil(0.75 * limit)


def deal(step: Sequence[int], lengths: Sequence[int], ranks: int, micro_batch_tokens: int) -> list[list[list[int]]]:
    """Share a step's documents evenly, as [rank][micro-batch]. All ranks get as many, some perhaps empty."""
    per_rank = math.ceil(sum(lengths[index] for index in step) / (ranks * micro_batch_tokens))
    per_rank = min(per_rank, math.ceil(len(step) / ranks))
    bins = share_evenly(step, lengths, per_rank * ranks)
    return [bins[rank::ranks] for rank in range(ranks)]


def share_evenly(indices: Iterable[int], sizes: Sequence[int], count: int) -> list[list[int]]:
    """Share the indices among so many bins: the largest first, and each to the bin that holds least."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(indices, key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        bins[lightest].append(index)
        loads[lightest] += sizes[index]
    return bins


def learning_rate(step: int, total: int, settings: TrainSettings) -> float:
    """Linear warm-up, then a cosine. Steps count from 1."""
    assert settings.learning_rate is not None
    warmup = math.ceil(settings.warmup * total)
    if step <= warmup:
        return settings.learning_rate * step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup - 1) / (total - warmup))) / 2
    return settings.learning_rate * (FINAL_RATE + (1 - FINAL_RATE) * cosine)
