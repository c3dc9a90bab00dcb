"""The commands that serve an export with vLLM."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from drafthead.configs.engines import Serving
from drafthead.configs.schema import Method
from drafthead.export.findings import Finding, warning
from drafthead.export.kubernetes import drafter_folder, target_folder
from drafthead.export.launch import (
    Deployment,
    Launch,
    merged_in,
    request_cautions,
    speculative_config,
    template_arguments,
)
from drafthead.models.trained import Record, TrainedDrafter

IMAGE = "vllm/vllm-openai:v0.32.0"
# vLLM 0.32 guesses the method from these words in the drafter's path, whatever `method` says, unless that is an EAGLE.
METHOD_WORDS = ("eagle-", "eagle3", "dflash", "dspark")


def launch(drafter: TrainedDrafter, serving: Serving, folder: Path) -> Launch:
    config, record, degree = drafter.network.config, drafter.record, serving.tensor_parallel
    model, mounted = merged_in(record, folder) or record.target.model, drafter_folder(drafter)
    on_volume = target_folder(record) if Path(model).is_absolute() and not record.adapter else None

    def speculation(path: str) -> list[str]:
        rule = {"draft_sample_method": "probabilistic"} if serving.drafting.sampled else {}
        return speculative_config(config.method, path, serving.drafting.depth, **rule)

    baseline = serve_arguments(record, merged_in(record, mounted) or on_volume or model, degree, mounted)
    image = serving.settings.vllm.image or IMAGE
    cautions = request_cautions(record)
    if on_volume and not Path(model).exists():
        cautions.append("The target is no longer where the command says: export again with --target.")
    versions = "Written for vLLM 0.32, and by its source unchanged up to 0.35."
    if config.method == "medusa":
        versions = "Medusa left vLLM after 0.32: pin vllm==0.32.0."
        cautions.append(versions)
    cautions += map(str, path_findings(config.method, str(folder)))
    return Launch(
        shlex.join([*serve_arguments(record, model, degree, str(folder)), *speculation(str(folder))]),
        versions,
        cautions,
        Deployment(image, baseline, [*baseline, *speculation(mounted)], "gpu", degree, on_volume),
    )


def serve_arguments(record: Record, model: str, degree: int, folder: str) -> list[str]:
    """For the target alone. `model` is its name, or another place where it lies."""
    target = record.target
    named = ["--revision", target.revision] if target.revision else []
    named = named if model == target.model else ["--served-model-name", target.model]
    named += ["--trust-remote-code"] * target.remote_code
    parallel = ["--tensor-parallel-size", str(degree)] if degree > 1 else []
    return ["vllm", "serve", model, *named, *parallel, *template_arguments(record, folder)]


def path_findings(method: Method, path: str) -> Iterator[Finding]:
    for word in () if method.startswith("eagle") else METHOD_WORDS:
        if word in path.lower():
            problem = f"vLLM takes a {method} drafter whose path contains `{word}` for another method"
            yield warning("path", problem, "Move the folder first.")
