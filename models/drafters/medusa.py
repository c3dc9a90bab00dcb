"""Medusa: one residual block and one head per depth, all reading the target's final state at the anchor."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from drafthead.configs.engines.base import DrafterShape
from drafthead.configs.sections.base import Count
from drafthead.models.batch import Batch, Features
from drafthead.models.costs.text import Text
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.autoregressive import AutoregressiveDrafter
from drafthead.models.drafters.base import DraftPass
from drafthead.models.drafters.config import DrafterConfig


class MedusaConfig(DrafterConfig, frozen=True):
    """The shape of a Medusa drafter, whose `depth` is its number of heads."""

    reads_embedding: ClassVar[bool] = False

    blocks: Count = 1  # the residual blocks before each head

    @property
    def shape(self) -> DrafterShape:
        traits = set(self.switches)
        if self.blocks > 1:
            traits.add("several_blocks")
        return DrafterShape(traits, self.taps)


class Medusa(AutoregressiveDrafter):
    """Medusa's heads. No head reads an earlier draft, so a step hands on the target's state unchanged."""

    config_class = MedusaConfig
    config: MedusaConfig

    def __init__(self, config: MedusaConfig) -> None:
        super().__init__(config)
        hidden_size = config.hidden_size
        num_heads = 0 if config.borrows_head else config.depth
        self.blocks = nn.ModuleList(nn.Linear(hidden_size, hidden_size) for _ in range(config.depth * config.blocks))
        self.heads = nn.ModuleList(
            nn.Linear(hidden_size, config.draft_vocab_size, bias=False) for _ in range(num_heads)
        )

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        for weight in self.blocks.parameters():
            weight.zero_()  # each block starts as the identity
        for weight in self.heads.parameters():
            weight.copy_(head)

    def head(self, depth_index: int) -> Tensor:
        return self.target_head if self.config.borrows_head else self.heads[depth_index].get_parameter("weight")

    def unroll(self, batch: Batch) -> Tensor:
        final = batch.features.final[batch.anchors].float()
        return torch.stack([self._apply_blocks(depth_index, final) for depth_index in range(batch.depth)], dim=1)

    def encode_rows(self, features: Features, tokens: Tensor) -> Tensor:
        return features.final.float()

    def step(
        self,
        depth_index: int,
        tokens: Tensor,
        hidden: Tensor,
        positions: Tensor,
        attention_mask: Tensor,
        cache: KVCache,
    ) -> tuple[Tensor, Tensor]:
        return self._apply_blocks(depth_index, hidden), hidden

    def body_weights(self) -> int:
        return super().body_weights() // self.config.depth  # each depth has blocks of its own

    def passes(self, tree: Tree, num_verified: int) -> list[DraftPass]:
        first, *later = super().passes(tree, num_verified)
        return [first, *(draft_pass._replace(is_own_launch=False) for draft_pass in later)]

    def training_flops(self, text: Text, depth: int) -> float:
        return 4 * self.body_weights() * text.anchors * depth  # the blocks hand no gradient back to the target

    def _apply_blocks(self, depth_index: int, states: Tensor) -> Tensor:
        first_block = depth_index * self.config.blocks
        for index in range(first_block, first_block + self.config.blocks):
            states = states + nn.functional.silu(self.blocks[index](states))
        return states
