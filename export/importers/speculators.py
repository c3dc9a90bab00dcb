"""The checkpoints of the speculators package: EAGLE-3, DFlash, DFlash2 and DSpark."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.configs.target_facts import TargetFacts
from drafthead.export.artifact import Artifact
from drafthead.export.importers import block
from drafthead.export.importers.block_doubts import speculators_doubts
from drafthead.export.state_dict import block_keys, eagle
from drafthead.export.state_dict.adapter import StateDictAdapter
from drafthead.export.state_dict.block import block_adapter

# The keys of a block drafter's config beside transformers' own and its method's.
BLOCK_KEYS = (
    *("speculators_model_type", "speculators_config", "speculators_version", "auto_map", "torch_dtype"),
    *(block_keys.LAYER_KEYS, block_keys.SPECULATORS_TAPS, "draft_vocab_size", "target_hidden_size", "max_anchors"),
    *("block_size", "mask_token_id", "sample_from_anchor", "sliding_window_non_causal"),
)
METHOD_KEYS = {"dflash": (), "dflash2": block_keys.DFLASH2_KEYS, "dspark": block.DSPARK_KEYS}
TEACHER_TENSORS = r"verifier_(lm_head|norm)\.weight"  # copies of the target's, which only training reads


def recognises(artifact: Artifact) -> bool:
    """Return whether speculators wrote these files."""
    return "speculators_model_type" in artifact.config


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    """Return the EAGLE-3 drafter in these files."""
    keys: dict[str, Any] = {"norm_before_residual": True, **artifact.config}  # vLLM's default for this format
    layer_keys = keys["transformer_layer_config"]
    serving_keys = keys["speculators_config"]
    switches = eagle.keys_turned_on(keys, eagle.NORMS) | eagle.keys_turned_on(layer_keys, ["attention_bias"])
    switches |= eagle.switches_with_tensors(artifact, own_embedding="embed_tokens")
    if layer_keys.get("model_type") == "qwen3":
        switches.add("qk_norm")
    draft_vocab_size = keys.get("draft_vocab_size")
    config = eagle.read_config(
        artifact,
        layer_keys | {"target_hidden_size": keys.get("target_hidden_size")},
        taps=keys.get(eagle.TAPS) or eagle.default_taps(artifact, target),
        switches=switches,
        draft_vocab_size=draft_vocab_size,
        window=eagle.sliding_window(layer_keys),
        borrows_head=eagle.borrows_head(artifact, draft_vocab_size, layer_keys["vocab_size"]),
        depth=min(serving_keys["proposal_methods"][0]["speculative_tokens"], MAX_DEPTH),
    )
    target_name = serving_keys["verifier"]["name_or_path"]
    return eagle.eagle_adapter(config, ignored=eagle.unused_tensors(artifact), target=target_name)


def describe_block(artifact: Artifact) -> StateDictAdapter:
    """Return the block drafter in these files.

    speculators trains every slot on one window, which ends at the root. No engine can attend so, and the drafter is
    read with the window that it will be served with: the same number of positions, counted back from each slot.
    """
    keys = artifact.config
    method = keys["speculators_model_type"]
    block.require_known_keys(artifact, keys, (*BLOCK_KEYS, *METHOD_KEYS[method], *PreTrainedConfig().to_dict()))
    layer_keys = dict(keys[block_keys.LAYER_KEYS])
    window = layer_keys.get("sliding_window")
    if layer_keys.get("model_type", "qwen3") == "qwen3":
        layer_keys = block_keys.QWEN3_DEFAULTS | layer_keys
        window = block_keys.qwen3_window(layer_keys)
    # Of a RoPE for each type of layer, it gives the sliding layers' to all.
    if sliding_rope := (layer_keys.get("rope_parameters") or {}).get(block_keys.SLIDING):
        layer_keys["rope_parameters"] = sliding_rope
    # Its full layers are never causal, whatever this key says.
    non_causal = block.flag(keys, "sliding_window_non_causal", default=method == "dflash2")
    types = block_keys.layer_types(layer_keys)
    serving_keys = keys["speculators_config"]
    # Releases without the key show by the number of drafts whether the root's slot gives one.
    every_slot_drafts = serving_keys["proposal_methods"][0]["speculative_tokens"] == keys["block_size"]
    config = block_keys.read_config(
        artifact,
        layer_keys,
        taps=keys[block_keys.SPECULATORS_TAPS],
        visibility=block_keys.read_visibility(types, window=window, causal=False if non_causal else None),
        mask_token_id=keys["mask_token_id"],
        sample_from_anchor=block.flag(keys, "sample_from_anchor", default=method == "dspark" and every_slot_drafts),
        block_size=keys["block_size"],
        draft_vocab_size=keys.get("draft_vocab_size"),
        method_keys=keys | block.confidence_keys(artifact, layer_keys["hidden_size"]),
    )
    ignored = f"{TEACHER_TENSORS}|{eagle.unused_tensors(artifact)}"
    adapter = block_adapter(config, ignored=ignored, target=serving_keys["verifier"]["name_or_path"])
    return replace(adapter, doubts=list(speculators_doubts(layer_keys, config)))
