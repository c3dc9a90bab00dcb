"""EAGLE-1: the layer predicts the target's next final state, which the target's own head turns into a token."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Batch, Features
from drafthead.models.drafters.base import AuxLoss, Predictions
from drafthead.models.drafters.eagle_base import EagleBase
from drafthead.models.drafters.eagle_config import EagleConfig
from drafthead.models.drafters.regression import ridge_regression


class Eagle(EagleBase):
    """An EAGLE-1 drafter, whose `fc` fuses the next token's embedding with the target's final state."""

    def __init__(self, config: EagleConfig) -> None:
        super().__init__(config, num_fc_inputs=2, num_attention_inputs=1)
        if "own_head" in config.switches:
            self.register_buffer("own_head", torch.empty(config.vocab_size, config.hidden_size))

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        return super().architecture(settings, target) | {"borrows_head": True}

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        # `fc` starts as the best linear prediction, and the layer as a small correction to it.
        fc_inputs = self._fc_inputs(sample)
        self._balance(fc_inputs)
        scaled = [fc_input * self.fc_scales[index] for index, fc_input in enumerate(fc_inputs)]
        next_states = sample.features.final[sample.depth_rows[:, 0]].float()
        self.fc.weight.copy_(ridge_regression(torch.cat(scaled, dim=1), next_states, ridge=0.1))
        self.self_attn.o_proj.weight.mul_(0.1)
        self.mlp.down_proj.weight.mul_(0.1)

    def head(self, depth_index: int) -> Tensor:
        return self.target_head if self.config.borrows_head else self.get_buffer("own_head")

    def aux_losses(
        self, states: Tensor, batch: Batch, predictions: Predictions, settings: TrainSettings
    ) -> list[AuxLoss]:
        """Return the regression of each state on the target's final state at the same row."""
        if not settings.regression_weight:
            return []
        target_states = batch.features.final[batch.depth_rows].float()
        rms = target_states.square().mean(-1, keepdim=True).sqrt()  # so that one weight suits targets of any scale
        errors = torch.nn.functional.smooth_l1_loss(states / rms, target_states / rms, reduction="none")
        return [AuxLoss(settings.regression_weight, errors.mean(-1))]

    def encode_rows(self, features: Features, tokens: Tensor) -> Tensor:
        return features.final.float()

    def _fc_inputs(self, sample: Batch) -> list[Tensor]:
        embedded = self.embedding[sample.next_tokens[sample.anchors]]
        return [embedded.float(), sample.features.final[sample.anchors].float()]

    def _layer_input(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        fused = self._fuse([self.embedding[tokens], hidden])
        return fused, fused

    def _layer_output(self, output: Tensor) -> tuple[Tensor, Tensor]:
        # As in HASS, a later step learns to cope with the prediction before it, and does not reshape it.
        return output, output.detach()
