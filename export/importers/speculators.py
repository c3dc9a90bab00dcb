"""The EAGLE-3 checkpoints of the speculators package, which vLLM reads as they are."""

from typing import Any

from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.configs.target_facts import TargetFacts
from drafthead.export.artifact import Artifact
from drafthead.export.state_dict import eagle
from drafthead.export.state_dict.adapter import StateDictAdapter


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
