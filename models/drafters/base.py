"""The contract that every method fulfils. The trainer, evaluator and decoder know nothing else of a drafter.

A method is one network with two views. `unroll` is teacher-forced and covers every anchor and depth in one
pass; training and replay use it. `step` is cached, as in an engine; decoding uses it. Tests hold them equal.
Depths are counted from 1 in prose; a `level` is a depth minus 1, the index into tensors.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, get_args

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig

from drafthead.configs.engines import Shape
from drafthead.configs.methods import Method, Norm
from drafthead.configs.sections.base import Count, Natural
from drafthead.models.batch import Batch, Features
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.parts import Part

# Departures from the plain methods. All but the norms come only with other trainers' drafters.
Switch = Literal[Norm, "qk_norm", "attention_bias", "fc_bias", "own_embedding", "own_head"]


class DrafterConfig(BaseModel, frozen=True, extra="forbid"):
    method: Method
    depth: Count  # the drafts per round that it is meant for
    hidden_size: Count
    vocab_size: Count  # the target's
    draft_vocab_size: Count
    borrows_head: bool = False  # it proposes through the target's head, and so from the whole vocabulary
    taps: tuple[Natural, ...] = ()  # the target layers whose inputs it reads, ascending
    layer: dict[str, Any] = {}  # the sizes and RoPE settings of its decoder layer, if it has one
    window: Count | None = None  # that layer's sliding window
    blocks: Count = 1  # in each Medusa head
    switches: tuple[Switch, ...] = ()
    language_model: dict[str, Any] = {}  # a draft model's transformers config; `hidden_size` is then its own

    @property
    def norms(self) -> list[str]:
        return sorted(set(self.switches) & set(get_args(Norm)))

    @property
    def shape(self) -> Shape:
        sizes = {"sliding_window": self.window, "several_blocks": self.blocks > 1}
        traits = {*self.switches, *(name for name, unusual in sizes.items() if unusual)}
        return Shape(traits, self.taps, self.language_model)

    def llama(self) -> LlamaConfig:
        return LlamaConfig(hidden_size=self.hidden_size, **copy.deepcopy(self.layer))


class Drafter(nn.Module, ABC):
    fixed_depth: ClassVar[bool] = False  # whether it has no way to draft beyond its trained depth
    vocabulary: Tensor  # [draft vocabulary]: the target's id of each draft token, ascending
    embedding: Tensor  # borrowed from the target, like its head: neither trained nor saved
    target_head: Tensor

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))
        if "own_embedding" in config.switches:
            self.register_buffer("own_embedding", torch.empty(config.vocab_size, config.hidden_size))

    def tie_to_target(self, embedding: Tensor, head: Tensor) -> "Drafter":
        """Move beside the target's embedding and head, and use them where it has none of its own."""
        self.to(embedding.device)
        self.embedding, self.target_head = getattr(self, "own_embedding", embedding.detach()), head.detach()
        return self

    def draft_ids(self, tokens: Tensor) -> Tensor:
        """The draft id of each target token, or -1 for one outside the draft vocabulary."""
        index = torch.searchsorted(self.vocabulary, tokens.contiguous()).clamp(max=len(self.vocabulary) - 1)
        return index.where(self.vocabulary[index] == tokens, -1)

    def logits(self, states: Tensor, level: int) -> Tensor:
        head = self.head(level)
        return nn.functional.linear(states.to(head.dtype), head)

    @classmethod
    def architecture(cls, target: PreTrainedConfig) -> dict[str, Any]:
        """The fields of its config that follow from the method and this target."""
        return {}

    def initialize(self, head: Tensor, sample: Batch) -> None:
        """Set new weights for training, from the target's head rows [draft vocabulary, hidden] and some data."""

    def condition(self, sample: Batch) -> None:
        """Get trained weights ready for more training on such data, without changing what they compute."""

    def cached_layers(self) -> PreTrainedConfig | None:
        """The config of the layers whose keys and values `step` caches."""
        return None

    def recomputable(self) -> list[Part]:
        """The parts of `unroll` whose activations are worth not keeping."""
        return []

    def fusable(self) -> list[Part]:
        """The parts of `unroll` that are worth compiling. They take only tensors, so no batch compiles them anew."""
        return []

    def entry_weights(self) -> int:
        """How many weights `read` multiplies by."""
        return 0

    def shared_weights(self) -> int:
        """Return how many weights `unroll` multiplies an anchor by only once, for all depths."""
        return 0

    def require_trees(self) -> None:
        """Refuse if `step` can follow only a chain."""

    @abstractmethod
    def head(self, level: int) -> Tensor:
        """[draft vocabulary, hidden]: the weight that turns this depth's states into logits."""

    @abstractmethod
    def unroll(self, batch: Batch) -> Tensor:
        """[anchors, depth, hidden]: the state from which each of `batch.labels` would be proposed."""

    @abstractmethod
    def read(self, features: Features, tokens: Tensor) -> Tensor:
        """Turn n rows, as the target's features and their own tokens, into `step`'s `carried` at depth 1."""

    @abstractmethod
    def step(
        self, level: int, tokens: Tensor, carried: Tensor, positions: Tensor, visible: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        """Append n slots to the cache, and return their states and what they carry to the next depth.

        `tokens` [n] are those that follow `positions` [n]; `visible` [n, cached + n] is the ancestor mask.
        """
