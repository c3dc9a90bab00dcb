"""The `sglang serve` commands that serve an export."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.sglang import BLOCK_MODES, SGLANG, on_rocm
from drafthead.configs.engines.sglang_support import VERSION
from drafthead.export.deploy.arguments import with_user_arguments
from drafthead.export.deploy.launch import AcceptanceCounters, Deployment, Launch, baseline_record, request_cautions
from drafthead.export.deploy.places import CHAT_TEMPLATE, Places
from drafthead.export.engines.sglang.model_config import is_taken_for_mistral
from drafthead.export.provenance.local_paths import is_folder
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

ALGORITHMS = {
    "eagle3": "EAGLE3",
    "eagle": "EAGLE",
    "draft_model": "STANDALONE",
    "dflash": "DFLASH",
    "dflash2": "DFLASH",
    "dspark": "DSPARK",
}
IMAGE = f"lmsysorg/sglang:v{VERSION}"
ROCM_IMAGE = f"{IMAGE}-rocm10-mi30x"
PORT = 30000
# Unless told, SGLang runs 48 requests at once with a drafter and thousands without, which would skew an A/B test.
MAX_RUNNING_REQUESTS = 256
DOWNLOAD_FOLDER = "./drafter"
MISREAD_PATH = "SGLang would take the drafter for one in Mistral's own format by its name, so the command avoids that."


def sglang_launch(drafter: TrainedDrafter, serving: Serving, places: Places) -> Launch:
    """Return the commands that serve an export, with and without the drafter."""
    record = drafter.record
    setup, places = _under_a_safe_name(places)
    baseline = baseline_record(drafter)
    baseline_setup = setup if baseline.adapter or baseline.chat_template else ""  # both lie in the export
    return Launch(
        command=setup + shlex.join(serve_command(record, serving, places, _speculation_arguments(serving, places))),
        baseline_command=baseline_setup + shlex.join(serve_command(baseline, serving, places)),
        engine_versions=f"Written for SGLang {VERSION}.",
        cautions=[*request_cautions(record), *_cautions(record, serving), *([MISREAD_PATH] if setup else [])],
        counters=_counters(),
    )


def sglang_deployment(record: Record, serving: Serving, places: Places) -> Deployment:
    """Return the server of a pod."""
    listen = ["--host", "0.0.0.0"]
    notes = []
    if on_rocm(serving.settings) and not serving.settings.image:
        notes.append("The image is built for the MI300 series: for another GPU, set export.sglang.image.")
    return Deployment(
        image=serving.settings.image or (ROCM_IMAGE if on_rocm(serving.settings) else IMAGE),
        baseline=serve_command(record, serving, places, listen),
        speculative=serve_command(record, serving, places, [*listen, *_speculation_arguments(serving, places)]),
        target_folder=places.target_to_copy(record),
        # Otherwise /health generates a token, and takes longer than a probe waits.
        environment={"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"},
        container_name="sglang",
        port=PORT,
        notes=notes,
    )


def serve_command(record: Record, serving: Serving, places: Places, more: list[str] | None = None) -> list[str]:
    """Return the command that serves the target, with `more` flags and then the user's own."""
    model = places.served_model(record)
    arguments = ["sglang", "serve", "--model-path", model, "--served-model-name", places.served_name]
    if record.target.revision and not is_folder(model):
        arguments += ["--revision", record.target.revision]
    if record.target.remote_code:
        arguments.append("--trust-remote-code")
    if record.target_dtype != "auto":
        arguments += ["--dtype", record.target_dtype]
    if serving.tensor_parallel > 1:
        arguments += ["--tp-size", str(serving.tensor_parallel)]
    if record.chat_template:
        arguments += ["--chat-template", f"{places.export}/{CHAT_TEMPLATE}"]
    if record.traffic.tools:
        arguments += ["--tool-call-parser", "auto"]
    if record.traffic.reasoning:
        arguments += ["--reasoning-parser", "auto"]
    arguments += ["--max-running-requests", str(MAX_RUNNING_REQUESTS), "--enable-metrics"]
    return with_user_arguments([*arguments, *(more or [])], places.args)


