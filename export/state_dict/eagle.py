"""Every format stores an EAGLE as a one-layer Llama. They differ in which keys count, and what those mean."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from drafthead.configs.engines import TargetFacts, published_taps
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.state_dict.adapter import OUR_LIMIT, RESTORE, StateDictAdapter, StateDictError
from drafthead.models.drafters.base import DrafterConfig

TAPS = "eagle_aux_hidden_state_layer_ids"
NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
USUAL_DEPTH = 3  # for formats that store none
# Keys that engines obey and that no drafter here has, each with the values that change nothing.
NEUTRAL = {"mlp_bias": False, "is_causal": True, "partial_rotary_factor": 1, "quantization_config": None}
LAYER_PARTS = ("input_layernorm", "hidden_norm", "self_attn", "post_attention_layernorm", "mlp")


def eagle_layout(
    config: DrafterConfig, layer: str = "layers.0.", prefix: str = "", biased: str = "qkvo", **rest: Any
) -> StateDictAdapter:
    """`biased` holds the attention projections whose bias is stored, if the config has any."""
    special = {
        "own_embedding": f"{prefix}embed_tokens.weight",
        "own_head": "lm_head.weight",
        "lm_head.weight": "lm_head.weight",
        "vocabulary": "d2t" if config.draft_vocab_size < config.vocab_size else None,
        "fc_scales": None,
        **{f"self_attn.{part}_proj.bias": None for part in "qkvo" if part not in biased},
    }
    return StateDictAdapter(
        config, lambda ours: special.get(ours, prefix + layer * ours.startswith(LAYER_PARTS) + ours), **rest
    )


def llama_keys(config: DrafterConfig) -> dict[str, Any]:
    layer = dict(config.layer)
    layer |= older_rope_keys(layer.pop("rope_parameters"))
    keys = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, **layer}
    keys |= {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size, "tie_word_embeddings": False}
    keys |= {switch: True for switch in config.switches if switch in (*NORMS, "attention_bias", "fc_bias")}
    return keys | ({TAPS: list(config.taps)} if config.taps else {})


def older_rope_keys(rope: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers 4 keeps RoPE. transformers 5 reads these too."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else scaling}


def read_config(
    artifact: Artifact,
    keys: Mapping[str, Any],
    *,
    taps: Sequence[int],
    switches: Collection[str],
    draft_vocab_size: int | None = None,
    window: int | None = None,
    borrows_head: bool = False,
    depth: int = USUAL_DEPTH,
) -> DrafterConfig:
    """`keys` is a Llama config; one that it lacks has transformers' default. The rest is the format's own reading."""
    if artifact.has(r"(model\.)?layers\.1\.") or keys.get("target_hidden_size") not in (None, keys["hidden_size"]):
        raise InputError(
            f"{artifact.place} has several layers, or a width other than its target's, and drafthead reads neither",
            OUR_LIMIT,
        )
    if (layers := keys.get("num_hidden_layers")) != 1:
        raise StateDictError(f"Its config has num_hidden_layers {layers}, and it has one layer", "Set the key to 1.")
    for key, neutral in (NEUTRAL | {"use_aux_hidden_state": True} if taps else NEUTRAL).items():
        if (value := (nested_keys(keys) | dict(keys)).get(key)) not in (None, neutral):
            raise StateDictError(
                f"Its config has {key} {value}, which drafthead cannot follow",
                "Remove it if it is stray. If not, this is a limit of drafthead's.",
            )
    if artifact.method == "eagle3" and (not taps or list(taps) != sorted(set(taps))):
        raise StateDictError(f"Its taps {list(taps)} are not distinct and ascending", f"Name them in {TAPS}. {RESTORE}")
    heads, depth = keys["num_attention_heads"], artifact.manifest.drafter.depth if artifact.manifest else depth
    layer = {
        "intermediate_size": keys["intermediate_size"],
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("num_key_value_heads") or heads,
        "head_dim": keys.get("head_dim") or keys["hidden_size"] // heads,
        "hidden_act": keys.get("hidden_act", "silu"),
        "rms_norm_eps": float(keys.get("rms_norm_eps", 1e-6)),
        "max_position_embeddings": int(keys.get("max_position_embeddings", 2048)),
        "rope_parameters": rope_of(keys),
    }
    if not all(0 < value < math.inf for value in (layer["rms_norm_eps"], layer["rope_parameters"]["rope_theta"])):
        raise StateDictError("Its rms_norm_eps and rope_theta are not both positive numbers", RESTORE)
    own: dict[str, Any] = {"method": artifact.method, "depth": depth}
    own |= {"hidden_size": keys["hidden_size"], "vocab_size": keys["vocab_size"], "borrows_head": borrows_head}
    own |= {"draft_vocab_size": draft_vocab_size or keys["vocab_size"], "layer": layer, "window": window}
    return DrafterConfig.model_validate(own | {"taps": taps, "switches": sorted(switches)})


def rope_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    """In transformers 5's form, from either version's keys."""
    rope = dict(keys.get("rope_parameters") or keys.get("rope_scaling") or {})
    kind = rope.pop("type", "default")
    rope = {"rope_type": kind, **rope, "rope_theta": float(rope.get("rope_theta", keys.get("rope_theta", 10000)))}
    if rope["rope_type"] == "yarn":  # fixed now, as the position limit may be raised later
        rope.setdefault("original_max_position_embeddings", keys.get("max_position_embeddings", 2048))
    return rope


def default_taps(artifact: Artifact, target: TargetFacts | None) -> tuple[int, ...]:
    """With no target at hand, those of the target that its named taps suggest, or of any."""
    if artifact.method != "eagle3":
        return ()
    named = artifact.config.get(TAPS)
    return published_taps(target.num_layers if target else max(7, named[-1] + 3) if named else 32)


def nested_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    return dict(keys.get("eagle_config") or {})


def named_taps(keys: Mapping[str, Any]) -> list[int]:
    """Return the taps that vLLM's GPU runner finds in a config, as layers' inputs."""
    outputs = keys.get("target_layer_ids") or ()
    return list(keys.get(TAPS) or [layer + 1 for layer in outputs] or nested_keys(keys).get("layer_ids") or ())


def nested_taps(keys: Mapping[str, Any]) -> list[int]:
    """Return the taps under `eagle_config`, where some trainers number layers' outputs and some their inputs."""
    return list(nested_keys(keys).get(TAPS) or ())


