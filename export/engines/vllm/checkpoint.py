"""vLLM's formats for the EAGLEs and for draft models: how to write them, and how vLLM reads them.

Versions 0.32 to 0.36 read them alike. Where the old model runner of 0.32 and 0.33 differs, the new one is followed, as
that is the one which a GPU gets.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.nxdi import MEDUSA_HEADS
from drafthead.configs.engines.positions import can_raise_position_limit, served_length, text_keys
from drafthead.configs.engines.vllm import short_draft_problem, target_support
from drafthead.errors import InputError
from drafthead.export.artifact import TRAINING_STATE, Artifact
from drafthead.export.engines.base import CheckpointFormat, write_checkpoint
from drafthead.export.engines.vllm.release import path_findings
from drafthead.export.findings import Finding, error, warning
from drafthead.export.importers import speculators
from drafthead.export.state_dict import causal_lm, eagle
from drafthead.export.state_dict.adapter import RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.embed_head import OpenTarget, is_copy, without_own_head
from drafthead.export.state_dict.vocabulary import OFFSET_MAP
from drafthead.models.drafters.checkpoint import CONFIG
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.draft_model import DraftModelConfig
from drafthead.models.drafters.eagle_config import EagleConfig

CONVERT = "Convert it with `drafthead export --engine vllm`."

EAGLE_ARCHITECTURES = ("LlamaForCausalLM", "EagleLlamaForCausalLM")
LLAMA_EAGLE3_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM")
QWEN3_EAGLE3_ARCHITECTURES = ("Eagle3Qwen3ForCausalLM", "Qwen3ForCausalLM")


class VllmEagle3(CheckpointFormat[EagleConfig]):
    """EAGLE-3, with its reduced head and a token map. vLLM lends it the target's embedding module.

    That module may scale its rows, which does no harm, as the layer's first step is to normalise them.
    """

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
        keys = eagle.llama_keys_for_both_versions(config)
        keys["draft_vocab_size"] = config.draft_vocab_size
        keys["num_aux_hidden_states"] = len(config.taps)
        if "qk_norm" in config.switches:
            keys["architectures"] = [QWEN3_EAGLE3_ARCHITECTURES[0]]
            keys["model_type"] = "qwen3"
        else:
            keys["architectures"] = [LLAMA_EAGLE3_ARCHITECTURES[0]]
        write_checkpoint(folder, keys | eagle.window_keys(config), eagle.eagle_adapter(config).to_stored(weights))

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        require_model_folder(artifact)
        if speculators.recognises(artifact):
            return speculators.describe(artifact, serving.target)
        require_architecture(artifact, LLAMA_EAGLE3_ARCHITECTURES + QWEN3_EAGLE3_ARCHITECTURES)
        keys = artifact.config
        biased_projections = _biased_projections(keys, qkv=bool(keys.get("attention_bias")))
        switches = _common_switches(artifact, biased_projections) | eagle.norms_in_config(keys)
        if artifact.architecture in QWEN3_EAGLE3_ARCHITECTURES:
            switches.add("qk_norm")
        draft_vocab_size = keys.get("draft_vocab_size")
        config = eagle.read_config(
            artifact,
            keys,
            taps=self._taps(artifact, serving),
            switches=switches,
            draft_vocab_size=draft_vocab_size,
            window=eagle.sliding_window(keys),
            borrows_head=eagle.borrows_head(artifact, draft_vocab_size, keys["vocab_size"]),
        )
        return eagle.eagle_adapter(
            config,
            layer_prefix="midlayer." if artifact.has(r"midlayer\.") else "layers.0.",
            biased_projections=biased_projections,
            ignored=eagle.unused_tensors(artifact),
        )

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        keys = artifact.config
        yield from rope_findings(keys)
        yield from self._head_findings(artifact, adapter, serving)
        if eagle.named_taps(keys):
            return
        if eagle.nested_taps(keys):
            problem = f"It names its taps only in eagle_config.{eagle.TAPS}, which vLLM ignores, so vLLM guesses them"
        else:
            problem = "It does not name its taps, so vLLM guesses them"
        yield warning("taps", problem, CONVERT)

    def _head_findings(self, artifact: Artifact, adapter: StateDictAdapter, serving: Serving) -> Iterator[Finding]:
        config = adapter.config
        yield from token_map_findings(artifact, config)
        if config.borrows_head and serving.target and target_support(serving).head is False:
            problem = f"It has no head, and vLLM's class for a {serving.target.model_type} target has none to lend"
            yield error("missing", problem, "Give it a copy of the target's head, as lm_head.weight.")

    def _taps(self, artifact: Artifact, serving: Serving) -> Sequence[int]:
        keys = artifact.config
        taps = eagle.named_taps(keys) or eagle.default_taps(artifact, serving.target)
        # Nested taps size `fc`, but vLLM's model runner does not read the layers that they name.
        num_taps = keys.get("num_aux_hidden_states") or len(eagle.nested_taps(keys)) or 3
        if len(taps) != num_taps:
            raise StateDictError(f"It names {len(taps)} taps, and num_aux_hidden_states is {num_taps}", RESTORE)
        return taps


class VllmEagle(CheckpointFormat[EagleConfig]):
    """EAGLE-1. vLLM lends it the target's embedding module, and always uses the target's head.

    The embedding reaches `fc` without a norm, so `VllmSpec` refuses a target whose module scales its rows.
    """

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
            config = self._without_head(config, weights["own_head"], open_target().head())
        keys = eagle.llama_keys_for_both_versions(config) | eagle.window_keys(config)
        write_checkpoint(folder, keys, eagle.eagle_adapter(config).to_stored(weights))

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        require_model_folder(artifact)
        require_architecture(artifact, EAGLE_ARCHITECTURES)
        keys = artifact.config
        biased_projections = _biased_projections(keys, qkv=bool(keys.get("qkv_bias", _has_bias(keys))))
        config = eagle.read_config(
            artifact,
            keys,
            taps=(),
            switches=_common_switches(artifact, biased_projections),
            window=eagle.sliding_window(keys),
            borrows_head=True,
        )
        return eagle.eagle_adapter(config, biased_projections=biased_projections, ignored=eagle.ROPE_BUFFERS)

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        yield from rope_findings(artifact.config)
        if dropped := eagle.keys_turned_on(artifact.config, [*eagle.NORMS, "fc_bias", eagle.TAPS]):
            yield error("dropped", f"For an eagle drafter vLLM ignores {', '.join(sorted(dropped))}", RESTORE)

    def _without_head(self, config: EagleConfig, head: Tensor, target_head: Tensor) -> EagleConfig:
        if not is_copy(head, target_head):
            raise InputError(
                "vLLM reads an eagle drafter through the target's head, and this one has another",
                "This drafter can be served with --engine nxdi.",
            )
        return without_own_head(config)


class VllmDraftModel(CheckpointFormat[DraftModelConfig]):
    """A draft model, as an ordinary transformers folder. Its position limit is raised to the target's if it can be."""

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
        if serving.target:
            config = causal_lm.with_position_limit(config, serving.target.max_positions)
        causal_lm.write_draft_model(config, weights, folder)

    def read(self, artifact: Artifact, serving: Serving) -> StateDictAdapter:
        require_model_folder(artifact)
        return causal_lm.describe(artifact, serving.target)

    def findings(self, artifact: Artifact, adapter: StateDictAdapter, *, serving: Serving) -> Iterator[Finding]:
        yield from path_findings(serving, artifact.repository.name)
        keys = text_keys(adapter.config.shape.language_model)
        if serving.target is None or not can_raise_position_limit(keys):  # the engine's cautions tell of the latter
            return
        if problem := short_draft_problem(serving, served_length(keys)):
            cure = f"Set its max_position_embeddings to {serving.target.max_positions}, as `drafthead export` does."
            yield warning("positions", problem, cure)


