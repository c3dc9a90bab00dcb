"""EAGLE-1 and EAGLE-3 in other formats, all of which store them as a small Llama.

The formats differ in which keys of that Llama config count, and in what those mean. In this file, `keys` is the JSON of
such a config, and `config` is drafthead's own.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from drafthead.configs.engines.base import MIN_LAYERS_FOR_PUBLISHED_TAPS
from drafthead.configs.target_facts import TargetFacts, published_taps
from drafthead.errors import InputError
from drafthead.export.artifact import DEFAULT_DEPTH, Artifact
from drafthead.export.state_dict.adapter import OUR_LIMIT, RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.vocabulary import OFFSET_MAP, TARGET_MASK, TokenMapAdapter
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.eagle_config import STATIC_ROPE, EagleConfig
from drafthead.models.files.weights import Weights

TAPS = "eagle_aux_hidden_state_layer_ids"
NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
ROPE_BUFFERS = r".*rotary_emb\..*"  # some trainers save them, and every engine computes its own
# The modules that formats put inside the decoder layer.
LAYER_MODULES = ("input_layernorm", "hidden_norm", "self_attn", "post_attention_layernorm", "mlp")
# Keys that engines obey and that no drafter here has, each with the value that changes nothing.
NEUTRAL_VALUES = {"mlp_bias": False, "is_causal": True, "partial_rotary_factor": 1, "quantization_config": None}
ASSUMED_NUM_LAYERS = 32  # of a target about which nothing is known


# Tensors.


@dataclass(frozen=True, kw_only=True)
class EagleAdapter(TokenMapAdapter):
    """An adapter that folds the drafter's `fc_scales` into the weight of `fc`, as no format has them."""

    config: EagleConfig | BlockConfig

    def to_stored(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        column_scales = state_dict["fc_scales"].repeat_interleave(self.config.hidden_size)
        return super().to_stored(state_dict | {"fc.weight": state_dict["fc.weight"] * column_scales})

    def _assemble(self, weights: Weights, place: str) -> Drafter:
        rope_type = self.config.layer["rope_parameters"]["rope_type"]
        if rope_type not in STATIC_ROPE:
            raise InputError(
                f"{place} uses {rope_type} RoPE, which changes with the input's length, "
                "and drafthead cannot replay that",
                OUR_LIMIT,
            )
        return super()._assemble(weights, place)

    def _from_stored(self, weights: Weights) -> tuple[DrafterConfig, dict[str, Tensor]]:
        config, state_dict = super()._from_stored(weights)
        state_dict["fc_scales"] = torch.ones_like(state_dict["fc_scales"])
        return config, state_dict


def eagle_adapter(
    config: EagleConfig,
    *,
    model_prefix: str = "",
    layer_prefix: str = "layers.0.",
    later_norm: str = "input_layernorm",
    biased_projections: str = "qkvo",
    ignored: str = "",
    target: str | None = None,
) -> StateDictAdapter:
    """Return the adapter for an EAGLE drafter whose tensors are stored under these prefixes.

    `layer_prefix` is that of the first layer. `later_norm` names the norm before the attention of any later one.
    `biased_projections` holds the initials of the attention projections whose bias is stored, if the config has any.
    """
    exceptions = {
        "own_embedding": f"{model_prefix}embed_tokens.weight",
        "own_head": "lm_head.weight",
        "lm_head.weight": "lm_head.weight",
        "vocabulary": OFFSET_MAP if config.draft_vocab_size < config.vocab_size else None,
        "fc_scales": None,
    }
    for projection in set("qkvo") - set(biased_projections):
        exceptions[f"self_attn.{projection}_proj.bias"] = None

    def stored_name(name: str) -> str | None:
        if name in exceptions:
            return exceptions[name]
        if later := re.fullmatch(r"later_layers\.(\d+)\.(.+)", name):
            in_layer = exceptions.get(later[2], later[2].replace("input_layernorm", later_norm))
            return in_layer and f"{model_prefix}layers.{int(later[1]) + 1}.{in_layer}"
        if name.startswith(LAYER_MODULES):
            return model_prefix + layer_prefix + name
        return model_prefix + name

    return EagleAdapter(config=config, stored_name=stored_name, ignored=ignored, target=target)


def with_more_taps(
    config: EagleConfig, state_dict: dict[str, Tensor], taps: tuple[int, ...]
) -> tuple[EagleConfig, dict[str, Tensor]]:
    """Return the same drafter with these taps, which include its own. `fc` has zeros for the others."""
    hidden_size = config.hidden_size
    columns_by_tap = dict(zip(config.taps, state_dict["fc.weight"].split(hidden_size, dim=1), strict=True))
    scale_by_tap = dict(zip(config.taps, state_dict["fc_scales"].tolist(), strict=True))
    zeros = torch.zeros(hidden_size, hidden_size)
    widened = {
        "fc.weight": torch.cat([columns_by_tap.get(tap, zeros) for tap in taps], dim=1),
        "fc_scales": torch.tensor([scale_by_tap.get(tap, 1.0) for tap in taps]),
    }
    return config.model_copy(update={"taps": taps}), state_dict | widened


def unused_tensors(artifact: Artifact) -> str:
    """Return a pattern for the stored tensors that change nothing. Trainers save a token map even for all tokens."""
    patterns = [ROPE_BUFFERS, TARGET_MASK]
    if OFFSET_MAP in artifact.weights and not artifact.weights[OFFSET_MAP].any():
        patterns.append(OFFSET_MAP)
    return "|".join(patterns)


def borrows_head(artifact: Artifact, draft_vocab_size: int | None, vocab_size: int) -> bool:
    """Return whether the target's head stands in for a missing one. It cannot for a reduced vocabulary."""
    return "lm_head.weight" not in artifact.weights and draft_vocab_size in (None, vocab_size)


# Whole configs.


def llama_keys(config: EagleConfig) -> dict[str, Any]:
    """Return the drafter's config as that of a Llama in transformers 4."""
    keys = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": config.num_layers,
        **as_transformers_4(config.layer),
        **older_rope_keys(config.layer["rope_parameters"]),
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": False,
    }
    for switch in config.switches:
        if switch in (*NORMS, "attention_bias", "fc_bias"):
            keys[switch] = True
    if config.taps:
        keys[TAPS] = list(config.taps)
    return keys


