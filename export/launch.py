"""How an export is served."""

import json
from dataclasses import dataclass, field
from typing import Literal

from drafthead.models.trained import Record

CHAT_TEMPLATE = "chat_template.jinja"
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
    without_server: str | None = None  # a second command, where there is one


def speculative_config(method: str, model: str, tokens: int, **more: object) -> list[str]:
    keys = {"method": method, "model": model, "num_speculative_tokens": tokens, **more}
    return ["--speculative-config", json.dumps(keys)]


def template_arguments(record: Record, folder: str) -> list[str]:
    return ["--chat-template", f"{folder}/{CHAT_TEMPLATE}"] if record.chat_template else []


def request_cautions(record: Record) -> list[str]:
    arguments = json.dumps(record.generation.template_args)
    return [f"It was trained for requests with these chat_template_kwargs: {arguments}"] * (arguments != "{}")
