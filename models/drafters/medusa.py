"""Medusa: one residual block and one head per depth, all reading the target's final state at the anchor."""

import torch
from torch import Tensor, nn

from drafthead.models.batch import Batch, Features
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.drafters.base import Drafter, DrafterConfig


class Medusa(Drafter):
    fixed_depth = True

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        hidden, levels = config.hidden_size, range(0 if config.borrows_head else config.depth)
        self.blocks = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(config.depth * config.blocks))
        self.heads = nn.ModuleList(nn.Linear(hidden, config.draft_vocab_size, bias=False) for _ in levels)

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        for weight in self.blocks.parameters():
            weight.zero_()  # each block starts as the identity
        for weight in self.heads.parameters():
            weight.copy_(head)

    def head(self, level: int) -> Tensor:
        return self.target_head if self.config.borrows_head else self.heads[level].get_parameter("weight")

    def unroll(self, batch: Batch) -> Tensor:
        final = batch.features.final[batch.anchors].float()
        return torch.stack([self._state(level, final) for level in range(batch.depth)], dim=1)

    def read(self, features: Features, tokens: Tensor) -> Tensor:
        return features.final.float()

    def step(
        self, level: int, tokens: Tensor, carried: Tensor, positions: Tensor, visible: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        return self._state(level, carried), carried

    def _state(self, level: int, final: Tensor) -> Tensor:
        for index in range(level * self.config.blocks, (level + 1) * self.config.blocks):
            final = final + nn.functional.silu(self.blocks[index](final))
        return final
