"""The `vllm serve` commands that serve an export."""

import json
import shlex
from collections.abc import Iterator

from drafthead.configs.engines.base import Serving
from drafthead.export.deploy.kubernetes import drafter_folder, target_folder
from drafthead.export.deploy.launch import (
    CHAT_TEMPLATE,
    AcceptanceCounters,
    Deployment,
    Launch,
    Places,
    baseline_record,
    merged_target_in,
    request_cautions,
)
from drafthead.export.findings import Finding, warning
from drafthead.export.provenance.local_paths import is_folder, public_name
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

IMAGE = "vllm/vllm-openai:v0.32.0"
VERSIONS = "Written for vLLM 0.32, and by its source unchanged up to 0.35."
PINNED_VERSIONS = {"medusa": "Medusa left vLLM after 0.32: pin vllm==0.32.0."}  # by method
# vLLM 0.32 guesses the method from these words in the drafter's path, whatever `method` says, unless that is an EAGLE.
METHOD_WORDS = ("eagle-", "eagle3", "dflash", "dspark")


def vllm_launch(drafter: TrainedDrafter, serving: Serving, places: Places) -> Launch:
    """Return the commands that serve an export on GPUs, with and without the drafter, and their deployment."""

    def serve_target(record: Record) -> list[str]:
        model = merged_target_in(places.export, record) or places.target
        served_name = places.served_name
        return serve_target_arguments(record, serving, model=model, served_name=served_name, export=places.export)

    return Launch(
        command=shlex.join([*serve_target(drafter.record), *_speculation_arguments(serving, places.export)]),
        baseline_command=shlex.join(serve_target(baseline_record(drafter))),
        engine_versions=PINNED_VERSIONS.get(serving.method, VERSIONS),
        cautions=_cautions(drafter.record, serving, places),
        deployment=_deployment(drafter, serving),
        counters=AcceptanceCounters.of_drafts(serving.engine.metrics),
    )


def serve_target_arguments(record: Record, serving: Serving, *, model: str, served_name: str, export: str) -> list[str]:
    """Return the command that serves the target alone on GPUs. The keywords are those of `common_arguments`."""
    arguments = common_arguments(record, serving, model=model, served_name=served_name, export=export)
    if record.target.long_rope:
        # By default vLLM cuts such a model to its original length, and then uses other factors than training did.
        arguments += ["--max-model-len", str(record.target.max_positions)]
    return arguments


def common_arguments(record: Record, serving: Serving, *, model: str, served_name: str, export: str) -> list[str]:
    """Return the start of `vllm serve`, which is the same on GPUs and on Neuron.

    `model` is where the server finds the target, `served_name` what requests call it, and `export` the export's folder.
    """
    arguments = ["vllm", "serve", model]
    if model != served_name:
        arguments += ["--served-model-name", served_name]
    elif record.target.revision:
        arguments += ["--revision", record.target.revision]
    if record.target.remote_code:
        arguments.append("--trust-remote-code")
    if serving.tensor_parallel > 1:
        arguments += ["--tensor-parallel-size", str(serving.tensor_parallel)]
    if record.chat_template:
        arguments += ["--chat-template", f"{export}/{CHAT_TEMPLATE}"]
    return arguments


def speculative_config(*, method: str, model: str, num_tokens: int, **more_keys: object) -> list[str]:
    """Return the flag that turns speculation on, with its JSON."""
    config = {"method": method, "model": model, "num_speculative_tokens": num_tokens, **more_keys}
    return ["--speculative-config", json.dumps(config)]


def path_findings(method: str, path: str) -> Iterator[Finding]:
    """Yield a warning for each word in a drafter's path by which vLLM would take it for another method."""
    if method.startswith("eagle"):
        return
    for word in METHOD_WORDS:
        if word in path.lower():
            problem = f"vLLM takes a {method} drafter whose path contains `{word}` for another method"
            yield warning("path", problem, "Move the folder first.")


def _speculation_arguments(serving: Serving, export: str) -> list[str]:
    sampling = {"draft_sample_method": "probabilistic"} if serving.drafting.sampled else {}
    return speculative_config(method=serving.method, model=export, num_tokens=serving.drafting.depth, **sampling)


def _cautions(record: Record, serving: Serving, places: Places) -> list[str]:
    cautions = request_cautions(record)
    gpus_per_machine = serving.engine.devices_per_machine
    if serving.tensor_parallel > gpus_per_machine:
        cautions.append(
            f"It asks for {serving.tensor_parallel} GPUs, and a machine usually has {gpus_per_machine}. Add vLLM's "
            "flags for several nodes, or set export.vllm.tensor_parallel for larger GPUs or a quantised target."
        )
    if serving.method in PINNED_VERSIONS:
        cautions.append(PINNED_VERSIONS[serving.method])
    cautions += map(str, path_findings(serving.method, places.export))
    return cautions


def _deployment(drafter: TrainedDrafter, serving: Serving) -> Deployment:
    record = drafter.record
    export = drafter_folder(drafter)
    # A pod downloads a target from the Hub, and finds a merged one inside the export.
    needs_target_copy = is_folder(record.target.model) and not record.adapter
    target_copy = target_folder(record) if needs_target_copy else None
    model = merged_target_in(export, record) or target_copy or record.target.model
    served_name = public_name(record.target.model)
    baseline = serve_target_arguments(record, serving, model=model, served_name=served_name, export=export)
    return Deployment(
        image=serving.settings.image or IMAGE,
        baseline=baseline,
        speculative=[*baseline, *_speculation_arguments(serving, export)],
        accelerator="gpu",
        devices=serving.tensor_parallel,
        target_folder=target_copy,
        container_name="vllm",
    )
