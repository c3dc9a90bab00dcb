"""The pieces with which a block drafter's config is read, in the plain format or in speculators'.

Readers differ in their defaults, and in where they look for causality, the window, the taps and the first draft's slot.
So each finds those itself, and hands them to `read_config`. Here `keys` is the JSON of a config.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.state_dict import eagle
from drafthead.export.state_dict.adapter import OUR_LIMIT, RESTORE, StateDictError
from drafthead.models.drafters.block_config import BlockConfig, Visibility
from drafthead.models.drafters.dflash2 import DFlash2Config
from drafthead.models.drafters.dspark import DSparkConfig

# In the plain format.
ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}
NESTED = "dflash_config"
SLIDING = "sliding_attention"
FULL = "full_attention"
OWN_HEAD = "has_own_lm_head"
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")  # engines need all of them
# What transformers fills in for a Qwen3, where that differs from a Llama.
QWEN3_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32, "max_position_embeddings": 32768}
# In speculators' format.
LAYER_KEYS = "transformer_layer_config"
SPECULATORS_TAPS = "aux_hidden_state_layer_ids"

CONFIG_CLASSES: dict[str, type[BlockConfig]] = {"dflash": BlockConfig, "dflash2": DFlash2Config, "dspark": DSparkConfig}
DEFAULT_BLOCK_SIZE = 16  # DFlash's published one
# Keys that some engine obeys and that no drafter here has, at the top or in `dflash_config`, each with the value that
# changes nothing.
NEUTRAL_VALUES = {
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "no_rope_layers": [],
    "use_gemma_norm": False,
    "logit_scale": 1,
    "use_aux_hidden_state": True,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "markov_head_type": "vanilla",
    "dspark_draft_topk": None,
    "quantization_config": None,
}
MASK_EMBEDDING = "mask_embedding.pt"  # a file that replaces the mask token's embedding


def read_config(
    artifact: Artifact,
    layer_keys: Mapping[str, Any],
    *,
    taps: Sequence[int],
    visibility: Sequence[Visibility],
    mask_token_id: int | None,
    sample_from_anchor: bool,
    block_size: int | None,
    draft_vocab_size: int | None = None,
    method_keys: Mapping[str, Any],
) -> BlockConfig:
    """Return the drafter of `artifact.method` whose layers a Qwen3 config describes.

    `taps` are numbered as transformers' `hidden_states`. Of `method_keys` it reads the fields that the method's config
    adds to DFlash's. An embedding or head among the stored tensors is the drafter's own, and a missing one is borrowed.
    """
    _require_supported(artifact, layer_keys)
    vocab_size = layer_keys["vocab_size"]
    if not taps or list(taps) != sorted(set(taps)):
        raise StateDictError(f"Its taps {list(taps)} are not distinct and ascending", RESTORE)
    if mask_token_id is None or not 0 <= mask_token_id < vocab_size:
        raise StateDictError(f"Its mask_token_id is {mask_token_id}, which is none of its {vocab_size} tokens", RESTORE)
    draft_vocab_size = draft_vocab_size or vocab_size
    switches = eagle.keys_turned_on(layer_keys, ["attention_bias"])
    switches |= eagle.switches_with_tensors(artifact, own_embedding="embed_tokens")
    if draft_vocab_size == vocab_size and not _declares_trained_head(artifact.config):
        switches |= eagle.switches_with_tensors(artifact, own_head="lm_head")
    depth = (block_size or DEFAULT_BLOCK_SIZE) - (0 if sample_from_anchor else 1)
    config_class = CONFIG_CLASSES[artifact.method]
    own_fields = config_class.model_fields.keys() - BlockConfig.model_fields.keys()
    return config_class(
        method=artifact.method,
        depth=artifact.manifest.drafter.depth if artifact.manifest else min(depth, MAX_DEPTH),
        hidden_size=layer_keys["hidden_size"],
        vocab_size=vocab_size,
        draft_vocab_size=draft_vocab_size,
        borrows_head=eagle.borrows_head(artifact, draft_vocab_size, vocab_size),
        taps=tuple(taps),
        switches=tuple(sorted(switches)),
        layer=eagle.read_layer(layer_keys),
        visibility=tuple(visibility),
        mask_token_id=mask_token_id,
        sample_from_anchor=sample_from_anchor,
        **{name: method_keys[name] for name in own_fields if _is_given(method_keys, name)},
    )


def nested_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys under a plain config's `dflash_config`."""
    return dict(keys.get(NESTED) or {})


