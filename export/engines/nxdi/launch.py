"""The commands that serve an export on Neuron: `vllm serve` in the recipe's generation, and `inference_demo`."""

import json
import shlex
from pathlib import Path
from typing import Any

from drafthead.configs.engines import Serving
from drafthead.export.artifact import NXDI_HEADS
from drafthead.export.deploy.kubernetes import drafter_folder, target_folder
from drafthead.export.deploy.launch import (
    AcceptanceCounters,
    Deployment,
    Launch,
    Places,
    merged_in,
    request_cautions,
    speculative_config,
    unspeculated,
)
from drafthead.export.engines.nxdi.config import EAGLE_TREE, MEDUSA_TREE, mode_settings, neuron_config
from drafthead.export.engines.vllm.launch import COUNTERS, common_arguments, path_findings
from drafthead.export.provenance.local_paths import is_folder, public_name
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

IMAGE = "REGISTRY/neuron/pytorch-inference-vllm-neuronx"
TAGS = {
    1: "0.9.1-neuronx-py311-sdk2.26.1-ubuntu22.04",
    2: "0.16.0-neuronx-py312-sdk2.31.1-ubuntu24.04",
    3: "0.29.0.1.2.0-neuronx-py314-sdk2.33.0-ubuntu26.04",
}
VERSIONS = {
    1: "Written for NxD Inference under vLLM 0.9 (Neuron 2.26).",
    2: "Written for NxD Inference 0.10 (Neuron 2.31) and the vllm-neuron plugin that runs on it.",
    3: "Written for the vllm-neuron plugin that runs without NxD Inference (Trainium2 and 3).",
}
FRAMEWORK = {"VLLM_NEURON_FRAMEWORK": "neuronx-distributed-inference"}


REGISTRY_NOTE = (
    "In `image`, REGISTRY stands for the host of AWS's public container gallery or of your mirror: "
    "replace it, or export with `export.nxdi.image` set."
)


def _counters(generation: int, has_server: bool) -> AcceptanceCounters:
    if generation == 3:
        return COUNTERS
    steps = "time_per_output_token_seconds_count" if generation == 1 else "inter_token_latency_seconds_count"
    notes = ["vLLM does not see NxDI's drafts, so it counts tokens per decoding step."]
    if not has_server:
        notes.append("`inference_demo` has no metrics, so your own server must export these two.")
    return AcceptanceCounters("vllm:generation_tokens_total", f"vllm:{steps}", counts_only_drafts=False, notes=notes)


def launch(drafter: TrainedDrafter, serving: Serving, places: Places) -> Launch:
    record, generation, medusa = drafter.record, serving.settings.nxdi.generation, serving.method == "medusa"
    environment = {} if generation == 3 else FRAMEWORK

    def server(served: Record, speculative: bool) -> str:
        model, setup = _local_target(served, places)
        words = _serve(served, serving, model, places.export, places.served_name, speculative)
        return " && ".join([*setup, shlex.join([*(f"{name}={value}" for name, value in environment.items()), *words])])

    def demo(fused: bool = True) -> str:
        model, setup = _local_target(record, places, with_heads=medusa)
        words = _inference_demo(drafter, serving, model, Path(places.export), Path(places.work), fused)
        return " && ".join([*setup, shlex.join(words)])

    baseline = server(unspeculated(drafter), speculative=False)
    versions, cautions = VERSIONS[generation], ["drafthead has run no export on Neuron hardware."]
    if medusa:
        cautions.append("`vllm serve` does not offer Medusa on Neuron: it decodes greedily, one sequence at a time.")
        return Launch(
            demo(),
            baseline,
            versions,
            cautions,
            deployment=None,
            counts_drafts=False,
            counters=_counters(generation, False),
        )
    if generation == 2 and serving.method != "eagle":
        cautions.append("AWS documents this method only for inference_demo. Its vLLM command follows from the source.")
    if (serving.method, generation) == ("draft_model", 2):
        cautions += map(str, path_findings(serving.method, places.export))
    mounted, name = drafter_folder(drafter), public_name(record.target.model)
    on_volume = merged_in(record, mounted) or target_folder(record)
    deployment = Deployment(
        image=serving.settings.nxdi.image or f"{IMAGE}:{TAGS[generation]}",
        baseline=_serve(record, serving, on_volume, mounted, name, speculative=False),
        speculative=_serve(record, serving, on_volume, mounted, name, speculative=True),
        accelerator="trainium",
        devices=serving.tensor_parallel,
        target_folder=None if record.adapter else on_volume,
        environment=environment,
        container_name="vllm",
        notes=[REGISTRY_NOTE] if (serving.settings.nxdi.image or IMAGE).startswith("REGISTRY/") else [],
    )
    native = generation == 3
    others = {} if native else {"Without a server": demo()}
    if serving.method == "draft_model":
        others["Vanilla speculation, with the two models compiled apart"] = demo(fused=False)
    cautions += request_cautions(record)
    return Launch(
        server(record, speculative=True),
        baseline,
        versions,
        cautions,
        deployment,
        native,
        others,
        _counters(generation, True),
    )


