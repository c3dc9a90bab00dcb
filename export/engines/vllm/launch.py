"""The `vllm serve` commands that serve an export."""

import json
import shlex

from drafthead.configs.engines.base import Serving
from drafthead.configs.engines.flags import value_of
from drafthead.export.deploy.arguments import with_user_arguments
from drafthead.export.deploy.launch import AcceptanceCounters, Deployment, Launch, baseline_record, request_cautions
from drafthead.export.deploy.places import CHAT_TEMPLATE, Places
from drafthead.export.engines.vllm import plugin, release
from drafthead.export.engines.vllm.parsers import parser_arguments, parser_cautions
from drafthead.export.provenance.local_paths import is_folder
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

VLLM_METHODS = {"dflash2": "dflash"}  # where vLLM has another name. It tells these two apart by their architecture.
SERVE_QUANTIZED = {  # by `target.quantization`
    "4bit": "To serve it in 4 bits, install vllm-bnb-plugin and add `--quantization bitsandbytes` to export.vllm.args.",
    "8bit": "vLLM serves bitsandbytes' 8 bits only from a checkpoint that was saved so, with vllm-bnb-plugin.",
}


def vllm_launch(drafter: TrainedDrafter, serving: Serving, places: Places) -> Launch:
    """Return the commands that serve an export on GPUs, with and without the drafter."""
    record = drafter.record
    commands = [[*serve_target_arguments(record, serving, places), *_speculation_arguments(serving, places)]]
    if wheels := _wheels(serving, places):
        commands.insert(0, ["pip", "install", "--no-index", "--no-deps", *wheels])
    return Launch(
        command=" && ".join(map(shlex.join, commands)),
        baseline_command=shlex.join(serve_target_arguments(baseline_record(drafter), serving, places)),
        engine_versions=release.describe_version(serving),
        cautions=_cautions(record, serving, places),
        counters=AcceptanceCounters.of_drafts(serving.engine.metrics),
    )


def vllm_deployment(record: Record, serving: Serving, places: Places) -> Deployment:
    """Return the server of a pod on GPUs."""
    baseline = serve_target_arguments(record, serving, places)
    return Deployment(
        image=serving.settings.image or release.image(serving),
        baseline=baseline,
        speculative=[*baseline, *_speculation_arguments(serving, places)],
        target_folder=places.target_to_copy(record),
        wheels=_wheels(serving, places),
        container_name="vllm",
    )


def serve_target_arguments(record: Record, serving: Serving, places: Places) -> list[str]:
    """Return the command that serves the target alone on GPUs."""
    arguments = common_arguments(record, serving, places, model=places.served_model(record))
    arguments += release.target_arguments(serving)
    if record.target_dtype != "auto":
        arguments += ["--dtype", record.target_dtype]
    if record.target.long_rope:
        # By default vLLM cuts such a model to its original length, and then uses other factors than training did.
        arguments += ["--max-model-len", str(record.target.max_positions)]
    return with_user_arguments(arguments, places.args)


def common_arguments(record: Record, serving: Serving, places: Places, *, model: str) -> list[str]:
    """Return the start of `vllm serve`, which is the same on GPUs and on Neuron. It serves the target from `model`."""
    # Without this flag, an offline server would label its metrics with the path of its cache.
    arguments = ["vllm", "serve", model, "--served-model-name", places.served_name]
    if record.target.revision and not is_folder(model):
        arguments += ["--revision", record.target.revision]
    if record.target.remote_code:
        arguments.append("--trust-remote-code")
    if serving.tensor_parallel > 1:
        arguments += ["--tensor-parallel-size", str(serving.tensor_parallel)]
    if record.chat_template:
        arguments += ["--chat-template", f"{places.export}/{CHAT_TEMPLATE}"]
    return arguments + parser_arguments(record.traffic, record.target.model_type, places.args)


def common_cautions(record: Record, serving: Serving, places: Places) -> list[str]:
    """Return what requests must repeat, and what the server cannot parse in them, on GPUs and on Neuron alike."""
    command = [*parser_arguments(record.traffic, record.target.model_type, places.args), *places.args]
    return [*request_cautions(record), *parser_cautions(record.traffic, command, f"export.{serving.engine.name}.args")]


def speculative_config(*, method: str, model: str, num_tokens: int, **more_keys: object) -> list[str]:
    """Return the flag that turns speculation on, with its JSON."""
    config = {"method": method, "model": model, "num_speculative_tokens": num_tokens, **more_keys}
    return ["--speculative-config", json.dumps(config)]


def _cautions(record: Record, serving: Serving, places: Places) -> list[str]:
    cautions = [*common_cautions(record, serving, places), *release.path_cautions(serving, places.export)]
    if record.target_quantization and not value_of("--quantization", places.args):
        cautions.append(SERVE_QUANTIZED[record.target_quantization])
    return cautions


def _wheels(serving: Serving, places: Places) -> list[str]:
    return [f"{places.export}/{name}" for name in plugin.wheels(serving)]


def _speculation_arguments(serving: Serving, places: Places) -> list[str]:
    drafting = serving.drafting
    more_keys: dict[str, object] = {}
    if drafting.by_batch_size:
        more_keys["num_speculative_tokens_per_batch_size"] = drafting.by_batch_size
    if drafting.sampled:
        more_keys["draft_sample_method"] = "probabilistic"
    method = VLLM_METHODS.get(serving.method, serving.method)
    # vLLM cuts every batch size's depth to `num_speculative_tokens`.
    return speculative_config(method=method, model=places.export, num_tokens=max(drafting.depths), **more_keys)
