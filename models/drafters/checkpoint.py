"""A trained drafter with the record of what it was trained for, and its folder on disk."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError, computed_field

from drafthead import __version__
from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.errors import InputError
from drafthead.files import (
    damaged,
    digest,
    read_versioned,
    staged_beside_others,
    unreadable,
    write_json,
    write_versioned,
)
from drafthead.models.device import process
from drafthead.models.drafters.base import Drafter, DrafterConfig
from drafthead.models.drafters.registry import build
from drafthead.models.files.tensors import read_tensors, write_tensors
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.fingerprint import TargetIdentity, sample
from drafthead.models.target.lora import FOLDER as ADAPTER
from drafthead.models.target.lora import Adapter
from drafthead.models.target.model import Target, load_target

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
HISTORY = "trained_on.json"  # hashes of users' prompts, which must not leave the run folder
Stored = TypeVar("Stored", bound=BaseModel)


class Drift(BaseModel, frozen=True):
    """How far joint training has moved the target, on its own replies to the validation prompts."""

    kl: float  # from the original, in nats a token
    top1_agreement: float
    tokens: int
    max_kl: float
    min_agreement: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def within_limit(self) -> bool:
        return self.kl <= self.max_kl and self.top1_agreement >= self.min_agreement

    def __str__(self) -> str:
        return (
            f"Joint training changed the target, {'within' if self.within_limit else 'BEYOND'} the recipe's limit: "
            f"top-1 agreement with the original {self.top1_agreement:.1%} (at least {self.min_agreement:.1%}) and "
            f"KL {self.kl:.4f} (at most {self.max_kl:g}), on {self.tokens:,} validation tokens."
        )


class Training(BaseModel, frozen=True):
    id: str  # one per training from scratch; also its W&B run
    settings: dict[str, Any]  # all that the weights depend on
    sources: list[str]  # their file names; none when the target wrote its own prompts
    steps: int
    best_step: int
    supervised_tokens: int  # of the documents trained on, each counted once
    # The supervised tokens of the whole training set: those that a model wrote for it, and those of the sources.
    written_tokens: int | None = None
    logged_tokens: int | None = None
    longest_sample: int | None = None  # in tokens
    validation_acceptance_length: float | None
    drift: Drift | None = None
    init: str | None = None  # the drafter that it continues: a hub id, or a folder's name


class Record(BaseModel, frozen=True):
    """Travels with the weights, into exports too."""

    drafthead_version: str = __version__
    target: TargetIdentity
    target_dtype: str = "auto"
    target_quantization: str | None = None
    adapter: str | None = None  # the fingerprint of the adapter that is merged into the target
    chat_template: str | None = None  # only when the recipe replaced the tokenizer's
    generation: GenerationSettings = GenerationSettings()
    training: Training | None  # none for someone else's drafter
    imported_from: str | None = None  # its hub id, or its folder's name

    def target_files(self, model: str | None = None) -> TargetFiles:
        """Its own target, or `model` in its place."""
        own = self.target
        if model is None and Path(own.model).is_absolute() and not Path(own.model).exists():
            raise InputError(
                f"The target {Path(own.model).name} is not in {own.model}", "Name its folder with --target."
            )
        return TargetFiles(model or own.model, own.revision if model in (None, own.model) else None)

    def read_adapter(self, folder: Path) -> Adapter | None:
        """From the folder of the drafter or export that this describes."""
        if self.adapter is None:
            return None
        place = (folder / ADAPTER).resolve()
        if not place.is_dir() or (adapter := Adapter.read(place)).fingerprint != self.adapter:
            raise unreadable(place, "it is not the adapter that this drafter was trained with")
        return adapter


@dataclass(frozen=True)
class TrainedDrafter:
    network: Drafter
    record: Record
    adapter: Adapter | None = None
    folder: Path | None = None  # that it was loaded from: its own, or an export's

    @property
    def drift(self) -> Drift | None:
        return self.record.training.drift if self.record.training else None

    @property
    def training(self) -> Training:
        """Of a drafter that drafthead trained."""
        assert self.record.training is not None
        return self.record.training

    @property
    def fingerprint(self) -> str:
        """Of matrices that every format stores unchanged, so that a drafter and its exports share it."""
        weights = self.network.named_parameters()
        return digest([sample(weight) for name, weight in weights if name.startswith(("mlp.", "blocks.", "lm."))])

    @property
    def is_plain_language_model(self) -> bool:
        """Whether it is a small model as published, which has not been trained to draft."""
        return self.record.training is None and bool(self.network.config.language_model)

    def save(self, folder: Path, history: Mapping[str, Any] | None = None) -> None:
        """Without a new `history` of the prompts that it was trained on, it takes along that of its own folder."""
        if history is None and self.folder and (self.folder / HISTORY).exists():
            history = read_versioned(self.folder / HISTORY)
        config = {"drafter": self.network.config.model_dump(), **self.record.model_dump()}
        with staged_beside_others(folder, {CONFIG, WEIGHTS, HISTORY}) as partial:
            write_json(partial / CONFIG, {"format_version": FORMAT_VERSION, **config})
            write_tensors(partial / WEIGHTS, self.network.state_dict())
            if history is not None:
                write_versioned(partial / HISTORY, history)
            if self.adapter:
                self.adapter.save(partial / ADAPTER)

    @staticmethod
    def load(folder: Path) -> "TrainedDrafter":
        stored = read_versioned(folder / CONFIG, FORMAT_VERSION)
        with _validating(folder / CONFIG):
            record = Record.model_validate(stored)
            network = build(DrafterConfig.model_validate(stored.get("drafter", {})))
        weights = read_tensors(folder / WEIGHTS)
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise damaged(folder / WEIGHTS, str(error).splitlines()[1].strip()) from None
        return TrainedDrafter(network.eval(), record, record.read_adapter(folder), folder)

    def load_target(self, model: str | None = None) -> Target:
        """Load its own target, or `model` in its place, for evaluation: in float32 on a CPU.

        Its adapter is merged only into the weights that it was made for: any other model may hold it already.
        """
        files = self.record.target_files(model)
        dtype = "float32" if process().device.type == "cpu" else self.record.target_dtype
        settings = {"model": files.facts.model, "revision": files.repository.revision, "dtype": dtype}
        settings["quantization"] = None if files.is_quantized else self.record.target_quantization
        target = load_target(TargetSettings.model_validate(settings), files)
        if self.adapter and target.merged != self.record.adapter and self.record.target.has_weights_of(target.identity):
            target = target.adapted(self.adapter)
        target.tokenizer.chat_template = self.record.chat_template or target.tokenizer.chat_template
        return target

    def attach(self, target: Target) -> str | None:
        """Get ready to draft for `target`. Refuses another model; returns a warning for a fine-tune."""
        warning = self.compare(target.identity)
        if self.record.adapter and self.record.adapter == target.merged:
            warning = None
        elif self.record.adapter or target.adapter:
            warning = (
                f"{target.identity.model} is not run with the adapter that this drafter was trained with. "
                "Unless that is merged into it, acceptance may be lower."
            )
        self.network.tie_to_target(target.embedding, target.teacher.weight).eval()
        return warning

    def compare(self, given: TargetIdentity) -> str | None:
        return self.record.target.compare(given, reads_states=not self.network.config.language_model)


def finished_settings(folder: Path) -> dict[str, Any] | None:
    """What the drafter in this folder was trained with, if there is one."""
    training = read_model(Record, folder / CONFIG).training if (folder / CONFIG).exists() else None
    return training.settings if training else None


def read_model(kind: type[Stored], path: Path) -> Stored:
    with _validating(path):
        return kind.model_validate(read_versioned(path, FORMAT_VERSION))


@contextmanager
def _validating(path: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
