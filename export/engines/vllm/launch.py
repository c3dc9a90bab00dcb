"""The commands that serve an export with vLLM."""

import shlex
from collections.abc import Iterator

from drafthead.configs.engines import DEVICES_PER_MACHINE, Serving
from drafthead.export.deploy.kubernetes import drafter_folder, target_folder
from drafthead.export.deploy.launch import (
    AcceptanceCounters,
    Deployment,
    Launch,
    Places,
    merged_in,
    request_cautions,
    speculative_config,
    template_arguments,
    unspeculated,
)
from drafthead.export.findings import Finding, warning
from drafthead.export.provenance.local_paths import is_folder, public_name
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

COUNTERS = AcceptanceCounters("vllm:spec_decode_num_accepted_tokens_total", "vllm:spec_decode_num_drafts_total")
IMAGE = "vllm/vllm-openai:v0.32.0"
# vLLM 0.32 guesses the method from these words in the drafter's path, whatever `method` says, unless that is an EAGLE.
METHOD_WORDS = ("eagle-", "eagle3", "dflash", "dspark")


def launch(drafter: TrainedDrafter, serving: Serving, places: Places) -> Launch:
    config, record, degree = drafter.network.config, drafter.record, serving.tensor_parallel
    mounted = drafter_folder(drafter)
    on_volume = target_folder(record) if is_folder(record.target.model) and not record.adapter else None

    def serve(served: Record) -> list[str]:
        model = merged_in(served, places.export) or places.target
        return serve_arguments(served, model, degree, places.export, places.served_name)

    def speculation(path: str) -> list[str]:
        rule = {"draft_sample_method": "probabilistic"} if serving.drafting.sampled else {}
        return speculative_config(config.method, path, serving.drafting.depth, **rule)

    in_pod = merged_in(record, mounted) or on_volume or record.target.model
    baseline = serve_arguments(record, in_pod, degree, mounted, public_name(record.target.model))
    image = serving.settings.vllm.image or IMAGE
    cautions = request_cautions(record)
    if degree > DEVICES_PER_MACHINE["vllm"]:
        cautions.append(
            f"It asks for {degree} GPUs, and a machine usually has {DEVICES_PER_MACHINE['vllm']}. Add vLLM's flags for "
            "several nodes, or set export.vllm.tensor_parallel for larger GPUs or a quantised target."
        )
    versions = "Written for vLLM 0.32, and by its source unchanged up to 0.35."
    if config.method == "medusa":
        versions = "Medusa left vLLM after 0.32: pin vllm==0.32.0."
        cautions.append(versions)
    cautions += map(str, path_findings(config.method, places.export))
    return Launch(
        shlex.join([*serve(record), *speculation(places.export)]),
        shlex.join(serve(unspeculated(drafter))),
        versions,
        cautions,
        Deployment(
            image, baseline, [*baseline, *speculation(mounted)], "gpu", degree, on_volume, container_name="vllm"
        ),
        counters=COUNTERS,
    )


def serve_arguments(record: Record, model: str, degree: int, folder: str, served_name: str | None = None) -> list[str]:
    """For the target alone. `model` is its name, or another place where it lies."""
    # By default vLLM cuts a LongRoPE model to its original length, and then uses other factors than were trained with.
    length = ["--max-model-len", str(record.target.max_positions)] * record.target.long_rope
    return [*common_arguments(record, model, degree, folder, served_name or record.target.model), *length]


def common_arguments(record: Record, model: str, degree: int, folder: str, served_name: str) -> list[str]:
    """Return the start of `vllm serve`, which is the same on GPUs and on Neuron."""
    target = record.target
    named = ["--revision", target.revision] if target.revision else []
    named = named if model == served_name else ["--served-model-name", served_name]
    named += ["--trust-remote-code"] * target.remote_code
    parallel = ["--tensor-parallel-size", str(degree)] if degree > 1 else []
    return ["vllm", "serve", model, *named, *parallel, *template_arguments(record, folder)]


def path_findings(method: str, path: str) -> Iterator[Finding]:
    for word in () if method.startswith("eagle") else METHOD_WORDS:
        if word in path.lower():
            problem = f"vLLM takes a {method} drafter whose path contains `{word}` for another method"
            yield warning("path", problem, "Move the folder first.")
