"""DFlash, DFlash2 and DSpark in the plain format: z-lab's, DeepSpec's and SpecForge's checkpoints, and exports.

z-lab's code and SpecForge keep a drafter's own keys under `dflash_config`, and DeepSpec keeps them at the top.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from drafthead.configs.target_facts import TargetFacts
from drafthead.export.artifact import BLOCK_ARCHITECTURES, Artifact
from drafthead.export.importers.block_doubts import plain_doubts
from drafthead.export.state_dict import block_keys, eagle
from drafthead.export.state_dict.adapter import StateDictAdapter, StateDictError
from drafthead.export.state_dict.block import block_adapter
from drafthead.export.state_dict.block_keys import (
    DFLASH2_KEYS,
    FULL,
    NESTED,
    QWEN3_DEFAULTS,
    SLIDING,
    unknown_key_error,
)
from drafthead.models.drafters.block_config import Visibility

# The keys that are read below.
COMMON_KEYS = (
    *("target_layer_ids", "mask_token_id", "block_size", "sample_from_anchor"),
    *("causal", "use_swa", "swa_window_size"),
)
DSPARK_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
# These keep the order of a slot's logits, and engines leave them out, unless a selector adds to the result.
LOGIT_SCALES = ("output_multiplier", "final_logit_softcapping")
EMBEDDING_SCALE = "input_embedding_scale"
KEYS_BY_METHOD = {
    "dflash": (*LOGIT_SCALES, EMBEDDING_SCALE),
    "dflash2": (*LOGIT_SCALES, EMBEDDING_SCALE, *DFLASH2_KEYS),
    "dspark": (EMBEDDING_SCALE, *DSPARK_KEYS),
}
# Keys that bear only on training, or that repeat what other keys say.
IDLE_KEYS = ("confidence_head_alpha", "mask_token", "num_anchors", "num_target_layers")
# SpecForge's names for the parts that drafthead has.
KNOWN_KINDS = {"projector_type": ("dspark",), "attention_mode": ("gqa", "mha")}


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    """Return the block drafter in these files."""
    # The class's own method, which is DSpark also for a DFlash that DeepSpec trained.
    class_method = BLOCK_ARCHITECTURES.get(artifact.architecture, artifact.method)
    keys = _merged_keys(artifact, known=(*COMMON_KEYS, *KEYS_BY_METHOD[class_method]))
    taps = block_keys.taps_after(keys.get("target_layer_ids")) or eagle.named_taps(keys)
    if not taps:
        cure = f"Give the numbers of the layers whose outputs it reads, as {NESTED}.target_layer_ids."
        raise StateDictError("It does not name its taps", cure)
    if artifact.method != "dflash2" and keys.get(EMBEDDING_SCALE) not in (None, 1):
        raise unknown_key_error(artifact, EMBEDDING_SCALE, keys[EMBEDDING_SCALE])
    samples_by_default = class_method == "dspark" and not flag(keys, "dspark_bonus_anchor")
    config = block_keys.read_config(
        artifact,
        QWEN3_DEFAULTS | artifact.config,
        taps=taps,
        visibility=_visibility(keys),
        mask_token_id=keys.get("mask_token_id"),
        sample_from_anchor=flag(keys, "sample_from_anchor", default=samples_by_default),
        block_size=keys.get("block_size"),
        draft_vocab_size=keys.get("draft_vocab_size"),
        method_keys=keys | confidence_keys(artifact, keys["hidden_size"]),
    )
    adapter = block_adapter(config, ignored=eagle.unused_tensors(artifact))
    return replace(adapter, doubts=list(plain_doubts(keys, config, target)))


def flag(keys: Mapping[str, Any], name: str, *, default: bool = False) -> bool:
    """Return the value of a key that is true or false. Text is refused, as engines would take "false" for true."""
    value = keys.get(name)
    if value not in (None, True, False):
        raise StateDictError(f"Its {name} is {value!r}", "Set it to true or false, without quotes.")
    return default if value is None else bool(value)


def confidence_keys(artifact: Artifact, hidden_size: int) -> dict[str, bool]:
    """Return the keys that describe the stored confidence head. Each trainer has other defaults for them."""
    weight = "confidence_head.proj.weight"
    if weight not in artifact.weights:
        return {"enable_confidence_head": False}
    reads_markov_code = artifact.weights.shape(weight)[-1] > hidden_size
    return {"enable_confidence_head": True, "confidence_head_with_markov": reads_markov_code}


def require_known_keys(artifact: Artifact, keys: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a key that turns on something unknown. `block_keys.read_config` judges those with a neutral value."""
    for name, value in keys.items():
        is_known = name in known or name in block_keys.NEUTRAL_VALUES or value in KNOWN_KINDS.get(name, ())
        if not is_known and value not in (None, False):
            raise unknown_key_error(artifact, name, value)


def _merged_keys(artifact: Artifact, known: Collection[str]) -> dict[str, Any]:
    """Return the keys at the top and those under `dflash_config` as one mapping. A key in both places must agree."""
    top = artifact.config
    nested = {name: value for name, value in block_keys.nested_keys(top).items() if value is not None}
    require_known_keys(artifact, nested, (*known, *IDLE_KEYS))
    for name, value in nested.items():
        if top.get(name) not in (None, value):
            cause = f"Its {name} is {top[name]} at the top of its config, and {value} in {NESTED}"
            raise StateDictError(cause, "Remove the one that it was not trained with.")
    return top | nested


def _visibility(keys: Mapping[str, Any]) -> list[Visibility]:
    types = block_keys.layer_types(keys)
    causal_key = next((name for name in ("is_causal", "causal") if keys.get(name) is not None), None)
    causal = flag(keys, causal_key) if causal_key else None
    if flag(keys, "use_swa") and set(types) == {FULL}:  # this gives every layer the window, and makes none causal
        types = [SLIDING] * len(types)
        causal = bool(causal)
    window = keys.get("swa_window_size") or block_keys.qwen3_window(keys)
    return block_keys.read_visibility(types, window=window, causal=causal)
