"""What EAGLE-1 and EAGLE-3 share: one Llama decoder layer that is fed its own output at later depths."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.models.batch import Batch, Span
from drafthead.models.costs.activations import ActivationLoad, attention_sizes, decoder_layer_bytes
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.drafters.attention import Attention
from drafthead.models.drafters.autoregressive import AutoregressiveDrafter
from drafthead.models.drafters.eagle_config import EagleConfig, layer_like
from drafthead.models.drafters.eagle_layer import LaterLayer
from drafthead.models.drafters.fusion import FusingDrafter
from drafthead.models.drafters.ttt_attention import Context, KeysValues
from drafthead.models.parts import Part


class EagleBase(FusingDrafter, AutoregressiveDrafter):
    """A linear layer `fc` that fuses several inputs, and a decoder layer. Ordinary layers may follow that one."""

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
        later_layers = nn.ModuleList(LaterLayer(config, index) for index in range(1, config.num_layers))
        self.later_layers = cast(Sequence[LaterLayer], later_layers)

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        # The recipe's `norms` are stored among the switches, and have no field.
        return {"layer": layer_like(target), "switches": settings.method_settings.switches}

    def unroll(self, batch: Batch) -> Tensor:
        attention = self.self_attn
        # All rows give the keys and values of depth 1, which every depth attends to.
        inputs, residual = self._layer_input(batch.next_tokens, self.encode_rows(batch.features, batch.tokens))
        embedded = self._token_input(batch.next_tokens)
        row_projections, depth_projections = attention.project_tokens(embedded, batch)
        rows = attention.keys_values(inputs, batch.positions, row_projections)
        context = Context.of(rows, batch)
        later_contexts = self._later_contexts(batch, embedded, inputs, residual, rows)

        # Rows meet nowhere else, so the rest runs on the anchors alone.
        inputs = inputs.index_select(0, batch.anchors)
        residual = residual.index_select(0, batch.anchors)
        positions = batch.positions[batch.anchors]
        chain: list[KeysValues] = []  # each anchor's own keys and values, from depth 2 on
        later_chains: list[list[KeysValues]] = [[] for _ in self.later_layers]
        states_by_depth = []
        for depth_index in range(batch.depth):
            token_queries = depth_projections[depth_index].queries
            attended = attention.unrolled(inputs, positions + depth_index, token_queries, context, tuple(chain))
            output = self._feed_forward(residual + attended)
            for layer, later_context, later_chain in zip(self.later_layers, later_contexts, later_chains, strict=True):
                if depth_index:
                    later_chain.append(layer.keys_values(output, positions + depth_index))
                output = layer.unrolled(output, positions + depth_index, later_context, tuple(later_chain))
            states, hidden = self._layer_output(output)
            states_by_depth.append(states)
            next_index = depth_index + 1
            if next_index < batch.depth:
                inputs, residual = self._layer_input(batch.tokens[batch.depth_rows[:, next_index]], hidden)
                chain.append(attention.keys_values(inputs, positions + next_index, depth_projections[next_index]))
        return torch.stack(states_by_depth, dim=1)

    def recomputable(self) -> list[Part]:
        later_parts = [(layer, "unrolled") for layer in self.later_layers]
        return [(self.self_attn, "unrolled"), (self, "_feed_forward"), *later_parts]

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
        attended = self.self_attn.cached(_joined(self._token_input(tokens), inputs), positions, attention_mask, cache)
        output = self._feed_forward(residual + attended)
        for layer in self.later_layers:
            output = layer.cached(output, positions, attention_mask, cache)
        return self._layer_output(output)

    def cached_layers(self) -> PreTrainedConfig:
        return self.config.llama()

    def activation_bytes(self, load: ActivationLoad) -> float:
        hidden_size = self.config.hidden_size
        value_bytes = load.value_bytes
        layer = self.config.llama()
        query_size, _ = attention_sizes(layer)
        # Of every row: the inputs of `fc`, two norms, and what joins their outputs.
        row_bytes: float = hidden_size * (max(len(self.config.taps), 2) * value_bytes + 16 + 2 * value_bytes)
        anchor_bytes = decoder_layer_bytes(layer, value_bytes) + 4 * value_bytes * hidden_size
        kernel_bytes = 2 * query_size * value_bytes  # the attention kernel's queries and outputs cover prompt rows too
        depth_bytes = load.anchors * anchor_bytes + load.rows * kernel_bytes
        num_kept_depths = 1 if load.checkpointing else load.depth
        num_layers = self.config.num_layers
        row_bytes += (num_layers - 1) * (anchor_bytes + kernel_bytes)  # every row goes through all layers but the last
        return load.rows * row_bytes + num_kept_depths * num_layers * depth_bytes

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

    def _later_contexts(
        self, batch: Batch, embedded: Tensor | None, inputs: Tensor, residual: Tensor, rows: KeysValues
    ) -> list[Context]:
        """Return the context of each later layer, given what the first layer reads of all rows, and their keys.

        A later layer's keys come from the output of the layer before, so that one must run on every row.
        """
        if not self.later_layers:
            return []
        positions = batch.positions
        spans = [Span(span.rows, anchors=span.rows) for span in batch.spans]
        every_row = replace(batch, spans=spans, anchor_rows=list(range(len(positions))))
        attended = self.self_attn.unrolled(_joined(embedded, inputs), positions, None, Context.of(rows, every_row), ())
        output = self._feed_forward(residual + attended)
        contexts = []
        for layer in self.later_layers:
            rows = layer.keys_values(output, positions)
            contexts.append(Context.of(rows, batch))
            if layer is not self.later_layers[-1]:
                output = layer.unrolled(output, positions, Context.of(rows, every_row), ())
        return contexts


def _joined(embedded: Tensor | None, inputs: Tensor) -> Tensor:
    """Return all that the first layer's attention reads."""
    return inputs if embedded is None else torch.cat([embedded, inputs], dim=-1)