def require_model_folder(artifact: Artifact) -> None:
    """Refuse files that vLLM does not take for a model."""
    if not artifact.config or artifact.weights.file in (TRAINING_STATE, MEDUSA_HEADS):
        raise StateDictError(f"vLLM does not read {artifact.weights.file}, or a drafter with no {CONFIG}", CONVERT)


def require_architecture(artifact: Artifact, architectures: Sequence[str]) -> None:
    """Refuse a config that leads vLLM to another class than the method's."""
    model_type = artifact.config.get("model_type")
    # Another family's config has other defaults.
    if artifact.architecture not in architectures or model_type not in ("llama", "qwen3"):
        kind = f"architecture `{artifact.architecture}` with model_type `{model_type}`"
        raise StateDictError(f"vLLM does not read the {kind} as a Llama-type {artifact.method} drafter", CONVERT)


def _has_bias(keys: Mapping[str, Any]) -> bool:
    """Return whether vLLM gives attention a bias. It takes `bias` for that, by which the original code means `fc`'s."""
    return bool(keys.get("attention_bias") or keys.get("bias"))


def _biased_projections(keys: Mapping[str, Any], *, qkv: bool) -> str:
    """Return the initials of the attention projections that vLLM gives a bias."""
    projections = "qkv" if qkv else ""
    return f"{projections}o" if _has_bias(keys) else projections


def _common_switches(artifact: Artifact, biased_projections: str) -> set[str]:
    switches = eagle.switches_with_tensors(artifact, own_embedding="embed_tokens")
    if biased_projections:
        switches.add("attention_bias")
    return switches


def token_map_findings(artifact: Artifact, config: DrafterConfig) -> Iterator[Finding]:
    """Yield an error for a token map that vLLM has no place for."""
    if config.draft_vocab_size == config.vocab_size and OFFSET_MAP in artifact.weights:
        yield error("extra", f"vLLM fails to load a {OFFSET_MAP} beside a head over the whole vocabulary", CONVERT)


def rope_findings(keys: Mapping[str, Any]) -> Iterator[Finding]:
    """Yield an error if a config has RoPE settings for transformers 4 and 5, and they differ."""
    has_both_forms = keys.get("rope_parameters") and keys.get("rope_theta") is not None
    if has_both_forms and eagle.rope_parameters(eagle.as_transformers_4(keys)) != eagle.rope_parameters(keys):
        yield error("rope", "Its rope_parameters disagree with its rope_theta and rope_scaling", RESTORE)