def window_arguments(window: int) -> list[str]:
    """Return the flag for a drafter's sliding window. SGLang does not count a token's own position in it."""
    return ["--speculative-draft-window-size", str(window - 1)]


def _under_a_safe_name(places: Places) -> tuple[str, Places]:
    """Return the start of a command, and the places after it, in which SGLang does not misread the export's path."""
    if not is_taken_for_mistral(places.export):
        return "", places
    if is_folder(places.export):
        return f"{shlex.join(['cd', places.export])} && ", replace(places, export=".")
    download = shlex.join(["hf", "download", places.export, "--local-dir", DOWNLOAD_FOLDER])
    return f"{download} && ", replace(places, export=DOWNLOAD_FOLDER)


def _speculation_arguments(serving: Serving, places: Places) -> list[str]:
    return [
        *("--speculative-algorithm", ALGORITHMS[serving.method]),
        *("--speculative-draft-model-path", places.export),
        *(_block_arguments(serving) if serving.method in BLOCK_MODES else _stepwise_arguments(serving)),
    ]


def _block_arguments(serving: Serving) -> list[str]:
    """Return the flag for a block's size. SGLang reads a block drafter's window from its config."""
    depth = serving.drafting.depth
    if serving.method == "dspark":  # with the other flag alone, it refuses any size but its config's
        return ["--speculative-dspark-block-size", str(depth)]
    return ["--speculative-num-draft-tokens", str(depth + 1)]  # it counts the root


def _stepwise_arguments(serving: Serving) -> list[str]:
    drafting = serving.drafting
    tree = Tree.of(drafting.tree) if drafting.tree else Tree.chain(drafting.depth)
    arguments = [
        *("--speculative-num-steps", str(tree.depth)),
        *("--speculative-eagle-topk", str(tree.beam_width)),
        *("--speculative-num-draft-tokens", str(len(tree) + 1)),  # it counts the root
    ]
    if serving.shape.window:
        arguments += window_arguments(serving.shape.window)
    if drafting.sampled or _must_sample_drafts(serving):
        arguments.append("--speculative-use-rejection-sampling")
    return arguments


def _must_sample_drafts(serving: Serving) -> bool:
    """Return whether the server would otherwise ignore every request's temperature, as it does on ROCm."""
    return on_rocm(serving.settings) and serving.mode is not None and serving.mode.samples_drafts


def _cautions(record: Record, serving: Serving) -> Iterator[str]:
    if serving.method in BLOCK_MODES:
        if serving.target_samples and serving.mode and serving.mode.samples_drafts and not serving.drafting.sampled:
            yield (
                f"Above temperature 0, SGLang samples the drafts of a {serving.method} drafter. "
                "To measure that, set eval.drafts=sampled."
            )
    elif _must_sample_drafts(serving) and not serving.drafting.sampled:
        yield (
            "On AMD's GPUs SGLang obeys a temperature only if it samples the drafts too, so the command has it do so. "
            "To measure that above temperature 0, set eval.drafts=sampled."
        )
    if record.target.rope_type == "dynamic":
        yield "Unlike training, SGLang stretches the target's dynamic RoPE at any length, so acceptance may differ."
    if record.target.long_rope:
        yield (
            "It was trained with the target's long RoPE factors, and SGLang uses the short ones for short texts, "
            "where acceptance may differ."
        )


def _counters() -> AcceptanceCounters:
    metrics = SGLANG.metrics
    assert metrics.round_tokens
    assert metrics.rounds
    return AcceptanceCounters(
        tokens=metrics.round_tokens,
        token_labels=metrics.round_token_labels,
        rounds=metrics.rounds,
        counts_only_drafts=False,
    )
