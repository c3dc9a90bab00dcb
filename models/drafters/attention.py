"""The attention of a drafter's Llama-type layer, in both views of the contract."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from drafthead.models.batch import Batch
from drafthead.models.decoding.kv_cache import key_value_shape
from drafthead.models.decoding.tree import within_window
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.ttt_attention import Context, KeysValues, attend

# The other kinds change their frequencies with the length of the input, so unroll and step would differ.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")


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


class TokenShares(NamedTuple):
    """The part of each projection that comes from the tokens, with its bias."""

    queries: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None


NO_SHARES = TokenShares()


def _project(projection: nn.Linear, inputs: Tensor, share: Tensor | None) -> Tensor:
    """With a `share`, the inputs are only the last part of what the projection reads."""
    if share is None:
        return linear(inputs, projection.weight, projection.bias)
    return torch.addmm(share, inputs, projection.weight[:, -inputs.shape[1] :].T)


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

    def token_shares(self, embedded: Tensor | None, batch: Batch) -> list[TokenShares]:
        """Return what the tokens add to the projections: of all rows' keys and values, and then of each depth.

        `embedded` [rows, width] is the first part of each row's input, or None if no part depends on the token alone.
        An anchor's later depths are fed the tokens of the anchors that follow it, so each is projected only once.
        """
        if embedded is None:
            return [NO_SHARES] * (batch.depth + 1)
        width = embedded.shape[1]
        keys, values = (linear(embedded, own.weight[:, :width], own.bias) for own in (self.k_proj, self.v_proj))
        fed = torch.cat([batch.anchors, batch.depth_rows[-1:, :-1].flatten()])  # the last anchor's depths go beyond
        queries = linear(embedded.index_select(0, fed), self.q_proj.weight[:, :width], self.q_proj.bias)
        shares = [TokenShares(None, keys, values), TokenShares(queries[: len(batch.anchors)])]
        places = torch.arange(len(batch.anchors), device=fed.device)
        for level in range(1, batch.depth):
            ahead = level * batch.valid[:, level]  # a depth that is not valid stays at its anchor, in its document
            own_keys, own_values = (own.index_select(0, batch.anchors + ahead) for own in (keys, values))
            shares.append(TokenShares(queries.index_select(0, places + ahead), own_keys, own_values))
        return shares

    def keys_values(self, inputs: Tensor, positions: Tensor, shares: TokenShares = NO_SHARES) -> KeysValues:
        keys, values = _project(self.k_proj, inputs, shares.keys), _project(self.v_proj, inputs, shares.values)
        return self._rotate(self.k_norm(self._heads(keys)), positions), self._heads(values)

    def queries(self, inputs: Tensor, positions: Tensor, share: Tensor | None = None) -> Tensor:
        return self._rotate(self.q_norm(self._heads(_project(self.q_proj, inputs, share))), positions)

    def cached(self, inputs: Tensor, positions: Tensor, context: KeysValues, visible: Tensor) -> Tensor:
        return self._merge(attend(self.queries(inputs, positions), *context, within_window(visible, self.window)))

    def unrolled(
        self, inputs: Tensor, positions: Tensor, share: Tensor | None, context: Context, chain: Sequence[KeysValues]
    ) -> Tensor:
        return self._merge(context.attend(self.queries(inputs, positions, share), chain, self.window))

    def _heads(self, projected: Tensor) -> Tensor:
        return torch.unflatten(projected, 1, (-1, self.head_size))

    def _merge(self, heads: Tensor) -> Tensor:
        output: Tensor = self.o_proj(heads.flatten(1))
        return output

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        cos, sin = (table.transpose(0, 1) for table in self.rotary(heads, positions[None]))
        half = self.head_size // 2
        sin[..., :half].neg_()
        return torch.mul(heads, cos).addcmul_(heads.roll(half, -1), sin)
