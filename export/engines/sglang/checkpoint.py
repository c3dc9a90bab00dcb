"""SGLang's formats for the EAGLEs and for draft models: how to write them, and how SGLang reads them."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.positions import POSITION_LIMIT
from drafthead.configs.engines.sglang_support import captured_taps, layer_ids_for
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.engines.base import CheckpointFormat, write_checkpoint
from drafthead.export.engines.sglang.findings import (
    CONVERT,
    common_findings,
    layer_findings,
    replaced_tensor_findings,
    require_copy,
    require_model_folder,
)
from drafthead.export.engines.sglang.launch import window_arguments
from drafthead.export.engines.sglang.model_config import context_length, keys_to_match
from drafthead.export.findings import Finding, error, warning
from drafthead.export.state_dict import causal_lm, eagle
from drafthead.export.state_dict.adapter import OUR_LIMIT, RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.embed_head import OpenTarget, without_own_head
from drafthead.models.drafters.draft_model import DraftModelConfig
from drafthead.models.drafters.eagle_config import EagleConfig

ARCHITECTURES = {"eagle3": "LlamaForCausalLMEagle3", "eagle": "LlamaForCausalLMEagle"}
# SGLang has classes for these drafters too.
OTHER_ARCHITECTURES = ("Eagle3DeepseekV2ForCausalLM", "MistralForCausalLMEagle", "Qwen2ForCausalLMEagle")
FC_BIAS = "fc.bias"
LATER_NORM = "hidden_norm"  # which an EAGLE-3's later layers run before attention, where vLLM's run `input_layernorm`


class SglangEagle3(CheckpointFormat[EagleConfig]):
    """EAGLE-3, with its reduced head and a token map. SGLang always gives it the target's embedding."""

    is_importable = True

    def write(
        self,
        config: EagleConfig,
        weights: dict[str, Tensor],
        *,
        serving: Serving,
        open_target: OpenTarget,
        folder: Path,
    ) -> None:
        # SGLang reads neither the taps at the top level nor the window, which the command repeats. Importers do.
        keys = _eagle_keys(config, weights, open_target) | eagle.window_keys(config)
        keys["eagle_config"] = {eagle.TAPS: layer_ids_for(config.taps, serving.target)}
        keys["num_aux_hidden_states"] = len(config.taps)
        keys["draft_vocab_size"] = None if config.borrows_head else config.draft_vocab_size
        write_checkpoint(folder, keys, eagle.eagle_adapter(config, later_norm=LATER_NORM).to_stored(weights))

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        _require_eagle(artifact)
        keys = artifact.config
        if "draft_vocab_size" not in keys:
            raise StateDictError("Its config lacks draft_vocab_size, without which SGLang does not start", CONVERT)
        biased_projections = _biased_projections(artifact, built="o")
        switches = _common_switches(artifact, biased_projections)
        switches |= eagle.norms_in_config(keys) - {"norm_before_residual"}
        if keys.get("bias"):
            switches.add("fc_bias")
        config = eagle.read_config(
            artifact,
            keys,
            taps=self._taps(artifact, serving),
            switches=switches,
            draft_vocab_size=keys["draft_vocab_size"],
            window=eagle.sliding_window(keys),
            borrows_head=keys["draft_vocab_size"] is None,
        )
        return eagle.eagle_adapter(
            config,
            model_prefix="model." if artifact.has(r"model\.fc\.") else "",
            layer_prefix="midlayer." if artifact.has(r"(model\.)?midlayer\.") else "layers.0.",
            later_norm=LATER_NORM,
            biased_projections=biased_projections,
            ignored=eagle.unused_tensors(artifact),
        )

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        yield from _eagle_findings(artifact)
        keys = artifact.config
        if not eagle.nested_taps(keys):
            yield warning("taps", "It does not name its taps in eagle_config, so SGLang guesses them", CONVERT)
        window = eagle.sliding_window(keys)
        if window and not artifact.is_export_for("sglang"):
            cure = f"Add {' '.join(window_arguments(window))} to the command."
            yield warning("dropped", "SGLang does not read a sliding window from the drafter's config", cure)

    def _taps(self, artifact: Artifact, serving: Serving) -> list[int]:
        layer_ids = eagle.nested_taps(artifact.config)
        if layer_ids:
            taps = captured_taps(layer_ids, serving.target)
        else:
            taps = list(eagle.default_taps(artifact, serving.target))
        num_taps = artifact.config.get("num_aux_hidden_states") or len(taps)
        if len(taps) != num_taps:
            cause = f"SGLang would capture {len(taps)} taps, and num_aux_hidden_states is {num_taps}"
            raise StateDictError(cause, CONVERT)
        return taps


