"""What the config of someone else's block drafter leaves open, whichever engine serves it."""

from collections.abc import Iterator, Mapping
from typing import Any

from drafthead.configs.engines.vllm_releases import scales_embedding
from drafthead.configs.target_facts import TargetFacts
from drafthead.export.findings import Finding, error, warning
from drafthead.export.state_dict.block_keys import names_rope_base
from drafthead.models.drafters.block_config import BlockConfig

NO_ROPE_BASE = error(
    "rope",
    "It names no rope_theta, and its readers have different defaults",
    "Set the one that it was trained with, which is usually the target's.",
)
NO_CAUSALITY = warning(
    "causality",
    "It has no is_causal, so its sliding layers are taken to hide the later slots of a block",
    "That is right only if it was trained so; if not, set is_causal to false.",
)
NO_EMBEDDING_SCALE = warning(
    "embedding",
    "Its target scales its embedding, and it is taken to read the rows unscaled",
    "That is right only if it was trained so; if not, store the scaled embedding as embed_tokens.weight.",
)
WINDOW_FROM_ROOT = warning(
    "window",
    "speculators trained it on a window that ends at the root, and engines count theirs back from each slot",
    "In a longer text its later slots miss a few of the oldest tokens. `drafthead eval` scores it as it is served.",
)


def plain_doubts(keys: Mapping[str, Any], config: BlockConfig, target: TargetFacts | None) -> Iterator[Finding]:
    """Yield the doubts about a plain config. `keys` has those at its top and those under `dflash_config`."""
    if not names_rope_base(keys):
        yield NO_ROPE_BASE
    names_causality = keys.get("is_causal") is not None or keys.get("causal") is not None
    if not names_causality and any(layer.causal for layer in config.visibility):
        yield NO_CAUSALITY
    settles_embedding = keys.get("input_embedding_scale") is not None or "own_embedding" in config.switches
    if not settles_embedding and target and scales_embedding(target):
        yield NO_EMBEDDING_SCALE


def speculators_doubts(layer_keys: Mapping[str, Any], config: BlockConfig) -> Iterator[Finding]:
    """Yield the doubts about a config in speculators' format, given the keys of its layers."""
    if not names_rope_base(layer_keys):
        yield NO_ROPE_BASE
    if config.window:
        yield WINDOW_FROM_ROOT
