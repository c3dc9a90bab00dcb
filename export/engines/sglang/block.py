"""SGLang's format for DFlash, DFlash2 and DSpark: the plain folder, and how SGLang reads that and speculators' own."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from drafthead.configs.engines.base import Serving
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.engines.base import CheckpointFormat, write_checkpoint
from drafthead.export.engines.sglang.findings import (
    CONVERT,
    OTHER_ENGINE,
    common_findings,
    layer_findings,
    replaced_tensor_findings,
    require_copy,
    require_model_folder,
)
from drafthead.export.engines.sglang.model_config import keys_to_match
from drafthead.export.findings import Finding, error, warning
from drafthead.export.state_dict import block_keys, eagle
from drafthead.export.state_dict.adapter import OUR_LIMIT, RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.block import block_adapter, plain_checkpoint
from drafthead.export.state_dict.block_keys import DFLASH2_KEYS, MASK_EMBEDDING, OWN_HEAD, QWEN3_DEFAULTS
from drafthead.export.state_dict.embed_head import OpenTarget, without_own_head
from drafthead.models.drafters.block_config import BlockConfig, Visibility
from drafthead.models.drafters.dflash2 import DFlash2Config

SPECULATORS_DSPARK = "DSparkDraftModel"  # a plain config may have this name too
DEFAULTS_BY_MODEL_TYPE: dict[str, dict[str, int]] = {"llama": {}, "qwen3": QWEN3_DEFAULTS}
# In speculators' format, any other key of the layers must agree with one of that name at the top.
MAY_DIFFER = ("architectures", "model_type", "auto_map", "_name_or_path")


class SglangBlock(CheckpointFormat[BlockConfig]):
    """A block drafter. SGLang gives it the target's embedding, and the target's head unless a DFlash asks otherwise."""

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
        if isinstance(config, DFlash2Config) and config.input_embedding_scale != 1:
            raise InputError("SGLang ignores the input_embedding_scale that this drafter has", OTHER_ENGINE)
        if "own_embedding" in config.switches:
            require_copy("embedding", weights["own_embedding"], open_target().embedding())
        if "own_head" in config.switches and config.method != "dflash":
            require_copy("head", weights["own_head"], open_target().head())
            config = without_own_head(config)
        keys, tensors = plain_checkpoint(config, weights, serving.target)
        # SGLang needs the target's dtype and context length. For most targets the plain config has them already.
        keys |= {key: value for key, value in keys_to_match(config.llama(), open_target()).items() if key in keys}
        write_checkpoint(folder, keys, tensors)

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        require_model_folder(artifact)
        keys = _loaded_keys(artifact)
        if keys.get("draft_vocab_size") not in (None, keys["vocab_size"]):
            cause = "SGLang has no reduced vocabulary for a block drafter, and skips its lm_head and d2t"
            raise StateDictError(cause, OTHER_ENGINE)
        settings = _settings(artifact.method, keys)
        config = block_keys.read_config(
            artifact,
            keys,
            taps=block_keys.taps_after(_layer_ids(settings, serving.target)),
            visibility=_visibility(keys),
            mask_token_id=settings.get("mask_token_id"),
            sample_from_anchor=artifact.method == "dspark" and bool(keys.get("sample_from_anchor", True)),
            block_size=settings.get("block_size"),
            method_keys=_method_keys(artifact, keys, settings),
        )
        return block_adapter(config, ignored=eagle.unused_tensors(artifact))

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        config = adapter.config
        assert isinstance(config, BlockConfig)
        keys = _loaded_keys(artifact)
        yield from common_findings(artifact, keys)
        yield from layer_findings(keys)
        yield from replaced_tensor_findings(artifact, "embed_tokens", "embedding")
        if not keys.get(OWN_HEAD):
            yield from replaced_tensor_findings(artifact, "lm_head", "head")
        elif config.method != "dflash" or config.borrows_head:
            yield error("config", f"With {OWN_HEAD}, SGLang starts only a DFlash that has an lm_head.weight", CONVERT)
        if artifact.repository.find(MASK_EMBEDDING):
            problem = (
                f"SGLang finds its {MASK_EMBEDDING} only in a local folder, "
                "and writes it into the target's own embedding"
            )
            yield warning("mask token", problem, "Serve it from a folder, and only if no text holds its mask token.")
        if config.method != "dflash2" and block_keys.nested_keys(keys).get("conv_kernel_size"):
            yield error("config", "For its conv_kernel_size SGLang builds convolutions, which it lacks", RESTORE)


def _loaded_keys(artifact: Artifact) -> dict[str, Any]:
    """Return the config as SGLang's classes get it, or refuse one from which it builds none of this method's."""
    keys = dict(artifact.config)
    if block_keys.LAYER_KEYS in keys:
        keys = _from_speculators(artifact)
    expected = block_keys.ARCHITECTURES[artifact.method]
    if artifact.architecture != expected and (artifact.method, artifact.architecture) != ("dspark", SPECULATORS_DSPARK):
        cause = f"SGLang reads a {artifact.method} drafter as `{expected}`, and this is `{artifact.architecture}`"
        raise StateDictError(cause, CONVERT)
    model_type = keys.get("model_type")
    if model_type is None:
        raise StateDictError("Its config lacks model_type, without which SGLang does not start", CONVERT)
    if model_type not in DEFAULTS_BY_MODEL_TYPE:
        raise InputError(f"drafthead cannot tell how SGLang reads a block drafter of type {model_type}", OUR_LIMIT)
    return DEFAULTS_BY_MODEL_TYPE[model_type] | keys


def _from_speculators(artifact: Artifact) -> dict[str, Any]:
    """Return a config of speculators' format as the plain one that SGLang makes of it."""
    keys = artifact.config
    layer_keys = keys[block_keys.LAYER_KEYS]
    if keys.get("architectures") != [SPECULATORS_DSPARK] or layer_keys.get("model_type") != "qwen3":
        cause = f"Of speculators' format SGLang reads only a `{SPECULATORS_DSPARK}` with Qwen3's layers"
        raise StateDictError(cause, CONVERT)
    for key, value in layer_keys.items():
        if key not in MAY_DIFFER and keys.get(key) not in (None, value):
            raise StateDictError(f"SGLang refuses its {key}, which differs from that of its layers", CONVERT)
    return {**keys, **layer_keys, "target_layer_ids": [tap - 1 for tap in keys[block_keys.SPECULATORS_TAPS]]}


