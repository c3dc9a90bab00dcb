"""A reduced vocabulary in other formats: as a token map, or scattered over the full one."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from drafthead.export.findings import Finding, error
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.files.weights import Weights

TRAINED_HEAD = re.compile(r"(lm_head|heads\.\d+)\.weight")


def token_map_tensors(vocabulary: Tensor, vocab_size: int) -> dict[str, Tensor]:
    """`d2t` holds offsets, not ids. Engines skip `t2d`, but by it a spoilt `d2t` can be told."""
    return {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": torch.isin(torch.arange(vocab_size), vocabulary)}


def token_map_findings(weights: Weights, name: str, vocab_size: int) -> Iterator[Finding]:
    stored, offsets = weights[name], name != "token_map"
    ids = stored + torch.arange(len(stored)) * offsets
    if stored.is_floating_point():
        problem = f"is {stored.dtype}, which rounds large ids"
    elif offsets and len(stored) > 16 and (stored.diff() > 0).all():  # a real vocabulary has neighbouring ids
        problem = "seems to hold target ids, and engines read it as offsets"
    elif ids.min() < 0 or ids.max() >= vocab_size:
        problem = f"maps to tokens outside the vocabulary of {vocab_size}"
    elif len(ids.unique()) < len(ids):
        problem = "maps several draft tokens to one target token"
    elif "t2d" in weights and not torch.equal(weights["t2d"].flatten().nonzero()[:, 0], ids.sort().values):
        problem = "and t2d name different tokens"
    elif "t2d" not in weights and not stored.any():
        problem = "is all zeros, as if it had never been filled in"
    else:
        return
    cure = "Export it again, or store d2t[i] = (the target's id of draft token i) - i, as int64."
    yield error("token map", f"The token map {name} {problem}", cure)


def scattered(config: DrafterConfig, weights: dict[str, Tensor]) -> tuple[DrafterConfig, dict[str, Tensor]]:
    """The same drafter over the full vocabulary."""
    names = filter(TRAINED_HEAD.fullmatch, weights)
    heads = {name: full_head(weights[name], weights["vocabulary"], config.vocab_size) for name in names}
    return config.model_copy(update={"draft_vocab_size": config.vocab_size}), weights | heads


def full_head(head: Tensor, vocabulary: Tensor, vocab_size: int) -> Tensor:
    """A row that was left out gets the mean of the others, whose logit never beats the best.

    A zero row would, whenever all logits are negative.
    """
    return head if len(head) == vocab_size else head.mean(0).repeat(vocab_size, 1).index_copy_(0, vocabulary, head)


def with_smallest_vocabulary(
    config: DrafterConfig, weights: dict[str, Tensor], offsets: bool
) -> tuple[DrafterConfig, dict[str, Tensor]]:
    """Turn a stored token map into ascending ids, and undo `scattered`."""
    ids = weights["vocabulary"] + torch.arange(config.draft_vocab_size) * offsets
    rows, heads = ids.argsort(), [name for name in weights if TRAINED_HEAD.fullmatch(name)]
    if heads and config.draft_vocab_size == config.vocab_size:
        kept = torch.stack([_differs_from_mean(weights[name]) for name in heads]).any(0)
        rows = rows[kept[rows]] if kept.any() else rows
    selected = {name: weights[name][rows] for name in heads} | {"vocabulary": ids[rows]}
    return config.model_copy(update={"draft_vocab_size": len(rows)}), weights | selected


def _differs_from_mean(head: Tensor) -> Tensor:
    mean = sum(rows.double().sum(0) for rows in head.split(4096)) / torch.tensor(len(head))
    distances = torch.cat([(rows - mean).abs().amax(1) for rows in head.split(4096)])
    return ~(distances <= 1e-5 * distances.max())  # negated, so that rows that are not finite stay
