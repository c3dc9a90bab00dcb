"""How an export is served."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from drafthead.export.manifest import MANIFEST
from drafthead.export.provenance.local_paths import public_name, public_place
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter

CHAT_TEMPLATE = "chat_template.jinja"
MERGED = "target"  # the folder, in an export, of the target with its adapter merged in
VOLUME = "/models"  # where a pod finds the drafter, and any target that it does not download
LEVELS = ("none", "minimal", "low", "medium", "high")  # of reasoning, the one usual template argument that is text


@dataclass(frozen=True)
class Places:
    """Where a command finds its files."""

    export: str
    target: str  # a folder, or a Hub id
    work: str  # for what Neuron downloads and compiles: outside the export, which is replaced whole
    served_name: str  # by which requests name the target

    @staticmethod
    def on_this_machine(record: Record, export: Path) -> "Places":
        return Places(str(export), record.target.model, f"{export}-work", record.target.model)

    @staticmethod
    def on_the_card(drafter: TrainedDrafter) -> "Places":
        """Return places as seen from the export's folder, wherever that lies."""
        model = drafter.record.target.model
        return Places(".", public_place(model), f"../drafter-{drafter.fingerprint[:8]}-work", public_name(model))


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
    container_name: str = "server"
    port: int = 8000
    health_path: str = "/health"
    notes: list[str] = field(default_factory=list)  # sentences for the card's section on Kubernetes


@dataclass(frozen=True)
class AcceptanceCounters:
    """The two Prometheus counters whose ratio gives a running server's acceptance length."""

    tokens: str
    rounds: str
    counts_only_drafts: bool = True  # `tokens` leaves out the target's own token of each round, so 1 must be added
    notes: list[str] = field(default_factory=list)  # sentences for the card's section on the alert


@dataclass(frozen=True)
class Launch:
    command: str
    baseline_command: str  # serves the target without the drafter
    engine_versions: str
    cautions: list[str]
    deployment: Deployment | None  # for the modes that `vllm serve` offers
    counts_drafts: bool = True  # whether vLLM's spec_decode counters move
    other_commands: dict[str, str] = field(default_factory=dict)  # by their captions
    counters: AcceptanceCounters | None = None  # None if the server counts nothing to alert on


def speculative_config(method: str, model: str, tokens: int, **more: object) -> list[str]:
    keys = {"method": method, "model": model, "num_speculative_tokens": tokens, **more}
    return ["--speculative-config", json.dumps(keys)]


def merged_in(record: Record, folder: str | Path) -> str | None:
    """The model to serve in the place of the recorded one, if this export holds one."""
    return f"{folder}/{MERGED}" if record.adapter else None


def unspeculated(drafter: TrainedDrafter) -> Record:
    """Return the record of what would be served without the drafter, whose joint training made its own adapter."""
    return drafter.record.model_copy(update={"adapter": None}) if drafter.drift else drafter.record


def template_arguments(record: Record, folder: str) -> list[str]:
    return ["--chat-template", f"{folder}/{CHAT_TEMPLATE}"] if record.chat_template else []


def request_cautions(record: Record) -> list[str]:
    """Name the template's arguments that requests must repeat. This goes on the card, so it quotes no text."""
    arguments = record.generation.template_args
    shown = {name: own if is_switch(own) else "..." for name, own in arguments.items()}
    source = "" if shown == arguments else f", given in full in {MANIFEST}"
    caution = f"It was trained for requests with these chat_template_kwargs{source}: {json.dumps(shown)}"
    return [caution] if arguments else []


def is_switch(argument: object) -> bool:
    """Return whether a template's argument chooses a behaviour, and so holds nothing of the user's."""
    if isinstance(argument, str):
        return argument in LEVELS
    return argument is None or isinstance(argument, bool)
