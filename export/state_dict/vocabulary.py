"""The two ways in which formats store a reduced vocabulary: as a token map, or spread over the full vocabulary."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.export.findings import Finding, error
from drafthead.export.state_dict.adapter import StateDictAdapter
from drafthead.export.state_dict.embed_head import ConfigT
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.files.weights import Weights

# The tensors of an EAGLE-3 or Medusa drafter that have a row for each draft token.
TRAINED_HEAD = re.compile(r"(lm_head|heads\.\d+)\.weight")
OFFSET_MAP = "d2t"  # holds each draft token's target id, minus its draft id
ID_MAP = "token_map"  # holds the target ids themselves
TARGET_MASK = "t2d"  # marks the target's tokens that are in the draft vocabulary. Engines skip it.
ROWS_AT_ONCE = 4096


@dataclass(frozen=True, kw_only=True)
class TokenMapAdapter(StateDictAdapter):
    """An adapter that stores the drafter's `vocabulary` as a token map, and reads back the smallest vocabulary."""

    @property
    def token_map(self) -> str | None:
        """The stored name of the token map, or None if the drafter has the full vocabulary."""
        return self.stored_name("vocabulary")

    def to_stored(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = super().to_stored(state_dict)
        if self.token_map == OFFSET_MAP:
            target_ids = state_dict["vocabulary"]
            tensors[OFFSET_MAP] = target_ids - torch.arange(len(target_ids))
            # No engine reads the mask, but `check` compares it with the map to detect damage.
            tensors[TARGET_MASK] = torch.isin(torch.arange(self.config.vocab_size), target_ids)
        return tensors

    def findings(self, weights: Weights) -> Iterator[Finding]:
        """Yield where the stored tensors depart from the config. Of their values it reads only the token map."""
        yield from super().findings(weights)
        name = self.token_map
        if name is None or name not in weights or weights.shape(name) != (self.config.draft_vocab_size,):
            return
        if problem := self._token_map_problem(weights, name):
            cure = "Export it again, or store d2t[i] = (the target's id of draft token i) - i, as int64."
            yield error("token map", f"The token map {name} {problem}", cure)

    def _from_stored(self, weights: Weights) -> tuple[DrafterConfig, dict[str, Tensor]]:
        config, state_dict = super()._from_stored(weights)
        state_dict["vocabulary"] = self._target_ids(state_dict["vocabulary"])
        return _with_smallest_vocabulary(config, state_dict)

    def _target_ids(self, stored: Tensor) -> Tensor:
        return stored + torch.arange(len(stored)) if self.token_map == OFFSET_MAP else stored

    def _token_map_problem(self, weights: Weights, name: str) -> str | None:
        stored = weights[name]
        if stored.is_floating_point():
            return f"is {stored.dtype}, which rounds large ids"
        # A real vocabulary has neighbouring ids, whose offsets are equal.
        if name == OFFSET_MAP and len(stored) > 16 and (stored.diff() > 0).all():
            return "seems to hold target ids, and engines read it as offsets"
        target_ids = self._target_ids(stored.long())
        if target_ids.min() < 0 or target_ids.max() >= self.config.vocab_size:
            return f"maps to tokens outside the vocabulary of {self.config.vocab_size}"
        if len(target_ids.unique()) < len(target_ids):
            return "maps several draft tokens to one target token"
        if TARGET_MASK in weights:
            marked_ids = weights[TARGET_MASK].flatten().nonzero()[:, 0]
            return None if torch.equal(marked_ids, target_ids.sort().values) else "and t2d name different tokens"
        return None if stored.any() else "is all zeros, as if it had never been filled in"


def with_full_vocabulary(config: ConfigT, state_dict: dict[str, Tensor]) -> tuple[ConfigT, dict[str, Tensor]]:
    """Return the same drafter with each head spread over the target's whole vocabulary."""
    head_names = filter(TRAINED_HEAD.fullmatch, state_dict)
    heads = {name: full_head(state_dict[name], state_dict["vocabulary"], config.vocab_size) for name in head_names}
    return config.model_copy(update={"draft_vocab_size": config.vocab_size}), state_dict | heads


def full_head(head: Tensor, vocabulary: Tensor, vocab_size: int) -> Tensor:
    """Return a head with a row for each of the target's tokens.

    A row that was left out gets the mean of the others, whose logit never beats the best. A zero row would, whenever
    all logits are negative.
    """
    if len(head) == vocab_size:
        return head
    return head.mean(0).repeat(vocab_size, 1).index_copy_(0, vocabulary, head)


def _with_smallest_vocabulary(
    config: DrafterConfig, state_dict: dict[str, Tensor]
) -> tuple[DrafterConfig, dict[str, Tensor]]:
    """Put the vocabulary in ascending order, and drop the rows that `with_full_vocabulary` added."""
    rows = state_dict["vocabulary"].argsort()
    head_names = list(filter(TRAINED_HEAD.fullmatch, state_dict))
    if head_names and config.draft_vocab_size == config.vocab_size:
        is_trained = torch.stack([_differs_from_mean(state_dict[name]) for name in head_names]).any(0)
        if is_trained.any():
            rows = rows[is_trained[rows]]
    selected = {name: state_dict[name][rows] for name in (*head_names, "vocabulary")}
    return config.model_copy(update={"draft_vocab_size": len(rows)}), state_dict | selected


def _differs_from_mean(head: Tensor) -> Tensor:
    """Return for each row whether it is more than a rounding error away from the mean of all rows."""
    chunks = head.split(ROWS_AT_ONCE)
    mean = sum(chunk.double().sum(0) for chunk in chunks) / torch.tensor(len(head))
    distances = torch.cat([(chunk - mean).abs().amax(1) for chunk in chunks])
    return ~(distances <= 1e-5 * distances.max())  # negated, so that rows that are not finite stay
