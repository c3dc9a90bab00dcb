"""EAGLE-1: the layer predicts the target's next final state, which the target's own head turns into a token."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from drafthead.models.batch import Batch, Features
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.eagle_base import EagleLayer
from drafthead.models.drafters.induction_init import fit


class Eagle(EagleLayer):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config, fc_inputs=2, attention_inputs=1)
        if "own_head" in config.switches:
            self.register_buffer("own_head", torch.empty(config.vocab_size, config.hidden_size))

    @classmethod
    def architecture(cls, target: PreTrainedConfig) -> dict[str, Any]:
        return super().architecture(target) | {"borrows_head": True}

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        # `fc` starts as the best linear prediction, and the layer as a small correction to it.
        final, parts = sample.features.final.float(), self._fc_inputs(sample)
        self._balance(parts)
        inputs = torch.cat([part * self.fc_scales[i] for i, part in enumerate(parts)], dim=1)
        self.fc.weight.copy_(fit(inputs, final[sample.depth_rows[:, 0]], ridge=0.1))
        self.self_attn.o_proj.weight.mul_(0.1)
        self.mlp.down_proj.weight.mul_(0.1)

    def head(self, level: int) -> Tensor:
        return self.target_head if self.config.borrows_head else self.get_buffer("own_head")

    def read(self, features: Features, tokens: Tensor) -> Tensor:
        return features.final.float()

    def _fc_inputs(self, sample: Batch) -> list[Tensor]:
        parts = self.embedding[sample.next_tokens[sample.anchors]], sample.features.final[sample.anchors]
        return [part.float() for part in parts]

    def _enter(self, tokens: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        fused = self._fuse([self.embedding[tokens], carried])
        return fused, fused

    def _leave(self, output: Tensor) -> tuple[Tensor, Tensor]:
        # As in HASS, a later step learns to cope with the prediction before it, and does not reshape it.
        return output, output.detach()
