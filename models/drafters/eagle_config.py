"""The shape of an EAGLE-1 or EAGLE-3 drafter, and the Llama layer that suits a target."""

import copy
from typing import Any, ClassVar, Self, get_args

from transformers import LlamaConfig, PreTrainedConfig

from drafthead.configs.engines.base import DrafterShape
from drafthead.configs.engines.parallelism import AttentionHeads, llama_layer_heads
from drafthead.configs.methods import LOOKUP_ROPE, Norm
from drafthead.configs.sections.base import SMALL_WIDTH, Count
from drafthead.models.decoding.kv_cache import key_value_shape
from drafthead.models.drafters.config import DrafterConfig

# The other kinds change their frequencies with the length of the input, so replay and decoding would differ.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")
# What a Llama layer reads of a RoPE. Other keys are for a family's own attention, such as M-RoPE's axes for images.
# They would send an engine's drafter down another path than the one that it was trained on.
_LLAMA_ROPE_KEYS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)
_LARGEST_HEAD = 256  # that FlashAttention takes
_USUAL_HEAD = 128


class EagleConfig(DrafterConfig, frozen=True):
    """The shape of an EAGLE-1 or EAGLE-3 drafter."""

    # All but the norms come only with other trainers' drafters.
    allowed_switches: ClassVar[tuple[str, ...]] = (
        *get_args(Norm),
        "qk_norm",
        "attention_bias",
        "fc_bias",
        "own_embedding",
        "own_head",
    )

    # The sizes and RoPE settings of its decoder layer, as keys of a Llama config. Another trainer's EAGLE-3 may have
    # several such layers, and only then is `num_hidden_layers` among the keys.
    layer: dict[str, Any]
    window: Count | None = None  # the sliding window of every layer

    @property
    def num_layers(self) -> int:
        """The number of its decoder layers."""
        return int(self.layer.get("num_hidden_layers", 1))

    @property
    def norms(self) -> list[str]:
        """The optional norms among its switches, as the recipe lists them."""
        return sorted(set(self.switches) & set(get_args(Norm)))

    @property
    def shape(self) -> DrafterShape:
        traits = set(self.switches)
        if self.window:
            traits.add("sliding_window")
        if self.num_layers > 1:
            traits.add("several_layers")
        heads = AttentionHeads(self.layer["num_attention_heads"], self.layer["num_key_value_heads"])
        return DrafterShape(traits, self.taps, heads=heads, window=self.window, layer=self.layer)

    def as_first_released(self, target: PreTrainedConfig) -> Self:
        return self.model_copy(update={"layer": layer_like(target)})

    def llama(self) -> LlamaConfig:
        """Return the transformers config of its decoder layers."""
        keys: dict[str, Any] = copy.deepcopy(self.layer) | {"num_hidden_layers": self.num_layers}
        return LlamaConfig(hidden_size=self.hidden_size, **keys)


def layer_like(target: PreTrainedConfig) -> dict[str, Any]:
    """Return the settings of a Llama layer as large as one of the target's. Engines want Llama for any target."""
    hidden_size = target.hidden_size
    num_key_heads, head_size = key_value_shape(target)
    heads = llama_layer_heads(hidden_size, AttentionHeads(target.num_attention_heads, num_key_heads))
    mlp_size = getattr(target, "intermediate_size", None)
    if not isinstance(mlp_size, int) or mlp_size < 2 * hidden_size:  # a mixture may give the width of one small expert
        mlp_size = 4 * hidden_size
    return {
        "intermediate_size": mlp_size,
        "num_attention_heads": heads.query,
        "num_key_value_heads": heads.key_value,
        "head_dim": head_size if head_size <= _LARGEST_HEAD else _USUAL_HEAD,
        "hidden_act": "silu",
        "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
        "max_position_embeddings": getattr(target, "max_position_embeddings", None) or 2**17,
        "rope_parameters": _rope_like(target),
    }


def lookup_layer(target: PreTrainedConfig) -> dict[str, Any]:
    """Return the settings of a layer like the target's, whose attention suits copying from the context."""
    layer = layer_like(target)
    layer["rope_parameters"] = dict(LOOKUP_ROPE)
    # A small target's heads are too narrow to tell tokens apart. Beside layers of several kinds they stay as they
    # are, as an engine then needs pages of one size for all caches.
    has_one_kind = len(set(getattr(target, "layer_types", None) or ())) <= 1
    if 2 * layer["head_dim"] == _USUAL_HEAD and target.hidden_size <= SMALL_WIDTH and has_one_kind:
        layer["head_dim"] = _USUAL_HEAD
    return layer


def with_plain_rope(layer: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a layer whose RoPE has the same base, and no scaling."""
    return layer | {"rope_parameters": {"rope_type": "default", "rope_theta": layer["rope_parameters"]["rope_theta"]}}


def llama_rope(rope: dict[str, Any]) -> dict[str, Any]:
    """Return those of a RoPE's settings that a Llama layer reads."""
    return {key: value for key, value in rope.items() if key in _LLAMA_ROPE_KEYS}


def _rope_like(target: PreTrainedConfig) -> dict[str, Any]:
    """Return the RoPE of the target's full attention if a drafter can use it, and else plain RoPE with the same base.

    A target without RoPE gives the usual base. The drafter has no other way to tell positions.
    """
    parameters = getattr(target, "rope_parameters", None) or {}
    rope = parameters.get("full_attention", parameters) or {}
    is_partial = rope.get("partial_rotary_factor", 1) != 1
    if is_partial or rope.get("rope_type") not in STATIC_ROPE or not rope.get("rope_theta"):
        return {"rope_type": "default", "rope_theta": rope.get("rope_theta") or 10000.0}
    return llama_rope(rope)