def _settings(method: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that SGLang looks for in several places, each from the place that it prefers."""
    settings = {**keys, **block_keys.nested_keys(keys)}
    if method != "dspark":
        return settings
    section = keys.get("dspark_config") or {}
    settings |= {key: section[key] for key in ("mask_token_id", "markov_head_type") if key in section}
    aliases = {
        "block_size": "dspark_block_size",
        "markov_head_type": "dspark_markov_head_type",
        "mask_token_id": "dspark_noise_token_id",
        "target_layer_ids": "dspark_target_layer_ids",
    }
    return settings | {key: keys[alias] for key, alias in aliases.items() if keys.get(alias) is not None}


def _layer_ids(settings: Mapping[str, Any], target: TargetFacts | None) -> list[int]:
    """Return the target's layers whose outputs SGLang captures. If none are named, it spreads them over the target."""
    if (layer_ids := settings.get("target_layer_ids")) is not None:
        if min(layer_ids) < 0:
            raise StateDictError(f"SGLang refuses the negative id among its target_layer_ids {layer_ids}", OTHER_ENGINE)
        return list(layer_ids)
    num_target_layers = target.num_layers if target else settings.get("num_target_layers")
    if num_target_layers is None:
        raise StateDictError("It names no target_layer_ids, so SGLang guesses them from the target's depth", CONVERT)
    num_layers = settings["num_hidden_layers"]
    if num_layers == 1:
        return [num_target_layers // 2]
    return [round(1 + index * (num_target_layers - 4) / (num_layers - 1)) for index in range(num_layers)]


def _visibility(keys: Mapping[str, Any]) -> list[Visibility]:
    """Return what each layer sees. SGLang takes causality only from `is_causal`, and only for layers with a type."""
    is_qwen3 = keys["model_type"] == "qwen3"  # whose config always has types, and a window only if that is turned on
    if not is_qwen3 and keys.get("layer_types") is None:
        return [Visibility()] * int(keys["num_hidden_layers"])
    window = block_keys.qwen3_window(keys) if is_qwen3 else keys.get("sliding_window")
    nested = block_keys.nested_keys(keys)
    if window is None and nested.get("use_swa") and "DFlashDraftModel" in keys["architectures"]:
        window = nested.get("swa_window_size")
    return block_keys.read_visibility(block_keys.layer_types(keys), window=window, causal=keys.get("is_causal"))


def _method_keys(artifact: Artifact, keys: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return what SGLang reads of the fields that a method adds to DFlash's."""
    if artifact.method == "dflash2":
        nested = block_keys.nested_keys(keys)
        if missing := [key for key in DFLASH2_KEYS if not nested.get(key)]:
            cause = f"Its {block_keys.NESTED} lacks {', '.join(missing)}, so SGLang drops weights or does not start"
            raise StateDictError(cause, CONVERT)
        return nested | {"input_embedding_scale": None}
    if artifact.method == "dspark" and not settings.get("markov_head_type"):
        raise StateDictError("Its config lacks markov_head_type, without which SGLang does not start", CONVERT)
    # Unless it is told to verify only some drafts, SGLang neither needs a confidence head nor minds one.
    return {**keys, "enable_confidence_head": artifact.has(r"confidence_head\.")}