def norms_stored(artifact: Artifact) -> set[str]:
    """Return the norms whose weights the checkpoint holds, whatever its config says."""
    return switches_stored(artifact, fc_norm=r"(model\.)?fc_norm\.", norm_before_fc=r"(model\.)?input_norm\.")


def idle_token_map(artifact: Artifact) -> str:
    """Return a pattern for `d2t` if it changes nothing. Trainers save one even for the full vocabulary."""
    return "|d2t" if "d2t" in artifact.weights and not artifact.weights["d2t"].any() else ""


def norms_on(keys: Mapping[str, Any]) -> set[str]:
    """As in vLLM, `norm_before_fc` may also stand in `eagle_config`."""
    nested = {key: value for key, value in nested_keys(keys).items() if key == "norm_before_fc"}
    return switches_on({**keys, **nested}, NORMS)


def lacks_head(artifact: Artifact, draft_vocab_size: int | None, vocab_size: int) -> bool:
    """Whether the target's head stands in. It cannot for a reduced vocabulary."""
    return "lm_head.weight" not in artifact.weights and draft_vocab_size in (None, vocab_size)


def window_of(keys: Mapping[str, Any]) -> int | None:
    return keys.get("sliding_window") if "sliding_attention" in (keys.get("layer_types") or ()) else None


def switches_on(keys: Mapping[str, Any], names: Collection[str]) -> set[str]:
    return {name for name in names if keys.get(name)}


def switches_stored(artifact: Artifact, **patterns: str) -> set[str]:
    """Each switch that has a tensor to match its pattern."""
    return {switch for switch, pattern in patterns.items() if artifact.has(pattern)}
