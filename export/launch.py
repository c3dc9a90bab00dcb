"""How an export is served."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from drafthead.models.trained import Record

CHAT_TEMPLATE = "chat_template.jinja"
MERGED = "target"  # the folder, in an export, of the target with its adapter merged in
VOLUME = "/models"  # where a pod finds the drafter, and any target that it does not download


@dataclass(frozen=True)
class Deployment:
    """`vllm serve` in a pod."""

    image: str
    baseline: list[str]
    speculative: list[str]
    accelerator: Literal["gpu", "trainium"]
    devices: int  # GPUs, or logical Neuron cores
    target_folder: str | None  # on the volume
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    command: str
    engine_versions: str
    cautions: list[str]
    deployment: Deployment | None  # for the modes that `vllm serve` offers
    counts_drafts: bool = True  # whether vLLM's spec_decode counters move
    other_commands: dict[str, str] = field(default_factory=dict)  # by their captions


def speculative_config(method: str, model: str, tokens: int, **more: object) -> list[str]:
    keys = {"method": method, "model": model, "num_speculative_tokens": tokens, **more}
    return ["--speculative-config", json.dumps(keys)]


def merged_in(record: Record, folder: str | Path) -> str | None:
    """The model to serve in the place of the recorded one, if this export holds one."""
    return f"{folder}/{MERGED}" if record.adapter else None


def template_arguments(record: Record, folder: str) -> list[str]:
    return ["--chat-template", f"{folder}/{CHAT_TEMPLATE}"] if record.chat_template else []


def request_cautions(record: Record) -> list[str]:
    arguments = json.dumps(record.generation.template_args)
    return [f"It was trained for requests with these chat_template_kwargs: {arguments}"] * (arguments != "{}")
