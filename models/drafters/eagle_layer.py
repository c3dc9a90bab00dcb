"""The layers after the first, which some other trainers' EAGLE-3 drafters have."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP

from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.drafters.attention import Attention
from drafthead.models.drafters.eagle_config import EagleConfig
from drafthead.models.drafters.ttt_attention import Context, KeysValues


class LaterLayer(nn.Module):
    """An ordinary decoder layer, which reads only the output of the layer before it."""

    def __init__(self, config: EagleConfig, index: int) -> None:
        super().__init__()
        layer = config.llama()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, layer.rms_norm_eps)
        self.self_attn = Attention(config, config.hidden_size, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, layer.rms_norm_eps)
        self.mlp = LlamaMLP(layer)

    def keys_values(self, hidden: Tensor, positions: Tensor) -> KeysValues:
        """Return the rotated keys and the values of these inputs."""
        return self.self_attn.keys_values(self.input_layernorm(hidden), positions)

    def unrolled(self, hidden: Tensor, positions: Tensor, context: Context, chain: Sequence[KeysValues]) -> Tensor:
        """Return the layer's output at one depth of the unroll. `chain` has an entry for each depth from 2 on."""
        attended = self.self_attn.unrolled(self.input_layernorm(hidden), positions, None, context, chain)
        return self._feed_forward(hidden + attended)

    def cached(self, hidden: Tensor, positions: Tensor, attention_mask: Tensor, cache: KVCache) -> Tensor:
        """Append these slots to the cache, and return the layer's output for them."""
        attended = self.self_attn.cached(self.input_layernorm(hidden), positions, attention_mask, cache)
        return self._feed_forward(hidden + attended)

    def _feed_forward(self, residual: Tensor) -> Tensor:
        output: Tensor = residual + self.mlp(self.post_attention_layernorm(residual))
        return output
