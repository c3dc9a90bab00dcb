"""vLLM's format for DFlash, DFlash2 and DSpark: it is written plain, and read plain or as speculators writes it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.vllm import vllm_release
from drafthead.export.artifact import Artifact
from drafthead.export.engines.base import CheckpointFormat, write_checkpoint
from drafthead.export.engines.vllm.checkpoint import (
    require_architecture,
    require_model_folder,
    rope_findings,
    token_map_findings,
)
from drafthead.export.findings import Finding, error
from drafthead.export.importers import speculators
from drafthead.export.state_dict import block, block_keys, eagle
from drafthead.export.state_dict.adapter import RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.block_keys import (
    DFLASH2_KEYS,
    FULL,
    NESTED,
    OWN_HEAD,
    QWEN3_DEFAULTS,
    SLIDING,
    nested_keys,
)
from drafthead.export.state_dict.embed_head import OpenTarget
from drafthead.models.drafters.block_config import BlockConfig, Visibility

OTHER_ARCHITECTURES = {"dspark": ("DSparkDraftModel",)}  # which vLLM renames
DSPARK_DEFAULTS = {"enable_confidence_head": False, "confidence_head_with_markov": False}
ROPE_BASE_WITHOUT_DEFAULTS = 1_000_000  # speculators' format gets no defaults from transformers


class VllmBlockDrafter(CheckpointFormat[BlockConfig]):
    """A block drafter. vLLM lends it the target's embedding module and head, unless it has others.

    The embedding starts the residual stream, so `VllmSpec` refuses a target whose module scales its rows.
    """

    is_importable = True

    def write(
        self,
        config: BlockConfig,
        weights: dict[str, Tensor],
        *,
        serving: Serving,
        open_target: OpenTarget,
        folder: Path,
    ) -> None:
        write_checkpoint(folder, *block.plain_checkpoint(config, weights, serving.target))

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        require_model_folder(artifact)
        keys = _keys_as_loaded(artifact)
        taps = eagle.named_taps(keys)
        if not taps:
            cure = f"Name them in {NESTED}.target_layer_ids. {RESTORE}"
            raise StateDictError("It does not name its taps, so vLLM would read EAGLE-3's", cure)
        method_keys = _method_keys(artifact.method, keys)
        config = block_keys.read_config(
            artifact,
            keys,
            taps=taps,
            visibility=_visibility(keys),
            mask_token_id=nested_keys(keys).get("mask_token_id", keys.get("mask_token_id")),
            sample_from_anchor=_samples_from_anchor(keys, serving),
            block_size=keys.get("block_size") or nested_keys(keys).get("block_size"),
            draft_vocab_size=keys.get("draft_vocab_size"),
            method_keys=method_keys,
        )
        ignored = eagle.unused_tensors(artifact)
        if artifact.method == "dspark" and not method_keys["enable_confidence_head"]:
            ignored += r"|confidence_head\..*"
        return block.block_adapter(config, ignored=ignored)

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        config = adapter.config
        assert isinstance(config, BlockConfig)
        layer_keys = artifact.config.get(block_keys.LAYER_KEYS, artifact.config)
        yield from rope_findings(layer_keys)
        yield from token_map_findings(artifact, config)
        if artifact.config.get(OWN_HEAD) and config.borrows_head and config.method != "dspark":
            yield error("missing", f"It has {OWN_HEAD} and no lm_head.weight, so vLLM leaves its head random", RESTORE)


def _keys_as_loaded(artifact: Artifact) -> dict[str, Any]:
    """Return the config as vLLM's model finds it, with what the config's class fills in."""
    if speculators.recognises(artifact):
        return _from_speculators(artifact.method, artifact.config)
    method = artifact.method
    require_architecture(artifact, (block_keys.ARCHITECTURES[method], *OTHER_ARCHITECTURES.get(method, ())))
    keys = artifact.config
    if keys["model_type"] != "qwen3":
        return keys
    derived = {"layer_types": block_keys.layer_types(keys), "sliding_window": block_keys.qwen3_window(keys)}
    return QWEN3_DEFAULTS | keys | derived


def _from_speculators(method: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain config that vLLM makes of speculators'. It drops every key that is not named here."""
    if (named := stored["speculators_model_type"]) != method:
        raise StateDictError(f"Its speculators_model_type is {named}, so vLLM does not read it as {method}", RESTORE)
    keys = dict(stored[block_keys.LAYER_KEYS])
    if not block_keys.names_rope_base(keys):
        keys["rope_theta"] = ROPE_BASE_WITHOUT_DEFAULTS
    keys[eagle.TAPS] = stored[block_keys.SPECULATORS_TAPS]
    keys |= _given(stored, "draft_vocab_size", "block_size")
    drafting = {"mask_token_id": stored["mask_token_id"], "sample_from_anchor": stored.get("sample_from_anchor", False)}
    if method == "dspark":
        return keys | drafting | _given(stored, "markov_rank", *DSPARK_DEFAULTS)
    causal = not stored.get("sliding_window_non_causal", True)  # vLLM applies it to the full layers too
    return keys | {NESTED: drafting | {"causal": causal} | _given(stored, *DFLASH2_KEYS)}


def _given(keys: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: keys[name] for name in names if keys.get(name) is not None}


def _method_keys(method: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    if method == "dspark":
        return DSPARK_DEFAULTS | dict(keys)
    nested = nested_keys(keys)
    if method == "dflash2" and (absent := [name for name in DFLASH2_KEYS if nested.get(name) is None]):
        raise StateDictError(f"Its config lacks {', '.join(absent)}, without which vLLM does not start", RESTORE)
    return nested


def _visibility(keys: Mapping[str, Any]) -> list[Visibility]:
    nested = nested_keys(keys)
    types = block_keys.layer_types(keys) if keys.get("layer_types") else [FULL] * keys["num_hidden_layers"]
    causal = nested.get("causal") if keys.get("is_causal") is None else keys["is_causal"]
    if nested.get("use_swa") and SLIDING not in types:  # it gives every layer the window, and makes none causal
        types = [SLIDING] * len(types)
        causal = bool(causal)
    window = nested.get("swa_window_size", keys.get("sliding_window"))
    return block_keys.read_visibility(types, window=window, causal=causal)


def _samples_from_anchor(keys: Mapping[str, Any], serving: Serving) -> bool:
    if serving.method == "dspark":
        return bool(keys.get("sample_from_anchor", True))
    nested = nested_keys(keys).get("sample_from_anchor")
    if not vllm_release(serving).dflash_from_anchor:
        if nested:
            cause = f"{serving.engine_label} does not start a {serving.method} drafter that has sample_from_anchor"
            raise StateDictError(cause, "Serve it with a later version.")
        return False
    named = {bool(value) for value in (nested, keys.get("sample_from_anchor")) if value is not None}
    if len(named) > 1:
        raise StateDictError(f"Its sample_from_anchor disagrees with that in its {NESTED}", RESTORE)
    return True in named
