"""One layer of a block drafter. Its queries come from the blocks, and its keys and values also from the context."""

from typing import NamedTuple

from torch import Tensor, nn

from drafthead.models.drafters.attention import AttentionProjections
from drafthead.models.drafters.block_attention import BlockAttention
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.lean_layers import LeanMLP, LeanRMSNorm


class BlockInputs(NamedTuple):
    """What every layer reads beside the blocks themselves."""

    context: Tensor  # [rows, hidden]: the target's fused taps, which no layer changes
    context_positions: Tensor  # [rows]
    slot_positions: Tensor  # [blocks * slots]


class BlockLayer(nn.Module):
    """A Qwen3 decoder layer on `blocks` [blocks, slots, hidden], whose attention also reads the context."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        layer = config.llama()
        has_bias = "attention_bias" in config.switches
        self.input_layernorm = LeanRMSNorm(config.hidden_size, layer.rms_norm_eps)
        self.self_attn = AttentionProjections(layer, config.hidden_size, has_bias=has_bias, has_qk_norm=True)
        self.post_attention_layernorm = LeanRMSNorm(config.hidden_size, layer.rms_norm_eps)
        self.mlp = LeanMLP(layer)  # type: ignore[no-untyped-call]

    def forward(self, blocks: Tensor, inputs: BlockInputs, attention: BlockAttention) -> Tensor:
        """Return the blocks after this layer."""
        blocks = blocks + self.attend(self.input_layernorm(blocks), inputs, attention)
        return self.add_feed_forward(blocks)

    def attend(self, normed: Tensor, inputs: BlockInputs, attention: BlockAttention) -> Tensor:
        """Return what attention adds to the blocks. The context goes through the same projections, but not the norm."""
        projections = self.self_attn
        slots = normed.flatten(0, 1)
        attended = attention(
            projections.queries(slots, inputs.slot_positions),
            context=projections.keys_values(inputs.context, inputs.context_positions),
            blocks=projections.keys_values(slots, inputs.slot_positions),
        )
        return projections.merge_heads(attended).view(normed.shape)

    def add_feed_forward(self, blocks: Tensor) -> Tensor:
        """Return the blocks with the MLP's output added."""
        output: Tensor = blocks + self.mlp(self.post_attention_layernorm(blocks))
        return output
