"""NxD Inference's checkpoints: how to write them, and how it reads them. Generation 3 takes vLLM's instead."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from drafthead.configs.engines import Serving, published_taps
from drafthead.export.artifact import NXDI_HEADS, Artifact
from drafthead.export.engines.nxdi.config import (
    EAGLE_TREE,
    MEDUSA_TREE,
    NEURON_CONFIG,
    RULED_OUT,
    mode_settings,
    neuron_config,
    tree_problem,
)
from drafthead.export.engines.vllm import checkpoint as vllm
from drafthead.export.findings import Finding, error, warning
from drafthead.export.importers import medusa as original_medusa
from drafthead.export.state_dict import causal_lm as language_model
from drafthead.export.state_dict import eagle as llama
from drafthead.export.state_dict import medusa as medusa_names
from drafthead.export.state_dict.adapter import RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.embed_head import Parts, with_embedding, with_head
from drafthead.export.state_dict.medusa import medusa_layout
from drafthead.export.state_dict.vocabulary import scattered
from drafthead.files import write_json, write_text
from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS
from drafthead.models.files.tensors import write_tensors
from drafthead.models.files.weights import MODEL_FILES
from drafthead.models.target.files import TargetFiles

CONVERT = "Convert it with `drafthead export --engine nxdi`."
LOADER_KEYS = {"pad_token_id": 0, "torch_dtype": "bfloat16"}


def write(
    config: DrafterConfig, weights: dict[str, Tensor], target: Callable[[], TargetFiles], serving: Serving, folder: Path
) -> None:
    if config.language_model:
        write_json(folder / NEURON_CONFIG, neuron_config(serving))
        language_model.write(config, weights, folder, **LOADER_KEYS, dtype=LOADER_KEYS["torch_dtype"])
        return
    # Nothing is borrowed from the target, and only generation 3 has a token map.
    config, weights = with_head(config, weights, target)
    if config.method != "medusa":
        config, weights = with_embedding(config, weights, target)
    if serving.generation == 3:
        vllm.write(config, weights, target, serving, folder)
        return
    config, weights = scattered(config, weights)
    if config.taps and serving.target:
        config, weights = _with_taps(config, weights, published_taps(serving.target.num_layers))
    settings = neuron_config(serving)
    write_json(folder / NEURON_CONFIG, settings)
    if config.method == "medusa":
        write_text(folder / MEDUSA_TREE, json.dumps(settings["medusa_tree"]) + "\n")
        with (folder / NXDI_HEADS).open("wb") as file:
            torch.save(medusa_layout(config.model_dump(), medusa_names.NXDI).stored(weights), file)
    else:
        write_json(folder / CONFIG, llama.llama_keys(config) | LOADER_KEYS)
        write_tensors(folder / WEIGHTS, llama.eagle_layout(config).stored(weights))
        if serving.drafting.tree:
            write_text(folder / EAGLE_TREE, json.dumps(settings["token_tree_config"]) + "\n")


def _with_taps(config: DrafterConfig, weights: dict[str, Tensor], taps: tuple[int, ...]) -> Parts:
    """The same drafter, given these taps: `fc` has zeros for those that it does not read."""
    own = dict(zip(config.taps, weights["fc.weight"].split(config.hidden_size, dim=1), strict=True))
    scales = dict(zip(config.taps, weights["fc_scales"].tolist(), strict=True))
    fc = torch.cat([own.get(tap, torch.zeros(config.hidden_size, config.hidden_size)) for tap in taps], dim=1)
    widened = {"fc.weight": fc, "fc_scales": torch.tensor([scales.get(tap, 1.0) for tap in taps])}
    return config.model_copy(update={"taps": taps}), weights | widened


def view(artifact: Artifact, serving: Serving) -> StateDictAdapter:
    if serving.generation == 3:
        layout = vllm.view(artifact, serving)
        unlent = {"switches": tuple(sorted({*layout.config.switches, "own_embedding"})), "borrows_head": False}
        return replace(layout, config=layout.config.model_copy(update=unlent))
    if artifact.method == "medusa":
        if artifact.weights.file != NXDI_HEADS:
            raise StateDictError(f"NxDI reads Medusa heads only from {NXDI_HEADS}", CONVERT)
        stored = original_medusa.describe(artifact, serving.target).config
        own = stored.model_dump(include={"depth", "hidden_size", "vocab_size"})
        return medusa_layout(own, medusa_names.NXDI, ignored="")
    # It pins transformers 4, which knows no `rope_parameters`.
    keys = {key: value for key, value in artifact.config.items() if key != "rope_parameters"}
    if artifact.method == "draft_model":
        return language_model.describe(artifact, serving.target, keys)
    if keys.get("model_type") != "llama" or artifact.weights.file not in MODEL_FILES:
        raise StateDictError("NxDI reads an EAGLE drafter only as a model folder of model_type llama", CONVERT)
    switches = {"own_embedding", *llama.switches_on(keys, ["attention_bias", "fc_bias"])}
    config = llama.read_config(
        artifact,
        keys,
        taps=llama.default_taps(artifact, serving.target),
        switches=switches | ({"own_head"} if artifact.method == "eagle" else set()),
        window=keys.get("sliding_window"),
    )
    return llama.eagle_layout(config, prefix="model." * artifact.has(r"model\.fc\."), ignored=r".*rotary_emb\..*")


def findings(
    artifact: Artifact, layout: StateDictAdapter, serving: Serving, version: tuple[int, ...] | None
) -> Iterator[Finding]:
    if serving.generation == 3:
        yield from vllm.findings(artifact, layout, serving, None)
        return
    depth = layout.config.depth
    if layout.config.layer and artifact.config.get("tie_word_embeddings"):
        yield error("dropped", "With tie_word_embeddings, NxDI overwrites the head", "Set the key to false.")
    settings, tree = artifact.repository.json_object(NEURON_CONFIG), artifact.repository.json(MEDUSA_TREE)
    if artifact.manifest and not settings:
        yield error("missing", f"It lacks {NEURON_CONFIG}", RESTORE)
    if artifact.method == "medusa":
        if tree is None:
            yield (error if artifact.manifest else warning)("tree", f"It has no {MEDUSA_TREE}", CONVERT)
        elif problem := tree_problem(tree, depth):
            yield error("tree", f"The tree in {MEDUSA_TREE} {problem}", RESTORE)
            return
    elif artifact.manifest:
        depth, tree = artifact.manifest.drafting.depth, artifact.manifest.drafting.tree
    else:
        tree = None
    wanted = mode_settings(artifact.method, depth, tree)
    if "token_tree_config" in wanted and artifact.repository.json(EAGLE_TREE) != wanted["token_tree_config"]:
        yield error("tree", f"{EAGLE_TREE} is missing, or is not the tree that was exported", RESTORE)
    if not artifact.manifest:  # the depth of someone else's EAGLE is their choice
        wanted.pop("speculation_length", None)
    wanted = dict.fromkeys(RULED_OUT[artifact.method], False) | wanted
    wanted |= {"batch_size": 1} if artifact.method == "medusa" else {}
    for key in (key for key, value in wanted.items() if settings and (settings.get(key) or False) != value):
        yield error("settings", f"{NEURON_CONFIG} has {key} {settings.get(key)}, where {wanted[key]} belongs", RESTORE)
    if settings and settings.get("on_device_sampling_config") is None:
        yield error("settings", f"{NEURON_CONFIG} lacks the on_device_sampling_config that speculation needs", RESTORE)
    if isinstance(degree := settings.get("tp_degree"), int) and degree > 0:
        at_degree = serving.settings.with_setting("nxdi", "tensor_parallel", degree)
        if refusal := replace(serving, settings=at_degree).obstacle(trained=True):
            yield error("engine", refusal.cause, refusal.cure)


def target_findings(target: Callable[[], TargetFiles], serving: Serving) -> Iterator[Finding]:
    keys = target().repository.json_object(CONFIG)
    if serving.generation != 3 and "rope_parameters" in keys and "rope_theta" not in keys:
        older = {key: value for key, value in llama.older_rope_keys(llama.rope_of(keys)).items() if value}
        yield warning(
            "target",
            "The target's config keeps RoPE under rope_parameters, which NxDI ignores: it would run wrongly",
            f"Add {json.dumps(older)[1:-1]} to the {CONFIG} of the copy that you serve. "
            "A run takes a changed config for another target.",
        )
