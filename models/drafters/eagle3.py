"""EAGLE-3: the layer reads the next token beside three fused taps of the target, and has a head of its own."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.target_facts import default_taps
from drafthead.models.batch import Batch, Features
from drafthead.models.costs.sizes import multiplied_weights
from drafthead.models.costs.text import Text
from drafthead.models.drafters.eagle_base import EagleBase
from drafthead.models.drafters.eagle_config import EagleConfig, lookup_layer
from drafthead.models.drafters.linear_init import fit_linearly, peak_bytes, sample_tokens


class Eagle3(EagleBase):
    """An EAGLE-3 drafter, whose `fc` fuses the target's taps."""

    def __init__(self, config: EagleConfig) -> None:
        hidden_size = config.hidden_size
        num_taps = len(config.taps)
        epsilon = config.llama().rms_norm_eps
        super().__init__(config, num_fc_inputs=num_taps, num_attention_inputs=2)
        self.input_norm = nn.RMSNorm(num_taps * hidden_size, epsilon) if "norm_before_fc" in config.switches else None
        self.fc_norm = nn.ModuleList()
        if "fc_norm" in config.switches:
            self.fc_norm.extend(nn.RMSNorm(hidden_size, epsilon) for _ in config.taps)
        self.input_layernorm = nn.RMSNorm(hidden_size, epsilon)
        self.hidden_norm = nn.RMSNorm(hidden_size, epsilon)
        self.norm = nn.RMSNorm(hidden_size, epsilon)
        self.lm_head = None if config.borrows_head else nn.Linear(hidden_size, config.draft_vocab_size, bias=False)

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        fields = super().architecture(settings, target)
        return fields | {"taps": default_taps(target.num_hidden_layers), "layer": lookup_layer(target)}

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        self.head(0).copy_(head)
        self._balance(self._fc_inputs(sample))
        # These start small, so that what is fitted or learnt outweighs them.
        self.self_attn.o_proj.weight.mul_(0.1)
        self.mlp.down_proj.weight.mul_(0.1)

    @property
    def fitting_tokens(self) -> int:
        return sample_tokens(self)

    @torch.no_grad()
    def fit(self, head: Tensor, batches: Callable[[int], Iterator[Batch]]) -> None:
        fit_linearly(self, head, batches)

    def fitting_bytes(self, num_rows: int) -> float:
        return peak_bytes(self, num_rows)

    def fc_input(self, features: Features) -> Tensor:
        """Return what `fc` reads of these rows."""
        return self._scaled(self._normed_taps(features))

    def normed_embedding(self, tokens: Tensor) -> Tensor:
        """Return what attention reads of these tokens."""
        normed: Tensor = self.input_layernorm(self.embedding[tokens].float())
        return normed

    def head(self, depth_index: int) -> Tensor:
        return self.target_head if self.lm_head is None else self.lm_head.weight

    def encode_rows(self, features: Features, tokens: Tensor) -> Tensor:
        return self._fuse(self._normed_taps(features))

    def training_flops(self, text: Text, depth: int) -> float:
        # `fc` reads every row once, and hands no gradient back to the target.
        fc_weights = self.fc.weight.numel()
        per_depth = 6 * (self.body_weights() - fc_weights) + self.training_attention_flops(text)
        # Half of each input projection reads the token. That half runs once for an anchor, and not at every depth.
        projections = (self.self_attn.q_proj, self.self_attn.k_proj, self.self_attn.v_proj)
        token_weights = sum(projection.weight.numel() for projection in projections) // 2
        per_anchor = per_depth * depth - 6 * token_weights * (depth - 1)
        per_row = 4.0 * fc_weights
        if self.later_layers:  # every row goes through all layers but the last
            last_layer = 6 * multiplied_weights(self.later_layers[-1], [])
            per_row += per_depth - last_layer - self.training_attention_flops(text) / self.config.num_layers
        return per_row * text.rows + per_anchor * text.anchors

    def _fc_inputs(self, sample: Batch) -> list[Tensor]:
        return self._normed_taps(sample.features[sample.anchors])

    def _normed_taps(self, features: Features) -> list[Tensor]:
        taps = [features.taps[layer].float() for layer in self.config.taps]
        if self.input_norm:
            taps = list(self.input_norm(torch.cat(taps, dim=-1)).chunk(len(taps), dim=-1))
        if self.fc_norm:
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        return taps

    def _layer_input(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.hidden_norm(hidden)
        residual = normed if "norm_before_residual" in self.config.switches else hidden
        return normed, residual

    def _layer_output(self, output: Tensor) -> tuple[Tensor, Tensor]:
        states = self.norm(output)
        hidden = states if "norm_output" in self.config.switches else output
        return states, hidden

    def _token_input(self, tokens: Tensor) -> Tensor:
        return self.normed_embedding(tokens)
