"""The attention of a drafter's Llama layer: its projections, and how an EAGLE runs them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from drafthead.models.batch import Batch
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import within_window
from drafthead.models.drafters.eagle_config import EagleConfig
from drafthead.models.drafters.lean_layers import LeanRMSNorm
from drafthead.models.drafters.ttt_attention import Context, KeysValues, attend


class TokenProjections(NamedTuple):
    """The part of each projection that comes from the token embeddings, with the projection's bias."""

    queries: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None


NO_TOKEN_PROJECTIONS = TokenProjections()


class AttentionProjections(nn.Module):
    """The weights of grouped-query attention with RoPE, whose input may be wider than its output."""

    def __init__(self, layer: LlamaConfig, input_size: int, *, has_bias: bool, has_qk_norm: bool) -> None:
        super().__init__()
        self.head_size: int = layer.to_dict()["head_dim"]
        query_size = layer.num_attention_heads * self.head_size
        key_size = layer.to_dict()["num_key_value_heads"] * self.head_size
        self.q_proj = nn.Linear(input_size, query_size, bias=has_bias)
        self.k_proj = nn.Linear(input_size, key_size, bias=has_bias)
        self.v_proj = nn.Linear(input_size, key_size, bias=has_bias)
        self.o_proj = nn.Linear(query_size, layer.hidden_size, bias=has_bias)
        norm_class = LeanRMSNorm if has_qk_norm else nn.Identity
        self.q_norm = norm_class(self.head_size, layer.rms_norm_eps)
        self.k_norm = norm_class(self.head_size, layer.rms_norm_eps)
        self.rotary = LlamaRotaryEmbedding(layer)

    def keys_values(
        self, inputs: Tensor, positions: Tensor, from_tokens: TokenProjections = NO_TOKEN_PROJECTIONS
    ) -> KeysValues:
        """Return the rotated keys and the values of these inputs."""
        keys = _project(self.k_proj, inputs, from_tokens.keys)
        values = _project(self.v_proj, inputs, from_tokens.values)
        return self._rotate(self.k_norm(self._split_heads(keys)), positions), self._split_heads(values)

    def queries(self, inputs: Tensor, positions: Tensor, from_tokens: Tensor | None = None) -> Tensor:
        """Return the rotated queries [n, heads, head size] of these inputs."""
        queries = _project(self.q_proj, inputs, from_tokens)
        return self._rotate(self.q_norm(self._split_heads(queries)), positions)

    def merge_heads(self, heads: Tensor) -> Tensor:
        """Return the attention's output, given what each head has drawn [n, heads, head size]."""
        output: Tensor = self.o_proj(heads.flatten(1))
        return output

    def _split_heads(self, projected: Tensor) -> Tensor:
        return torch.unflatten(projected, 1, (-1, self.head_size))

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Apply RoPE. Negating half of the sines spares negating half of every head."""
        cos, sin = (table.transpose(0, 1) for table in self.rotary(heads, positions[None]))
        half = self.head_size // 2
        sin[..., :half].neg_()
        return torch.mul(heads, cos).addcmul_(heads.roll(half, -1), sin)


class Attention(AttentionProjections):
    """The attention of an EAGLE's layer, both for the unroll and for a cached step."""

    def __init__(self, config: EagleConfig, input_size: int, layer_index: int = 0) -> None:
        has_bias = "attention_bias" in config.switches
        super().__init__(config.llama(), input_size, has_bias=has_bias, has_qk_norm="qk_norm" in config.switches)
        self.window = config.window
        self.layer_index = layer_index

    def project_tokens(self, embedded: Tensor | None, batch: Batch) -> tuple[TokenProjections, list[TokenProjections]]:
        """Return what the tokens add to the projections: to the keys and values of all rows, and at each depth.

        `embedded` [rows, width] is the first part of each row's input, or None if no part depends on the token alone.
        Neighbouring anchors are fed the same token at different depths, and each token is projected only once.
        """
        if embedded is None:
            return NO_TOKEN_PROJECTIONS, [NO_TOKEN_PROJECTIONS] * batch.depth
        width = embedded.shape[1]
        keys = linear(embedded, self.k_proj.weight[:, :width], self.k_proj.bias)
        values = linear(embedded, self.v_proj.weight[:, :width], self.v_proj.bias)
        # A slot is fed the token of its row, which is the next token of the row before.
        fed_tokens = embedded.index_select(0, batch.slot_rows() - 1)
        queries = linear(fed_tokens, self.q_proj.weight[:, :width], self.q_proj.bias)

        by_depth = [TokenProjections(queries[batch.slots(0)])]
        first_slots = torch.arange(0, len(batch.anchors) * batch.slot_stride, batch.slot_stride, device=keys.device)
        for depth_index in range(1, batch.depth):
            offsets = torch.where(batch.valid[:, depth_index], depth_index, 0)  # if not valid, stay in the document
            rows = batch.anchors + offsets
            depth_keys = keys.index_select(0, rows)
            depth_values = values.index_select(0, rows)
            by_depth.append(TokenProjections(queries.index_select(0, first_slots + offsets), depth_keys, depth_values))
        return TokenProjections(keys=keys, values=values), by_depth

    def cached(self, inputs: Tensor, positions: Tensor, attention_mask: Tensor, cache: KVCache) -> Tensor:
        """Append the inputs' keys and values to the cache, and return the attention's output over all that it holds."""
        # The cache holds [1, heads, slots, head size].
        keys, values = (states.transpose(0, 1)[None] for states in self.keys_values(inputs, positions))
        keys, values = (states[0].transpose(0, 1) for states in cache.update(keys, values, self.layer_index))
        queries = self.queries(inputs, positions)
        return self.merge_heads(attend(queries, keys, values, within_window(attention_mask, self.window)))

    def unrolled(
        self,
        inputs: Tensor,
        positions: Tensor,
        from_tokens: Tensor | None,
        context: Context,
        chain: Sequence[KeysValues],
    ) -> Tensor:
        """Return the attention's output at one depth of the unroll. `chain` has an entry for each depth from 2 on."""
        queries = self.queries(inputs, positions, from_tokens)
        return self.merge_heads(context.attend(queries, chain, self.window))


def _project(projection: nn.Linear, inputs: Tensor, from_tokens: Tensor | None) -> Tensor:
    """Apply a projection. If the tokens' part is given, `inputs` are only the rest of what the projection reads."""
    if from_tokens is None:
        return linear(inputs, projection.weight, projection.bias)
    return torch.addmm(from_tokens, inputs, projection.weight[:, -inputs.shape[1] :].T)
