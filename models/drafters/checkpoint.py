"""A trained drafter with the record of what it was trained for, and its folder on disk."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError, computed_field
from torch import Tensor

from drafthead import __version__
from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.errors import InputError
from drafthead.files import (
    damaged_file_error,
    digest,
    read_versioned,
    staged_beside_others,
    unreadable_file_error,
    write_versioned,
)
from drafthead.models.device import process_state
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.registry import build, parse_config
from drafthead.models.drafters.stored_weights import WEIGHTS as WEIGHTS
from drafthead.models.drafters.stored_weights import CheckpointLayout, load_weights
from drafthead.models.files.license import License
from drafthead.models.files.tensors import write_tensors
from drafthead.models.target.embed_head import TargetEmbedHead
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.fingerprint import TargetIdentity, kind_of, sample_values
from drafthead.models.target.lora import FOLDER, Adapter
from drafthead.models.target.model import Target, load_target

CONFIG = "config.json"
ADAPTER = FOLDER
HISTORY = "trained_on.json"  # hashes of users' prompts, which must not leave the run folder
FIRST_RELEASE_PREFIXES = ("mlp.", "blocks.", "lm.")  # of the only weights that the first release fingerprinted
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
        """Whether both figures are within the recipe's limits."""
        return self.kl <= self.max_kl and self.top1_agreement >= self.min_agreement

    def __str__(self) -> str:
        return (
            f"Joint training changed the target, {'within' if self.within_limit else 'BEYOND'} the recipe's limit: "
            f"top-1 agreement with the original {self.top1_agreement:.1%} (at least {self.min_agreement:.1%}) and "
            f"KL {self.kl:.4f} (at most {self.max_kl:g}), on {self.tokens:,} validation tokens."
        )


class Training(BaseModel, frozen=True):
    """How drafthead trained a drafter."""

    id: str  # one per training from scratch; also its W&B run
    settings: dict[str, Any]  # all that the weights depend on
    sources: list[str]  # their file names; none when the run made its own prompts
    steps: int
    best_step: int
    supervised_tokens: int  # of the documents trained on, each counted once
    # The supervised tokens of the whole training set: those that a model wrote for it, and those of the sources.
    written_tokens: int | None = None
    logged_tokens: int | None = None
    longest_sample: int  # in tokens
    validation_acceptance_length: float | None
    drift: Drift | None = None
    init: str | None = None  # the drafter that it continues: a hub id, or a folder's name


class Traffic(BaseModel, frozen=True):
    """What the training conversations hold that a server must be told to parse. It has none of their text."""

    tools: bool = False  # some requests offer tools
    call_sample: str | None = None  # how the chat template writes a made-up call, if it writes calls
    reasoning: bool = False  # some replies begin with reasoning
    think_tokens: bool = False  # that reasoning lies between <think> and </think>, each of which is one token
    prompt_opens_reasoning: bool = False  # a reply then begins inside it


class Record(BaseModel, frozen=True):
    """What a drafter was trained for, and how. It travels with the weights, into exports too."""

    drafthead_version: str = __version__
    target: TargetIdentity
    target_license: License | None = None  # None if it is unknown
    target_dtype: str = "auto"
    target_quantization: str | None = None
    adapter: str | None = None  # the fingerprint of the adapter that is merged into the target
    chat_template: str | None = None  # only when the recipe replaced the tokenizer's
    generation: GenerationSettings = GenerationSettings()
    traffic: Traffic = Traffic()
    training: Training | None  # none for someone else's drafter
    imported_from: str | None = None  # its hub id, or its folder's name

    @property
    def served_target(self) -> TargetIdentity:
        """The target as an export's engine holds it."""
        return self.target.as_merged() if self.adapter else self.target

    def target_settings(self, files: TargetFiles, dtype: str | None = None) -> TargetSettings:
        """Return the settings that load these files as the target was loaded for training, or in another `dtype`."""
        settings = {
            "model": files.facts.model,
            "revision": files.repository.revision,
            "dtype": dtype or self.target_dtype,
            "quantization": None if files.is_quantized else self.target_quantization,
        }
        return TargetSettings.model_validate(settings)

    def target_files(self, model: str | None = None) -> TargetFiles:
        """Return the files of the drafter's own target, or those of `model` in its place."""
        if model is not None and model != self.target.model:
            return TargetFiles(model)
        path = Path(self.target.model)
        if model is None and path.is_absolute() and not path.exists():
            raise InputError(f"The target {path.name} is not in {self.target.model}", "Name its folder with --target.")
        return TargetFiles(self.target.model, self.target.revision)

    def read_adapter(self, folder: Path) -> Adapter | None:
        """Return the target's adapter, if it has one, from the folder of the drafter or export that this describes."""
        if self.adapter is None:
            return None
        place = (folder / ADAPTER).resolve()
        if not place.is_dir():
            raise InputError(
                f"{folder} lacks the folder `{ADAPTER}`, with the adapter that this drafter's target needs",
                "Copy it whole. An export on the Hub has that folder only if it was published with --push-adapter.",
            )
        adapter = Adapter.read(place)
        if adapter.fingerprint != self.adapter:
            raise unreadable_file_error(place, "it is not the adapter that this drafter was trained with")
        return adapter


