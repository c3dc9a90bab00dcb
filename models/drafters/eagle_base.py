"""What the EAGLEs share: one Llama decoder layer that is fed its own output at later depths."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from drafthead.models.batch import Batch
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.drafters.attention import Attention, layer_like
from drafthead.models.drafters.base import Drafter, DrafterConfig
from drafthead.models.drafters.ttt_attention import Context, KeysValues
from drafthead.models.parts import Part


class EagleLayer(Drafter):
    # The inputs of `fc` differ tenfold in size, and the largest would drown the others. Exports fold this into `fc`.
    fc_scales: Tensor

    def __init__(self, config: DrafterConfig, fc_inputs: int, attention_inputs: int) -> None:
        super().__init__(config)
        hidden, layer = config.hidden_size, config.llama()
        self.register_buffer("fc_scales", torch.ones(fc_inputs))
        self.fc = nn.Linear(fc_inputs * hidden, hidden, bias="fc_bias" in config.switches)
        self.self_attn = Attention(config, attention_inputs * hidden)
        self.post_attention_layernorm = nn.RMSNorm(hidden, layer.rms_norm_eps)
        self.mlp = LlamaMLP(layer)

    @classmethod
    def architecture(cls, target: PreTrainedConfig) -> dict[str, Any]:
        return {"layer": layer_like(target)}

    @torch.no_grad()
    def condition(self, sample: Batch) -> None:
        before = self.fc_scales.clone()
        self._balance(self._fc_inputs(sample))
        self.fc.weight.mul_((before / self.fc_scales).repeat_interleave(self.config.hidden_size))

    def cached_layers(self) -> PreTrainedConfig:
        layer = self.config.llama()
        layer.num_hidden_layers = 1
        return layer

    def recomputable(self) -> list[Part]:
        return [(self.self_attn, "unrolled"), (self, "_feed_forward")]

    def fusable(self) -> list[Part]:
        own = [(self, name) for name in ("_enter", "_feed_forward", "_leave")]
        return [*own, (self.self_attn, "queries"), (self.self_attn, "keys_values")]

    def unroll(self, batch: Batch) -> Tensor:
        # Rows meet only through the first depth's keys and values, so all else runs on the anchors alone.
        inputs, residual = self._enter(batch.next_tokens, self.read(batch.features, batch.tokens))
        row_shares, *shares = self.self_attn.token_shares(self._token_input(batch.next_tokens), batch)
        context = Context.of(self.self_attn.keys_values(inputs, batch.positions, row_shares), batch)
        inputs, residual = (rows.index_select(0, batch.anchors) for rows in (inputs, residual))
        positions = batch.positions[batch.anchors]
        chain: list[KeysValues] = []
        states = []
        for level in range(batch.depth):
            attended = self.self_attn.unrolled(inputs, positions + level, shares[level].queries, context, tuple(chain))
            state, carried = self._leave(self._feed_forward(residual + attended))
            states.append(state)
            if level + 1 < batch.depth:
                inputs, residual = self._enter(batch.tokens[batch.depth_rows[:, level + 1]], carried)
                chain.append(self.self_attn.keys_values(inputs, positions + level + 1, shares[level + 1]))
        return torch.stack(states, dim=1)

    def step(
        self, level: int, tokens: Tensor, carried: Tensor, positions: Tensor, visible: Tensor, cache: KVCache
    ) -> tuple[Tensor, Tensor]:
        inputs, residual = self._enter(tokens, carried)
        if (embedded := self._token_input(tokens)) is not None:
            inputs = torch.cat([embedded, inputs], dim=-1)
        keys, values = (states.transpose(0, 1)[None] for states in self.self_attn.keys_values(inputs, positions))
        keys, values = (states[0].transpose(0, 1) for states in cache.update(keys, values, layer_idx=0))
        attended = self.self_attn.cached(inputs, positions, (keys, values), visible)
        return self._leave(self._feed_forward(residual + attended))

    @abstractmethod
    def _fc_inputs(self, sample: Batch) -> list[Tensor]:
        """At the anchors only: the first token of a text has outsized features in most models."""

    @abstractmethod
    def _enter(self, tokens: Tensor, carried: Tensor) -> tuple[Tensor, Tensor]:
        """What attention reads behind `_token_input`, and the residual to which its result is added."""

    def _token_input(self, tokens: Tensor) -> Tensor | None:
        """Return the first part of what attention reads, if that depends on the token alone."""
        return None

    @abstractmethod
    def _leave(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """From the layer's output, the state that the head reads, and what is carried to the next depth."""

    def _fuse(self, parts: list[Tensor]) -> Tensor:
        fused: Tensor = self.fc(torch.cat([part.float() * self.fc_scales[i] for i, part in enumerate(parts)], dim=-1))
        return fused.float()  # the residual stream stays float32 under autocast

    def _balance(self, parts: list[Tensor]) -> None:
        self.fc_scales.copy_(torch.stack([part.float().square().mean().rsqrt() for part in parts]))

    def _feed_forward(self, state: Tensor) -> Tensor:
        output: Tensor = state + self.mlp(self.post_attention_layernorm(state))
        return output