def taps_after(layer_ids: Sequence[int] | None) -> list[int]:
    """Return the taps that a plain config's `target_layer_ids` name. They are those layers' outputs."""
    return [layer + 1 for layer in layer_ids or ()]


def layer_types(keys: Mapping[str, Any]) -> list[str]:
    """Return the type of each layer, as transformers' Qwen3 config has it or fills it in."""
    num_layers = keys["num_hidden_layers"]
    if keys.get("layer_types") is None:
        first_sliding = keys.get("max_window_layers", 28) if qwen3_window(keys) else num_layers
        return [SLIDING if index >= first_sliding else FULL for index in range(num_layers)]
    types = list(keys["layer_types"])
    if len(types) != num_layers or not set(types) <= {SLIDING, FULL}:
        raise StateDictError(f"Its layer_types do not call each of {num_layers} layers {SLIDING} or {FULL}", RESTORE)
    return types


def qwen3_window(keys: Mapping[str, Any]) -> int | None:
    """Return `sliding_window` as transformers' Qwen3 config keeps it, which is only with `use_sliding_window`."""
    return keys.get("sliding_window", 4096) if keys.get("use_sliding_window") else None


def default_causality(types: Sequence[str]) -> list[bool]:
    """Return whether each layer is causal where a config does not say: a sliding one is, and a full one is not."""
    return [layer_type == SLIDING for layer_type in types]


def read_visibility(types: Sequence[str], *, window: int | None, causal: bool | None) -> list[Visibility]:
    """Return what each layer sees. `window` is the sliding layers', and a `causal` that is given holds for all."""
    if SLIDING in types and not window:
        cure = "Set sliding_window, and use_sliding_window to true."
        raise StateDictError("It has sliding layers, and its config gives them no window", cure)
    return [
        Visibility(window if layer_type == SLIDING else None, by_default if causal is None else bool(causal))
        for layer_type, by_default in zip(types, default_causality(types), strict=True)
    ]


def names_rope_base(keys: Mapping[str, Any]) -> bool:
    """Return whether a config has a `rope_theta`, in the form of either version of transformers."""
    places = (keys, keys.get("rope_parameters") or {}, keys.get("rope_scaling") or {})
    return any(place.get("rope_theta") for place in places)


def unknown_key_error(artifact: Artifact, name: str, value: object) -> InputError:
    """Return the refusal of a key whose meaning no drafter here has."""
    return InputError(f"{artifact.place} has {name} {value}, which drafthead cannot follow", OUR_LIMIT)


def _declares_trained_head(keys: Mapping[str, Any]) -> bool:
    """Return whether a head over the whole vocabulary was trained. Any other is taken for a copy of the target's."""
    return bool(keys.get(OWN_HEAD) and keys.get("draft_vocab_size"))


def _is_given(keys: Mapping[str, Any], name: str) -> bool:
    if name == "final_logit_softcapping":  # engines take 0 for no cap
        return bool(keys.get(name))
    return keys.get(name) is not None


def _require_supported(artifact: Artifact, layer_keys: Mapping[str, Any]) -> None:
    """Refuse a drafter that has more than drafthead's networks do, and which would so be replayed wrongly."""
    rope_keys = layer_keys.get("rope_parameters") or {}
    neutral_values = NEUTRAL_VALUES | {"target_hidden_size": layer_keys["hidden_size"]}
    for keys in (artifact.config, nested_keys(artifact.config), layer_keys, rope_keys):
        for key, neutral in neutral_values.items():
            if keys.get(key) not in (None, neutral):
                raise unknown_key_error(artifact, key, keys[key])
    if artifact.method == "dspark" and artifact.repository.find(MASK_EMBEDDING):  # vLLM would pass over it
        raise InputError(f"{artifact.place} has a {MASK_EMBEDDING}, which drafthead cannot follow", OUR_LIMIT)
