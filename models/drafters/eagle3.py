"""EAGLE-3: the layer reads the next token beside three fused taps of the target, and has a head of its own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from drafthead.configs.engines import published_taps
from drafthead.models.batch import Batch, Features
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.eagle_base import EagleLayer
from drafthead.models.drafters.induction_init import wire_induction_heads


class Eagle3(EagleLayer):
    def __init__(self, config: DrafterConfig) -> None:
        hidden, taps, epsilon = config.hidden_size, len(config.taps), config.llama().rms_norm_eps
        super().__init__(config, fc_inputs=taps, attention_inputs=2)
        self.input_norm = nn.RMSNorm(taps * hidden, epsilon) if "norm_before_fc" in config.switches else None
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, epsilon) for _ in range(taps * ("fc_norm" in config.switches)))
        self.input_layernorm = nn.RMSNorm(hidden, epsilon)
        self.hidden_norm = nn.RMSNorm(hidden, epsilon)
        self.norm = nn.RMSNorm(hidden, epsilon)
        self.lm_head = None if config.borrows_head else nn.Linear(hidden, config.draft_vocab_size, bias=False)

    @classmethod
    def architecture(cls, target: PreTrainedConfig) -> dict[str, Any]:
        layers = target.num_hidden_layers
        taps = published_taps(layers) if layers >= 7 else sorted({0, layers // 2, layers - 1})
        return super().architecture(target) | {"taps": taps}

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        self.head(0).copy_(head)
        self._balance(parts := self._fc_inputs(sample))
        # Small, so that what is learnt soon outweighs them.
        self.fc.weight.mul_(0.3)
        self.mlp.down_proj.weight.mul_(0.1)
        carried = self._fuse(parts)
        wire_induction_heads(
            self.self_attn,
            vocabulary=self._token_input(self.vocabulary),
            head=head,
            tokens=self._token_input(sample.tokens[sample.anchors]),
            states=self.hidden_norm(carried),
            state_length=float(carried.norm(dim=1).mean()),
        )

    def head(self, level: int) -> Tensor:
        return self.target_head if self.lm_head is None else self.lm_head.weight

    def entry_weights(self) -> int:
        return self.fc.weight.numel()

    def shared_weights(self) -> int:
        attention = self.self_attn
        return sum(own.weight.numel() for own in (attention.q_proj, attention.k_proj, attention.v_proj)) // 2

    def read(self, features: Features, tokens: Tensor) -> Tensor:
        return self._fuse(self._taps(features))

    def _fc_inputs(self, sample: Batch) -> list[Tensor]:
        return self._taps(sample.features[sample.anchors])

    def _taps(self, features: Features) -> list[Tensor]:
        taps = [features.taps[layer].float() for layer in self.config.taps]
        if self.input_norm:
            taps = list(self.input_norm(torch.cat(taps, dim=-1)).chunk(len(taps), dim=-1))
        return [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)] if self.fc_norm else taps

    def _enter(self, tokens: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(carried)
        residual = normed if "norm_before_residual" in self.config.switches else carried
        return normed, residual

    def _leave(self, output: Tensor) -> tuple[Tensor, Tensor]:
        state = self.norm(output)
        return state, state if "norm_output" in self.config.switches else output

    def _token_input(self, tokens: Tensor) -> Tensor:
        normed: Tensor = self.input_layernorm(self.embedding[tokens].float())
        return normed