class SglangEagle(CheckpointFormat[EagleConfig]):
    """EAGLE-1, whose `fc` always has a bias. SGLang always gives it the target's embedding and head."""

    is_importable = True

    def write(
        self,
        config: EagleConfig,
        weights: dict[str, Tensor],
        *,
        serving: Serving,
        open_target: OpenTarget,
        folder: Path,
    ) -> None:
        if "own_head" in config.switches:
            require_copy("head", weights["own_head"], open_target().head())
            config = without_own_head(config)
        tensors = eagle.eagle_adapter(config).to_stored(weights)
        tensors.setdefault(FC_BIAS, torch.zeros(config.hidden_size))
        write_checkpoint(folder, _eagle_keys(config, weights, open_target), tensors)

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        _require_eagle(artifact)
        biased_projections = _biased_projections(artifact, built="qkvo")
        switches = _common_switches(artifact, biased_projections)
        ignored = eagle.ROPE_BUFFERS
        # A bias of zeros is none, so that the drafter converts to engines that have no place for one.
        if FC_BIAS in artifact.weights and not artifact.weights[FC_BIAS].any():
            ignored += f"|{FC_BIAS}"
        else:
            switches.add("fc_bias")
        config = eagle.read_config(artifact, artifact.config, taps=(), switches=switches, borrows_head=True)
        return eagle.eagle_adapter(config, biased_projections=biased_projections, ignored=ignored)

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        yield from _eagle_findings(artifact)
        if dropped := eagle.keys_turned_on(artifact.config, [*eagle.NORMS, eagle.TAPS]):
            yield error("dropped", f"For an eagle drafter SGLang ignores {', '.join(sorted(dropped))}", RESTORE)


class SglangDraftModel(CheckpointFormat[DraftModelConfig]):
    """A draft model, as an ordinary transformers folder. SGLang gives it the target's tokenizer."""

    is_importable = True

    def write(
        self,
        config: DraftModelConfig,
        weights: dict[str, Tensor],
        *,
        serving: Serving,
        open_target: OpenTarget,
        folder: Path,
    ) -> None:
        model_config = AutoConfig.for_model(**copy.deepcopy(config.language_model))
        causal_lm.write_draft_model(config, weights, folder, **keys_to_match(model_config, open_target()))

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        require_model_folder(artifact)
        return causal_lm.describe(artifact, serving.target)

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        yield from common_findings(artifact, artifact.config)
        assert isinstance(adapter, causal_lm.CausalLMAdapter)
        context = context_length(adapter.stored_config)
        target = serving.target
        if target and context < target.max_positions:
            yield error(
                "positions",
                f"Its context of {context} tokens is shorter than the target's {target.max_positions}, "
                "so SGLang does not start",
                f"Raise its {POSITION_LIMIT}, or choose a draft model with a context as long.",
            )


def _eagle_keys(config: EagleConfig, weights: dict[str, Tensor], open_target: OpenTarget) -> dict[str, Any]:
    """Return the keys that both EAGLEs have, after refusing an embedding that SGLang would replace by another."""
    if "own_embedding" in config.switches:
        require_copy("embedding", weights["own_embedding"], open_target().embedding())
    keys = eagle.llama_keys_for_both_versions(config)
    keys["architectures"] = [ARCHITECTURES[config.method]]
    return keys | keys_to_match(config.llama(), open_target())


def _require_eagle(artifact: Artifact) -> None:
    """Refuse the files unless SGLang builds its Llama-type class for this method from them."""
    require_model_folder(artifact)
    if artifact.architecture in OTHER_ARCHITECTURES:
        raise InputError(f"drafthead cannot tell how SGLang reads a {artifact.architecture}", OUR_LIMIT)
    expected = ARCHITECTURES[artifact.method]
    model_type = artifact.config.get("model_type")
    if artifact.architecture != expected or model_type != "llama":  # another family's config has other defaults
        raise StateDictError(
            f"SGLang reads an {artifact.method} drafter as the architecture `{expected}` with model_type `llama`, "
            f"and this is `{artifact.architecture}` with `{model_type}`",
            CONVERT,
        )


def _biased_projections(artifact: Artifact, *, built: str) -> str:
    """Return the initials of the projections whose stored bias SGLang loads. It starts those of `built` as zeros."""
    if not eagle.keys_turned_on(artifact.config, ["attention_bias", "bias"]):
        return ""
    return "".join(initial for initial in built if artifact.has(rf".*\.{initial}_proj\.bias"))


def _common_switches(artifact: Artifact, biased_projections: str) -> set[str]:
    switches = eagle.switches_with_tensors(artifact, own_embedding=r"(model\.)?embed_tokens")
    return switches | {"attention_bias"} if biased_projections else switches


def _eagle_findings(artifact: Artifact) -> Iterator[Finding]:
    keys = artifact.config
    yield from common_findings(artifact, keys)
    yield from layer_findings(keys)
    if keys.get("tie_word_embeddings"):
        problem = "Its tie_word_embeddings is true, so SGLang would take the embedding for its head, or not start"
        yield error("config", problem, "Set the key to false.")
    yield from replaced_tensor_findings(artifact, "embed_tokens", "embedding")
