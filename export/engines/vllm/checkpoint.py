"""vLLM's checkpoints: how to write them, and how vLLM 0.32 reads them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.configs.engines import LAST_VLLM_WITH_MEDUSA, Serving
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.engines.vllm.launch import path_findings
from drafthead.export.findings import Finding, error, warning
from drafthead.export.importers import registry as published
from drafthead.export.importers import speculators
from drafthead.export.state_dict import causal_lm as language_model
from drafthead.export.state_dict import eagle as llama
from drafthead.export.state_dict import medusa as medusa_names
from drafthead.export.state_dict.adapter import RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.embed_head import with_head
from drafthead.export.state_dict.medusa import MedusaNames, medusa_layout
from drafthead.export.state_dict.vocabulary import scattered
from drafthead.files import write_json
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS
from drafthead.models.files.tensors import write_tensors
from drafthead.models.target.files import TargetFiles

QWEN3 = ("Eagle3Qwen3ForCausalLM", "Qwen3ForCausalLM")
ARCHITECTURES = {
    "eagle": ("LlamaForCausalLM", "EagleLlamaForCausalLM"),
    "eagle3": ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM", *QWEN3),
}
CONVERT = "Convert it with `drafthead export --engine vllm`."


def write(
    config: DrafterConfig, weights: dict[str, Tensor], target: Callable[[], TargetFiles], serving: Serving, folder: Path
) -> None:
    if config.language_model:
        language_model.write(config, weights, folder)
        return
    if config.method == "medusa":
        # vLLM neither borrows the target's head nor loads a reduced one.
        config, weights = scattered(*with_head(config, weights, target))
        layout, keys = medusa_layout(config.model_dump(), medusa_names.VLLM), _medusa_keys(config)
    else:
        if "own_head" in config.switches:
            config = _without_head(config, weights["own_head"], target())
        layout, keys = llama.eagle_layout(config), _eagle_keys(config)
    write_json(folder / CONFIG, keys)
    write_tensors(folder / WEIGHTS, layout.stored(weights))


def _medusa_keys(config: DrafterConfig) -> dict[str, Any]:
    return {
        "model_type": "medusa",
        "architectures": ["MedusaModel"],
        **config.model_dump(include={"hidden_size", "vocab_size"}),
        "num_heads": config.depth,
        "num_hidden_layers": config.blocks,
        "medusa_fc_bias": True,  # without it the biases are dropped in silence
    }


def _eagle_keys(config: DrafterConfig) -> dict[str, Any]:
    keys = llama.llama_keys(config) | {"rope_parameters": config.layer["rope_parameters"]}
    if config.method == "eagle3":
        keys |= {"draft_vocab_size": config.draft_vocab_size, "num_aux_hidden_states": len(config.taps)}
        qwen3 = "qk_norm" in config.switches
        keys |= (
            {"architectures": [QWEN3[0]], "model_type": "qwen3"}
            if qwen3
            else {"architectures": ["LlamaForCausalLMEagle3"]}
        )
    if config.window:
        keys |= {"sliding_window": config.window, "use_sliding_window": True, "layer_types": ["sliding_attention"]}
    return keys


def _without_head(config: DrafterConfig, head: Tensor, target: TargetFiles) -> DrafterConfig:
    if not torch.allclose(head, target.head().float(), rtol=1e-2, atol=1e-4):  # it may have been rounded
        raise InputError(
            "vLLM reads an eagle drafter through the target's head, and this one has another",
            "The nearest that works: --engine nxdi.",
        )
    switches = tuple(switch for switch in config.switches if switch != "own_head")
    return config.model_copy(update={"borrows_head": True, "switches": switches})


def view(artifact: Artifact, serving: Serving) -> StateDictAdapter:
    if not artifact.config or artifact.weights.file in ("training_state.pt", "medusa_heads.pt"):
        raise StateDictError(f"vLLM does not read {artifact.weights.file}, or a drafter with no {CONFIG}", CONVERT)
    if artifact.method == "medusa":
        return _view_medusa(artifact, serving)
    if artifact.method == "draft_model" or speculators.recognises(artifact):
        return published.describe(artifact, serving.target)
    keys, eagle3, qwen3 = artifact.config, artifact.method == "eagle3", artifact.architecture in QWEN3
    # Another family's config has other defaults.
    if artifact.architecture not in ARCHITECTURES[artifact.method] or keys.get("model_type") not in ("llama", "qwen3"):
        kind = f"architecture `{artifact.architecture}` with model_type `{keys.get('model_type')}`"
        raise StateDictError(f"vLLM does not read the {kind} as a Llama-type {artifact.method} drafter", CONVERT)
    # The original code's `bias` is that of `fc`. vLLM takes it for attention's.
    biased = bool(keys.get("attention_bias") or keys.get("bias"))
    biases = "qkv" * bool(keys.get("attention_bias") if eagle3 else keys.get("qkv_bias", biased)) + "o" * biased
    switches = llama.switches_stored(artifact, own_embedding="embed_tokens") | ({"attention_bias"} if biases else set())
    switches |= (llama.norms_on(keys) if eagle3 else set()) | ({"qk_norm"} if qwen3 else set())
    # Nested taps size `fc`, but vLLM's GPU runner does not read the layers that they name.
    taps = (eagle3 and llama.named_taps(keys)) or llama.default_taps(artifact, serving.target)
    if eagle3 and len(taps) != (count := keys.get("num_aux_hidden_states") or len(llama.nested_taps(keys)) or 3):
        raise StateDictError(f"It names {len(taps)} taps, and num_aux_hidden_states is {count}", RESTORE)
    size = keys.get("draft_vocab_size") if eagle3 else None
    config = llama.read_config(
        artifact,
        keys,
        taps=taps,
        switches=switches,
        draft_vocab_size=size,
        window=llama.window_of(keys),
        borrows_head=not eagle3 or llama.lacks_head(artifact, size, keys["vocab_size"]),
    )
    layer = "midlayer." if eagle3 and artifact.has(r"midlayer\.") else "layers.0."
    ignored = r".*rotary_emb\..*" + (f"|t2d{llama.idle_token_map(artifact)}" if eagle3 else "")
    return llama.eagle_layout(config, layer, biased=biases, ignored=ignored)


def _view_medusa(artifact: Artifact, serving: Serving) -> StateDictAdapter:
    keys = artifact.config
    if (keys.get("truncated_vocab_size") or keys.get("vocab_size")) != keys.get("vocab_size"):
        raise StateDictError("vLLM fails to load Medusa heads with a truncated_vocab_size", CONVERT)

    def number_of(word: str, default: int) -> Any:  # vLLM takes any key with these words in it
        return [default, *(value for key, value in keys.items() if "num" in key and word in key)][-1]

    names = medusa_names.ORIGINAL if artifact.has(r"(medusa_heads\.)?\d+\.\d+\.") else medusa_names.VLLM
    prefix = "medusa_heads." * artifact.has(r"medusa_heads\.")
    names = MedusaNames(prefix + names.block, prefix + names.head)
    if keys.get("original_lm_head"):
        names = names._replace(head="lm_head" if "lm_head.weight" in artifact.weights else "lm_heads.0")
    own = {
        "depth": number_of("heads", 5),
        "blocks": number_of("layers", 1),
        "hidden_size": keys.get("hidden_size", 4096),
    }
    own["vocab_size"] = keys.get("vocab_size") or (serving.target.vocab_size if serving.target else 32001)
    return medusa_layout(own, names, bias=bool(keys.get("medusa_fc_bias")), ignored="")


def findings(
    artifact: Artifact, layout: StateDictAdapter, serving: Serving, version: tuple[int, ...] | None
) -> Iterator[Finding]:
    keys = artifact.config
    yield from path_findings(artifact.method, artifact.repository.name)
    if artifact.method == "medusa":
        gone = version is not None and version[:2] > LAST_VLLM_WITH_MEDUSA
        if gone or version is None:
            problem, cure = "Medusa left vLLM after 0.32", "Pin vllm==0.32.0, or train with drafter.method=eagle3."
            yield (error if gone else warning)("version", problem, cure)
    elif layout.config.layer and keys.get("rope_parameters") and keys.get("rope_theta") is not None:
        older = llama.rope_of({key: value for key, value in keys.items() if key != "rope_parameters"})
        if older != llama.rope_of(keys):
            yield error("rope", "Its rope_parameters disagree with its rope_theta and rope_scaling", RESTORE)
    if artifact.method == "eagle3" and not llama.named_taps(keys):
        problem = "It does not name its taps, so vLLM guesses them"
        if llama.nested_taps(keys):
            problem = "It names its taps only in eagle_config, which vLLM ignores on a GPU and reads as inputs on a CPU"
        yield warning("taps", problem, CONVERT)
    if artifact.method == "eagle" and (lost := llama.switches_on(keys, [*llama.NORMS, "fc_bias", llama.TAPS])):
        yield error("dropped", f"For an eagle drafter vLLM ignores {', '.join(sorted(lost))}", RESTORE)
