"""The attention of a drafter's Llama-type layer, in both views of the contract."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

from drafthead.models.batch import Batch
from drafthead.models.cache import key_value_shape
from drafthead.models.drafter import DrafterConfig
from drafthead.models.tree_attention import within_window

ANCHOR_BLOCK = 256
# The other kinds change their frequencies with the length of the input, so unroll and step would differ.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")

KeysValues = tuple[Tensor, Tensor]  # each [key-value heads, n, head size]


def layer_like(target: PreTrainedConfig) -> dict[str, Any]:
    """The settings of a Llama layer as large as one of the target's. Engines want Llama for any target."""
    hidden, heads = target.hidden_size, target.num_attention_heads
    key_heads, head_size = key_value_shape(target)
    heads = max(count for count in range(1, heads + 1) if hidden % count == 0)  # a Llama config insists on it
    width = getattr(target, "intermediate_size", None)
    rope = getattr(target, "rope_parameters", None) or {}
    rope = dict(rope.get("full_attention", rope))
    if rope.pop("partial_rotary_factor", 1) != 1 or rope.get("rope_type") not in STATIC_ROPE:
        rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
    return {
        # A mixture of experts may give the width of one small expert.
        "intermediate_size": width if isinstance(width, int) and width >= 2 * hidden else 4 * hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": math.gcd(heads, key_heads),
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
        "max_position_embeddings": getattr(target, "max_position_embeddings", None) or 2**17,
        "rope_parameters": rope,
    }


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig, input_size: int) -> None:
        super().__init__()
        layer, bias = config.llama(), "attention_bias" in config.switches
        self.head_size: int = layer.to_dict()["head_dim"]
        self.window = config.window
        queries = layer.num_attention_heads * self.head_size
        keys = layer.to_dict()["num_key_value_heads"] * self.head_size
        self.q_proj = nn.Linear(input_size, queries, bias)
        self.k_proj = nn.Linear(input_size, keys, bias)
        self.v_proj = nn.Linear(input_size, keys, bias)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias)
        norm = nn.RMSNorm if "qk_norm" in config.switches else nn.Identity
        self.q_norm, self.k_norm = (norm(self.head_size, layer.rms_norm_eps) for _ in range(2))
        self.rotary = LlamaRotaryEmbedding(layer)

    def keys_values(self, inputs: Tensor, positions: Tensor) -> KeysValues:
        return self._rotate(self.k_norm(self._heads(self.k_proj(inputs))), positions), self._heads(self.v_proj(inputs))

    def cached(self, inputs: Tensor, positions: Tensor, context: KeysValues, visible: Tensor) -> Tensor:
        return self._merge(_attend(self._queries(inputs, positions), *context, within_window(visible, self.window)))

    def unrolled(
        self, inputs: Tensor, positions: Tensor, context: KeysValues, chain: Sequence[KeysValues], batch: Batch
    ) -> Tensor:
        """Each anchor sees its document's `context` rows up to itself, and its own entry of each `chain` step.

        Anchors go in blocks within one document, so no mask is [rows, rows] and no work crosses documents.
        """
        queries, outputs = self._queries(inputs, positions), []
        for span in batch.spans:
            rows = torch.arange(span.rows.start, span.rows.stop, device=inputs.device)
            for start in range(span.anchors.start, span.anchors.stop, ANCHOR_BLOCK):
                block = slice(start, min(start + ANCHOR_BLOCK, span.anchors.stop))
                anchors = batch.anchors[block, None]
                visible = torch.cat([rows <= anchors, *[anchors == anchors.T] * len(chain)], dim=1)
                if self.window:
                    slots = torch.cat([rows, *(anchors[:, 0] + step for step in range(1, len(chain) + 1))])
                    visible &= slots > anchors + len(chain) - self.window
                keys, values = (
                    torch.cat([context[i][:, span.rows], *(step[i][:, block] for step in chain)], dim=1)
                    for i in range(2)
                )
                outputs.append(_attend(queries[:, block], keys, values, visible))
        return self._merge(torch.cat(outputs, dim=1) if outputs else queries)

    def _queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        return self._rotate(self.q_norm(self._heads(self.q_proj(inputs))), positions)

    def _heads(self, projected: Tensor) -> Tensor:
        return torch.unflatten(projected, 1, (-1, self.head_size)).transpose(0, 1)

    def _merge(self, heads: Tensor) -> Tensor:
        output: Tensor = self.o_proj(heads.transpose(0, 1).flatten(1))
        return output

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self.rotary(heads, positions[None])
        rotated: Tensor = heads * cos + rotate_half(heads) * sin
        return rotated


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    # Repeated by hand: CUDA's fused kernels take a mask or grouped heads, but not both.
    keys, values = (states.repeat_interleave(len(queries) // len(keys), dim=0) for states in (keys, values))
    return nn.functional.scaled_dot_product_attention(queries[None], keys[None], values[None], visible)[0]