@dataclass(frozen=True)
class TrainedDrafter:
    """A drafter's network, with its record and with the adapter that its target must be served with."""

    network: Drafter
    record: Record
    adapter: Adapter | None = None
    folder: Path | None = None  # that it was loaded from: its own, or an export's

    @property
    def drift(self) -> Drift | None:
        """How far joint training moved the target, or None if the target was not trained."""
        return self.record.training.drift if self.record.training else None

    @property
    def training(self) -> Training:
        """How the drafter was trained. Only a drafter that drafthead trained has this."""
        assert self.record.training is not None
        return self.record.training

    @property
    def fingerprint(self) -> str:
        """A digest of every trained value and of the draft vocabulary, which a drafter and its exports share."""
        weights = [weight for weight in self.network.identifying_weights() if weight.any()]  # an export may add zeros
        return digest([[_checksum(weight) for weight in weights], self.network.vocabulary.tolist()])

    @property
    def fingerprints(self) -> list[str]:
        """Every fingerprint by which stored files may name this drafter: today's, and that of the first release."""
        weights = self.network.named_parameters()
        samples = [sample_values(weight) for name, weight in weights if name.startswith(FIRST_RELEASE_PREFIXES)]
        return [self.fingerprint, digest(samples)] if samples else [self.fingerprint]

    @property
    def is_plain_language_model(self) -> bool:
        """Whether it is a small model as published, which has not been trained to draft."""
        return self.record.training is None and self.network.config.spec.starts_from_language_model

    def save(self, folder: Path, history: Mapping[str, Any] | None = None) -> None:
        """Write the drafter's folder. Without a new `history` of its training prompts, the old one is copied."""
        if history is None and self.folder and (self.folder / HISTORY).exists():
            history = read_versioned(self.folder / HISTORY)
        with staged_beside_others(folder, {CONFIG, WEIGHTS, HISTORY}) as partial:
            write_versioned(partial / CONFIG, stored_config(self.network, self.record))
            write_tensors(partial / WEIGHTS, self.network.state_dict())
            if history is not None:
                write_versioned(partial / HISTORY, history)
            if self.adapter:
                self.adapter.save(partial / ADAPTER)

    @staticmethod
    def load(folder: Path) -> "TrainedDrafter":
        """Read a folder that `save` wrote, or a checkpoint of a training."""
        stored = read_versioned(folder / CONFIG)
        with _validating(folder / CONFIG):
            record = Record.model_validate(stored)
            network = build(parse_config(stored.get("drafter", {})))
            layout = CheckpointLayout.model_validate(stored["checkpoint"]) if "checkpoint" in stored else None
        load_weights(network, folder, layout)
        return TrainedDrafter(network.eval(), record, record.read_adapter(folder), folder)

    def load_target(self, model: str | None = None) -> Target:
        """Load the drafter's own target, or `model` in its place, for evaluation: in float32 on a CPU.

        The drafter's adapter is merged only into the weights that it was made for: any other model may hold it already.
        """
        files = self.record.target_files(model)
        dtype = "float32" if process_state().device.type == "cpu" else None
        target = load_target(self.record.target_settings(files, dtype), files)
        if self.adapter and target.merged != self.record.adapter and self.record.target.has_weights_of(target.identity):
            target = target.adapted(self.adapter)
        target.tokenizer.chat_template = self.record.chat_template or target.tokenizer.chat_template
        return target

    def attach(self, target: TargetEmbedHead) -> str | None:
        """Get ready to draft for `target`. Refuse another model than its own, and return a warning for a fine-tune."""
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

    def compare(self, target: TargetIdentity) -> str | None:
        """Refuse a target that the drafter cannot draft for, and return a warning if it is not exactly its own."""
        own = self.record.target.fingerprint
        if own and target.fingerprint and kind_of(own) != "loaded" and kind_of(target.fingerprint) == "loaded":
            # It was trained through a server, so it knows its target by the files alone.
            files = TargetFiles(target.model, target.revision)
            target = target.model_copy(update={"fingerprint": files.fingerprint})
        return self.record.target.compare(target, reads_states=self.network.config.reads_hidden_states)


def stored_config(network: Drafter, record: Record, layout: CheckpointLayout | None = None) -> dict[str, Any]:
    """Return the contents of a drafter's `config.json`. Only a checkpoint has a `layout`."""
    config = {"drafter": network.config.model_dump(), **record.model_dump()}
    return config | {"checkpoint": layout.model_dump()} if layout else config


def finished_settings(folder: Path) -> dict[str, Any] | None:
    """Return the settings that the drafter in this folder was trained with, or None if there is none."""
    if not (folder / CONFIG).exists():
        return None
    training = read_model(Record, folder / CONFIG).training
    return training.settings if training else None


def read_model(model_class: type[Stored], path: Path) -> Stored:
    """Read a versioned JSON file as this pydantic model, and report a file that does not fit as damaged."""
    with _validating(path):
        return model_class.model_validate(read_versioned(path))


def _checksum(weight: Tensor) -> int:
    """Return a checksum of all of a weight's values, rounded so that a copy in bfloat16 has the same."""
    rounded = weight.detach().to(torch.bfloat16).cpu().contiguous()
    return zlib.crc32(rounded.view(torch.int16).numpy().data)


@contextmanager
def _validating(path: Path) -> Iterator[None]:
    """Turn a validation error into the error for a damaged file."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise damaged_file_error(path, f"{key}: {problem['msg']}") from None
