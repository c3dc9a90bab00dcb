"""EAGLE-3: one decoder layer over three fused taps of the target, fed its own output at later depths."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from drafthead.models.attention import Attention, KeysValues, layer_like
from drafthead.models.batch import Batch
from drafthead.models.cache import KeyValueCache
from drafthead.models.drafter import Drafter, DrafterConfig
from drafthead.models.features import Features
from drafthead.models.induction import wire_induction_heads


class Eagle3(Drafter):
    # Taps differ tenfold in size, and the largest would drown the others. Exports fold this into `fc`.
    tap_scales: Tensor

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        hidden = config.hidden_size
        layer = LlamaConfig(hidden_size=hidden, **copy.deepcopy(config.layer))
        self.register_buffer("tap_scales", torch.ones(len(config.taps)))
        self.fc = nn.Linear(len(config.taps) * hidden, hidden, bias=False)
        self.input_layernorm = nn.RMSNorm(hidden, layer.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(hidden, layer.rms_norm_eps)
        self.self_attn = Attention(layer, input_size=2 * hidden)
        self.post_attention_layernorm = nn.RMSNorm(hidden, layer.rms_norm_eps)
        self.mlp = LlamaMLP(layer)
        self.norm = nn.RMSNorm(hidden, layer.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, config.draft_vocab_size, bias=False)

    @classmethod
    def architecture(cls, target: PreTrainedConfig) -> dict[str, Any]:
        layers = target.num_hidden_layers
        # The published choice is three distinct layers only from seven layers up.
        taps = {2, layers // 2, layers - 3} if layers >= 7 else {0, layers // 2, layers - 1}
        return {"taps": sorted(taps), "layer": layer_like(target)}

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        self.lm_head.weight.copy_(head)
        # Anchors only: the first token of a text has outsized features in most models.
        features = sample.features[sample.anchors]
        for i, layer in enumerate(self.config.taps):
            self.tap_scales[i] = features.taps[layer].float().square().mean().rsqrt()
        # Small, so that what is learnt soon outweighs them.
        self.fc.weight.mul_(0.3)
        self.mlp.down_proj.weight.mul_(0.1)
        carried = self.read(features)
        wire_induction_heads(
            self.self_attn,
            vocabulary=self._embed(self.vocabulary),
            head=head,
            tokens=self._embed(sample.tokens[sample.anchors]),
            states=self.hidden_norm(carried),
            state_length=float(carried.norm(dim=1).mean()),
        )

    def head(self, level: int) -> Tensor:
        return self.lm_head.weight

    def unroll(self, batch: Batch) -> Tensor:
        # Rows meet only through the first depth's keys and values, so all else runs on the anchors alone.
        carried = self.read(batch.features)
        inputs = self._inputs(batch.next_tokens, carried)
        context = self.self_attn.keys_values(inputs, batch.positions)
        inputs, carried, positions = (rows[batch.anchors] for rows in (inputs, carried, batch.positions))
        chain: list[KeysValues] = []
        states = []
        for level in range(batch.depth):
            if level:
                inputs = self._inputs(batch.tokens[batch.depth_rows[:, level]], carried)
                chain.append(self.self_attn.keys_values(inputs, positions + level))
            attended = self.self_attn.unrolled(inputs, positions + level, context, chain, batch)
            carried = self._feed_forward(carried + attended)
            states.append(self.norm(carried))
        return torch.stack(states, dim=1)

    def read(self, features: Features) -> Tensor:
        taps = [features.taps[layer].float() * self.tap_scales[i] for i, layer in enumerate(self.config.taps)]
        fused: Tensor = self.fc(torch.cat(taps, dim=-1))
        return fused.float()  # the residual stream stays float32 under autocast

    def step(
        self, level: int, tokens: Tensor, carried: Tensor, positions: Tensor, visible: Tensor, cache: KeyValueCache
    ) -> tuple[Tensor, Tensor]:
        inputs = self._inputs(tokens, carried)
        keys, values = self.self_attn.keys_values(inputs, positions)
        keys, values = cache.update(keys[None], values[None], layer_idx=0)
        carried = self._feed_forward(carried + self.self_attn.cached(inputs, positions, (keys[0], values[0]), visible))
        return self.norm(carried), carried

    def _inputs(self, tokens: Tensor, carried: Tensor) -> Tensor:
        return torch.cat([self._embed(tokens), self.hidden_norm(carried)], dim=-1)

    def _embed(self, tokens: Tensor) -> Tensor:
        normed: Tensor = self.input_layernorm(self.embedding[tokens].float())
        return normed

    def _feed_forward(self, state: Tensor) -> Tensor:
        output: Tensor = state + self.mlp(self.post_attention_layernorm(state))
        return output