def _local_target(record: Record, places: Places, with_heads: bool = False) -> tuple[str, list[str]]:
    """A folder with the target, and the commands that make it. NxDI takes no revision, and Medusa's heads lie in it."""
    model, place = merged_in(record, places.export) or places.target, f"{places.work}/target"
    link = "ln -sfn" if Path(places.export).is_absolute() else "ln -sfnr"  # or a relative path would dangle
    if not is_folder(model):
        revision = ["--revision", record.target.revision] if record.target.revision else []
        setup = [shlex.join(["hf", "download", model, *revision, "--local-dir", place])]
    elif with_heads:  # links, so that the user's own folder stays as it is
        setup = [shlex.join(["mkdir", "-p", place]), f"{link} {shlex.quote(model)}/* {shlex.quote(place)}"]
    else:
        return model, []
    if with_heads:
        setup.append(f"{link} {shlex.join([f'{places.export}/{NXDI_HEADS}', place])}")
    return place, setup


def _serve(record: Record, serving: Serving, model: str, folder: str, served_name: str, speculative: bool) -> list[str]:
    depth, length = serving.drafting.depth, serving.max_model_len
    words = common_arguments(record, model, serving.tensor_parallel, folder, served_name)
    words += [
        "--dtype",
        "bfloat16",
        "--max-model-len",
        str(length),
        "--max-num-seqs",
        str(serving.settings.nxdi.batch_size),
    ]
    if serving.generation == 3:
        return words + (speculative_config("eagle3", folder, depth) if speculative else [])
    if serving.generation == 2:
        words.append("--no-enable-prefix-caching")  # EAGLE-3 cannot have it, and a baseline must match
    if not speculative:
        return words
    override = mode_settings(serving.method, depth, serving.drafting.tree)
    if serving.sampled:  # speculation is greedy unless told
        override["on_device_sampling_config"] = {"do_sample": True, "dynamic": True}
    # `eagle` stands for both EAGLEs, and in generation 1 for any drafter. The number becomes `speculation_length`.
    method = "draft_model" if (serving.method, serving.generation) == ("draft_model", 2) else "eagle"
    words += speculative_config(method, folder, override.pop("speculation_length"), max_model_len=length)
    if serving.generation == 1:
        return [*words, "--override-neuron-config", json.dumps(override)]
    return [*words, "--additional-config", json.dumps({"override_neuron_config": override})]


def _inference_demo(
    drafter: TrainedDrafter, serving: Serving, model: str, folder: Path, work: Path, fused: bool
) -> list[str]:
    settings: dict[str, Any] = neuron_config(serving)
    sampling = settings.pop("on_device_sampling_config")
    if fused:
        settings |= {"on_device_sampling": True, **sampling}
    else:  # the host compares the two models' logits
        del settings["enable_fused_speculation"]
        settings["compiled_draft_model_path"] = work / "compiled-draft"
    settings["pad_token_id"] = 0  # the Medusa loop measures a text by its ids other than 0
    if settings.pop("medusa_tree", None):
        settings["medusa_tree_json"] = folder / MEDUSA_TREE
    else:
        settings["draft_model_path"] = folder
    if settings.pop("token_tree_config", None):
        settings["token_tree_json"] = folder / EAGLE_TREE
    settings = {
        "model_path": model,
        "compiled_model_path": work / ("compiled" if fused else "compiled-target"),
        **settings,
        "prompt": "Why is the sky blue?",
    }
    family = drafter.record.target.model_type.removesuffix("_text")
    words = ["inference_demo", "--model-type", family, "--task-type", "causal-lm", "run"]
    for key, value in settings.items():
        words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words
