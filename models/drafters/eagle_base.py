"""What EAGLE-1 and EAGLE-3 share: one Llama decoder layer that is fed its own output at later depths."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.models.batch import Batch
from drafthead.models.costs.activations import ActivationLoad, attention_sizes, decoder_layer_bytes
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.drafters.attention import Attention
from drafthead.models.drafters.autoregressive import AutoregressiveDrafter
from drafthead.models.drafters.eagle_config import EagleConfig, layer_like
from drafthead.models.drafters.fusion import FusingDrafter
from drafthead.models.drafters.ttt_attention import Context, KeysValues
from drafthead.models.parts import Part


class EagleBase(FusingDrafter, AutoregressiveDrafter):
    """A linear layer `fc` that fuses several inputs, and one decoder layer."""

    config_class = EagleConfig
    config: EagleConfig

    def __init__(self, config: EagleConfig, num_fc_inputs: int, num_attention_inputs: int) -> None:
        """Build the layers. Each input of `fc` and of the attention is as wide as the hidden size."""
        super().__init__(config, num_fc_inputs)
        hidden_size = config.hidden_size
        layer = config.llama()
        self.self_attn = Attention(config, num_attention_inputs * hidden_size)
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, layer.rms_norm_eps)
        self.mlp = LlamaMLP(layer)

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        # The recipe's `norms` are stored among the switches, and have no field.
        return {"layer": layer_like(target), "switches": settings.method_settings.switches}

    def unroll(self, batch: Batch) -> Tensor:
        attention = self.self_attn
        # All rows give the keys and values of depth 1, which every depth attends to.
        inputs, residual = self._layer_input(batch.next_tokens, self.encode_rows(batch.features, batch.tokens))
        row_projections, depth_projections = attention.project_tokens(self._token_input(batch.next_tokens), batch)
        context = Context.of(attention.keys_values(inputs, batch.positions, row_projections), batch)

        # Rows meet nowhere else, so the rest runs on the anchors alone.
        inputs = inputs.index_select(0, batch.anchors)
        residual = residual.index_select(0, batch.anchors)
        positions = batch.positions[batch.anchors]
        chain: list[KeysValues] = []  # each anchor's own keys and values, from depth 2 on
        states_by_depth = []
        for depth_index in range(batch.depth):
            token_queries = depth_projections[depth_index].queries
            attended = attention.unrolled(inputs, positions + depth_index, token_queries, context, tuple(chain))
            states, hidden = self._layer_output(self._feed_forward(residual + attended))
            states_by_depth.append(states)
            next_index = depth_index + 1
            if next_index < batch.depth:
                inputs, residual = self._layer_input(batch.tokens[batch.depth_rows[:, next_index]], hidden)
                chain.append(attention.keys_values(inputs, positions + next_index, depth_projections[next_index]))
        return torch.stack(states_by_depth, dim=1)

    def recomputable(self) -> list[Part]:
        return [(self.self_attn, "unrolled"), (self, "_feed_forward")]

    def fusable(self) -> list[Part]:
        return [
            (self, "_layer_input"),
            (self, "_feed_forward"),
            (self, "_layer_output"),
            (self.self_attn, "queries"),
            (self.self_attn, "keys_values"),
        ]

    def step(
        self,
        depth_index: int,
        tokens: Tensor,
        hidden: Tensor,
        positions: Tensor,
        attention_mask: Tensor,
        cache: KVCache,
    ) -> tuple[Tensor, Tensor]:
        inputs, residual = self._layer_input(tokens, hidden)
        embedded = self._token_input(tokens)
        if embedded is not None:
            inputs = torch.cat([embedded, inputs], dim=-1)
        keys, values = self.self_attn.keys_values(inputs, positions)
        # The cache holds [1, heads, slots, head size].
        keys, values = cache.update(keys.transpose(0, 1)[None], values.transpose(0, 1)[None], layer_idx=0)
        cached = (keys[0].transpose(0, 1), values[0].transpose(0, 1))
        attended = self.self_attn.cached(inputs, positions, cached, attention_mask)
        return self._layer_output(self._feed_forward(residual + attended))

    def cached_layers(self) -> PreTrainedConfig:
        layer = self.config.llama()
        layer.num_hidden_layers = 1
        return layer

    def activation_bytes(self, load: ActivationLoad) -> float:
        hidden_size = self.config.hidden_size
        value_bytes = load.value_bytes
        layer = self.config.llama()
        query_size, _ = attention_sizes(layer)
        # Of every row: the inputs of `fc`, two norms, and what joins their outputs.
        row_bytes = hidden_size * (max(len(self.config.taps), 2) * value_bytes + 16 + 2 * value_bytes)
        anchor_bytes = decoder_layer_bytes(layer, value_bytes) + 4 * value_bytes * hidden_size
        kernel_bytes = 2 * query_size * value_bytes  # the attention kernel's queries and outputs cover prompt rows too
        depth_bytes = load.anchors * anchor_bytes + load.rows * kernel_bytes
        num_kept_depths = 1 if load.checkpointing else load.depth
        return load.rows * row_bytes + num_kept_depths * depth_bytes

    @abstractmethod
    def _layer_input(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return what attention reads after `_token_input`, and the residual to which its output is added."""

    def _token_input(self, tokens: Tensor) -> Tensor | None:
        """Return the first part of what attention reads, if that depends on the token alone."""
        return None

    @abstractmethod
    def _layer_output(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the layer's output into the states that the head reads, and the `hidden` that the next depth reads."""

    def _feed_forward(self, residual: Tensor) -> Tensor:
        output: Tensor = residual + self.mlp(self.post_attention_layernorm(residual))
        return output
