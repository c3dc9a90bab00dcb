"""The EAGLE-3 checkpoints of the speculators package, which vLLM reads as they are."""

from typing import Any

from drafthead.configs.engines import TargetFacts
from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.export.artifact import Artifact
from drafthead.export.state_dict import eagle as llama
from drafthead.export.state_dict.adapter import StateDictAdapter


def recognises(artifact: Artifact) -> bool:
    return "speculators_model_type" in artifact.config


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    keys: dict[str, Any] = {"norm_before_residual": True, **artifact.config}  # vLLM's default for this format
    layer, served = keys["transformer_layer_config"], keys["speculators_config"]
    switches = llama.switches_on(keys, llama.NORMS) | llama.switches_on(layer, ["attention_bias"])
    switches |= llama.switches_stored(artifact, own_embedding="embed_tokens")
    size = keys.get("draft_vocab_size")
    config = llama.read_config(
        artifact,
        layer | {"target_hidden_size": keys.get("target_hidden_size")},
        taps=keys.get(llama.TAPS) or llama.default_taps(artifact, target),
        switches=switches | ({"qk_norm"} if layer.get("model_type") == "qwen3" else set()),
        draft_vocab_size=size,
        window=llama.window_of(layer),
        borrows_head=llama.lacks_head(artifact, size, layer["vocab_size"]),
        depth=min(served["proposal_methods"][0]["speculative_tokens"], MAX_DEPTH),
    )
    ignored = r"t2d|.*rotary_emb\..*" + llama.idle_token_map(artifact)
    return llama.eagle_layout(config, ignored=ignored, target=served["verifier"]["name_or_path"])