def llama_keys_for_both_versions(config: EagleConfig) -> dict[str, Any]:
    """Return `llama_keys` with RoPE under the keys of both transformers 4 and 5."""
    return llama_keys(config) | {"rope_parameters": config.layer["rope_parameters"]}


def window_keys(config: EagleConfig) -> dict[str, Any]:
    """Return the config's keys for the drafter's sliding window, if it has one."""
    if not config.window:
        return {}
    layer_types = ["sliding_attention"] * config.num_layers
    return {"sliding_window": config.window, "use_sliding_window": True, "layer_types": layer_types}


def read_config(
    artifact: Artifact,
    keys: Mapping[str, Any],
    *,
    taps: Sequence[int],
    switches: Collection[str],
    draft_vocab_size: int | None = None,
    window: int | None = None,
    borrows_head: bool = False,
    depth: int = DEFAULT_DEPTH,
) -> EagleConfig:
    """Return the drafter that a Llama config describes. The keywords are what each format reads in its own way."""
    num_layers = _count_layers(artifact, keys)
    _require_neutral_values(keys, has_taps=bool(taps))
    if artifact.method == "eagle3" and (not taps or list(taps) != sorted(set(taps))):
        raise StateDictError(f"Its taps {list(taps)} are not distinct and ascending", f"Name them in {TAPS}. {RESTORE}")
    layer = read_layer(keys)
    if num_layers > 1:
        layer["num_hidden_layers"] = num_layers
    return EagleConfig(
        method=artifact.method,
        depth=artifact.manifest.drafter.depth if artifact.manifest else depth,
        hidden_size=keys["hidden_size"],
        vocab_size=keys["vocab_size"],
        draft_vocab_size=draft_vocab_size or keys["vocab_size"],
        borrows_head=borrows_head,
        taps=tuple(taps),
        switches=tuple(sorted(switches)),
        layer=layer,
        window=window,
    )


def _count_layers(artifact: Artifact, keys: Mapping[str, Any]) -> int:
    """Return the number of stored layers. Refuse those that the config does not describe, or drafthead cannot run."""
    num_layers = next(index for index in count(1) if not artifact.has(rf"(model\.)?layers\.{index}\."))
    limits = {
        "has a width other than its target's": keys.get("target_hidden_size") not in (None, keys["hidden_size"]),
        "is an EAGLE-1 with several layers": num_layers > 1 and artifact.method != "eagle3",
        "has layers with a window and layers without": len(set((keys.get("layer_types") or ())[:num_layers])) > 1,
    }
    for limit, is_passed in limits.items():
        if is_passed:
            raise InputError(f"{artifact.place} {limit}, which drafthead does not read", OUR_LIMIT)
    if keys.get("num_hidden_layers") != num_layers:
        stored = "one layer" if num_layers == 1 else f"{num_layers} layers"
        cause = f"Its config has num_hidden_layers {keys.get('num_hidden_layers')}, and it has {stored}"
        raise StateDictError(cause, f"Set the key to {num_layers}.")
    return num_layers


def _require_neutral_values(keys: Mapping[str, Any], *, has_taps: bool) -> None:
    neutral_values = dict(NEUTRAL_VALUES)
    if has_taps:
        neutral_values["use_aux_hidden_state"] = True
    all_keys = _nested_keys(keys) | dict(keys)
    for key, neutral in neutral_values.items():
        if all_keys.get(key) not in (None, neutral):
            raise StateDictError(
                f"Its config has {key} {all_keys[key]}, which drafthead cannot follow",
                "Remove it if it is stray. If not, this is a limit of drafthead's.",
            )


