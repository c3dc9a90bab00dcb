"""The contract that every method fulfils. The trainer, evaluator and decoder know nothing else of a drafter.

A method is one network with two views. `unroll` is teacher-forced and covers every anchor and depth in one
pass; training and replay use it. `step` is cached, as in an engine; decoding uses it. Tests hold them equal.
Depths are counted from 1 in prose; a `level` is a depth minus 1, the index into tensors.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from transformers import PreTrainedConfig

from drafthead.configs.schema import Count, Method, Natural
from drafthead.models.batch import Batch
from drafthead.models.cache import KeyValueCache
from drafthead.models.features import Features


class DrafterConfig(BaseModel, frozen=True, extra="forbid"):
    method: Method
    depth: Count  # the depth it was trained to
    hidden_size: Count
    vocab_size: Count  # the target's
    draft_vocab_size: Count
    taps: tuple[Natural, ...] = ()  # the target layers whose inputs it reads, ascending
    layer: dict[str, Any] = {}  # the sizes and RoPE settings of its decoder layer, if it has one


class Drafter(nn.Module, ABC):
    fixed_depth: ClassVar[bool] = False  # whether it has no way to draft beyond its trained depth
    vocabulary: Tensor  # [draft vocabulary]: the target's id of each draft token, ascending
    embedding: Tensor  # the target's, borrowed: neither trained nor saved

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))

    def borrow(self, embedding: Tensor) -> "Drafter":
        """Move beside the target's embedding and read tokens through it."""
        self.to(embedding.device)
        self.embedding = embedding.detach()
        return self

    def draft_ids(self, tokens: Tensor) -> Tensor:
        """The draft id of each target token, or -1 for one outside the draft vocabulary."""
        index = torch.searchsorted(self.vocabulary, tokens.contiguous()).clamp(max=len(self.vocabulary) - 1)
        return index.where(self.vocabulary[index] == tokens, -1)

    def logits(self, states: Tensor, level: int) -> Tensor:
        return nn.functional.linear(states, self.head(level))

    @classmethod
    def architecture(cls, target: PreTrainedConfig) -> dict[str, Any]:
        """The `taps` and `layer` that suit this target."""
        return {}

    @abstractmethod
    def initialize(self, head: Tensor, sample: Batch) -> None:
        """Set the weights for training, from the target's head rows [draft vocabulary, hidden] and some data."""

    @abstractmethod
    def head(self, level: int) -> Tensor:
        """[draft vocabulary, hidden]: the weight that turns this depth's states into logits."""

    @abstractmethod
    def unroll(self, batch: Batch) -> Tensor:
        """[anchors, depth, hidden]: the state from which each of `batch.labels` would be proposed."""

    @abstractmethod
    def read(self, features: Features) -> Tensor:
        """Turn the target's features of n rows into what `step` takes as `carried` at depth 1."""

    @abstractmethod
    def step(
        self, level: int, tokens: Tensor, carried: Tensor, positions: Tensor, visible: Tensor, cache: KeyValueCache
    ) -> tuple[Tensor, Tensor]:
        """Append n slots to the cache, and return their states and what they carry to the next depth.

        `tokens` [n] are those that follow `positions` [n]; `visible` [n, cached + n] is the ancestor mask.
        """