def read_layer(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the decoder layer. One that the config lacks has transformers' default."""
    num_heads = keys["num_attention_heads"]
    layer = {
        "intermediate_size": keys["intermediate_size"],
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.get("num_key_value_heads") or num_heads,
        "head_dim": keys.get("head_dim") or keys["hidden_size"] // num_heads,
        "hidden_act": keys.get("hidden_act", "silu"),
        "rms_norm_eps": float(keys.get("rms_norm_eps", 1e-6)),
        "max_position_embeddings": int(keys.get("max_position_embeddings", 2048)),
        "rope_parameters": rope_parameters(keys),
    }
    if not all(0 < value < math.inf for value in (layer["rms_norm_eps"], layer["rope_parameters"]["rope_theta"])):
        raise StateDictError("Its rms_norm_eps and rope_theta are not both positive numbers", RESTORE)
    return layer


def _nested_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
    return dict(keys.get("eagle_config") or {})


# RoPE. transformers 5 keeps it in `rope_parameters`, and version 4 in `rope_theta` and `rope_scaling`.


def rope_parameters(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's RoPE settings in transformers 5's form, from the keys of either version."""
    stored = dict(keys.get("rope_parameters") or keys.get("rope_scaling") or {})
    rope_type = stored.pop("type", "default")
    theta = stored.get("rope_theta", keys.get("rope_theta", 10000))
    rope = {"rope_type": rope_type, **stored, "rope_theta": float(theta)}
    if rope["rope_type"] == "yarn":  # fixed now, as the position limit may be raised later
        rope.setdefault("original_max_position_embeddings", keys.get("max_position_embeddings", 2048))
    return rope


def older_rope_keys(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Return these RoPE settings under transformers 4's keys, which version 5 reads too."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else scaling}


def as_transformers_4(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that transformers 4 would read: all but `rope_parameters`."""
    return {key: value for key, value in keys.items() if key != "rope_parameters"}


# Taps.


def default_taps(artifact: Artifact, target: TargetFacts | None) -> tuple[int, ...]:
    """Return the taps that an engine assumes. With no target at hand, its depth is guessed from any named taps."""
    if artifact.method != "eagle3":
        return ()
    if target:
        return published_taps(target.num_layers)
    if taps := artifact.config.get(TAPS):
        return published_taps(max(MIN_LAYERS_FOR_PUBLISHED_TAPS, taps[-1] + 3))
    return published_taps(ASSUMED_NUM_LAYERS)


def named_taps(keys: Mapping[str, Any]) -> list[int]:
    """Return the taps that vLLM's model runner finds in a config, as layers' inputs. Keys are tried in its order."""
    if keys.get(TAPS):
        return list(keys[TAPS])
    dflash_keys = keys.get("dflash_config") or {}
    outputs = dflash_keys.get("target_layer_ids") or keys.get("dspark_target_layer_ids") or keys.get("target_layer_ids")
    if outputs:
        return [layer + 1 for layer in outputs]
    return list(dflash_keys.get("layer_ids") or _nested_keys(keys).get("layer_ids") or ())


def nested_taps(keys: Mapping[str, Any]) -> list[int]:
    """Return the taps under `eagle_config`, where some trainers number layers' outputs and some their inputs."""
    return list(_nested_keys(keys).get(TAPS) or ())


# Switches.


def keys_turned_on(keys: Mapping[str, Any], names: Collection[str]) -> set[str]:
    """Return those of these names that have a true value in the config."""
    return {name for name in names if keys.get(name)}


def switches_with_tensors(artifact: Artifact, **patterns: str) -> set[str]:
    """Return the switches, given as keywords, for which a stored tensor matches the pattern."""
    return {switch for switch, pattern in patterns.items() if artifact.has(pattern)}


def norms_in_config(keys: Mapping[str, Any]) -> set[str]:
    """Return the norms that a config turns on. As in vLLM, `norm_before_fc` may also stand in `eagle_config`."""
    nested = {key: value for key, value in _nested_keys(keys).items() if key == "norm_before_fc"}
    return keys_turned_on({**keys, **nested}, NORMS)


def norms_with_tensors(artifact: Artifact) -> set[str]:
    """Return the norms whose weights the checkpoint holds, whatever its config says."""
    return switches_with_tensors(artifact, fc_norm=r"(model\.)?fc_norm\.", norm_before_fc=r"(model\.)?input_norm\.")


def sliding_window(keys: Mapping[str, Any]) -> int | None:
    """Return the layer's sliding window. A config's `sliding_window` counts only if `layer_types` says so."""
    layer_types = keys.get("layer_types") or ()
    return keys.get("sliding_window") if "sliding_attention" in layer_types else None
