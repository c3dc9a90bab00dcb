"""Prepared data on disk: a folder of shards, with a manifest of the settings that they were made with.

A shard such as `train-00003` is up to four files.

    .safetensors            its documents' token ids, end to end
    .features.safetensors   the target's hidden states, if they are cached, or a link to them in `data.folder`
    .json                   its counts. This file is written last, and marks the shard as done
    .replies.jsonl          a server's replies, if the first release began the shard and did not finish it
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from drafthead.data.chat.conversation import Conversation
from drafthead.data.regenerate.local import Reply
from drafthead.data.regenerate.turns import SERVER_REFUSED, Dialogue, count_unusable
from drafthead.data.skipped import Skipped
from drafthead.errors import first_line
from drafthead.files import damaged_file_error, read_versioned, write_text, write_versioned
from drafthead.models.batch import Document, Features
from drafthead.models.files.tensors import is_intact, open_tensors, read_tensors, write_cache_in_parts, write_tensors
from drafthead.models.target.embed_head import RECORD_FILE, TENSORS_FILE

Settings = dict[str, Any]  # all that a stage's result depends on, by dotted key
SPEEDS_FILE = "speeds.json"
# The parsed sources, which `splits.source_cache` replaces or deletes. They are never set aside with the data.
SOURCE_CACHE_FILE = "source_cache.arrow"
SOURCE_RECORD_FILE = "source_cache.json"
_SHARD_FILE = re.compile(r"(train|validation)-\d{5,}\.(json|safetensors|features\.safetensors|replies\.jsonl)")


class Counts(BaseModel, frozen=True):
    """How much data some shards hold, and what was left out of them. Counts can be added."""

    samples: int = 0  # conversations
    tokens: int = 0
    supervised_tokens: int = 0
    # The supervised tokens by their origin. Both are None if the first release stored any of the shards.
    written_tokens: int | None = 0  # regenerated, by the target or by the server's model
    logged_tokens: int | None = 0  # kept as the sources give them
    cut_replies: int = 0
    lost_to_length: float = 0.0  # conversations, each by the share of its turns that did not fit
    skipped: dict[str, int] = {}  # by reason
    skipped_at: dict[str, list[str]] = {}  # the first files and lines of each reason
    dropped_media: dict[str, int] = {}  # by kind, in all usable rows of the sources

    @staticmethod
    def of(left_out: Skipped, **numbers: float | None) -> "Counts":
        """Return the counts with these skipped conversations, and with these values for the other fields."""
        omissions = {"skipped": left_out.counts, "skipped_at": left_out.places, "dropped_media": left_out.media}
        return Counts.model_validate(numbers | omissions)

    @property
    def has_refusals(self) -> bool:
        """Whether a server refused any turn, or gave it an empty reply."""
        return any(reason.endswith(SERVER_REFUSED) for reason in self.skipped)

    @property
    def left_out(self) -> Skipped:
        """The skipped conversations with their places, in the form that can be added and printed."""
        return Skipped(Counter(self.skipped), self.skipped_at, Counter(self.dropped_media))

    def __add__(self, other: "Counts") -> "Counts":
        sums = {}
        for name, value in self.model_dump(exclude={"skipped", "skipped_at", "dropped_media"}).items():
            other_value = getattr(other, name)
            sums[name] = None if value is None or other_value is None else value + other_value
        return Counts.of(self.left_out + other.left_out, **sums)


@dataclass(frozen=True)
class Shard:
    """The files of one batch of conversations, which one rank writes whole."""

    stem: Path  # their path without a suffix
    features_folder: Path | None = None  # where its hidden states lie, if not beside the others

    @property
    def tokens_file(self) -> Path:
        """The file of its documents."""
        return self._with_suffix("safetensors")

    @property
    def features_file(self) -> Path:
        """The file of its cached hidden states."""
        path = self._with_suffix("features.safetensors")
        return self.features_folder / path.name if self.features_folder else path

    @property
    def counts_file(self) -> Path:
        """The file of its counts, which marks it as done."""
        return self._with_suffix("json")

    @property
    def journal(self) -> Path:
        """The file in which the first release kept a server's replies until the shard was written."""
        return self._with_suffix("replies.jsonl")

    @property
    def done(self) -> bool:
        """Whether the shard has been written whole."""
        return self.counts_file.exists()

    @property
    def may_gain_replies(self) -> bool:
        """Whether the shard is done but for refused turns. The first release did not keep the others to go on from."""
        if not self.done:
            return False
        counts = self.counts()
        return counts.has_refusals and counts.written_tokens is not None

    def write(self, dialogues: Sequence[Dialogue]) -> None:
        """Store the dialogues' documents in place of any earlier ones, with their hidden states if all have them."""
        documents: list[Document] = []
        features: list[Features] = []
        prompt_keys: list[int] = []
        for dialogue in dialogues:
            documents += dialogue.documents
            features += [states for states in dialogue.features if states is not None]
            prompt_keys += dialogue.conversation.prompt_keys
        empty = torch.zeros(0, dtype=torch.bool)  # `cat` needs a tensor, and a shard may have no document
        tensors = {
            "tokens": torch.cat([empty, *(document.tokens for document in documents)]).int(),
            "supervised": torch.cat([empty, *(document.supervised for document in documents)]),
            "lengths": torch.tensor([len(document) for document in documents], dtype=torch.int64),
            "prompt_keys": torch.tensor(prompt_keys),
        }
        counts = _count(dialogues, supervised=tensors["supervised"])

        self.counts_file.unlink(missing_ok=True)  # it is not done again until all of it is replaced
        write_tensors(self.tokens_file, tensors)
        self.features_file.unlink(missing_ok=True)
        if features and len(features) == len(documents):
            self.write_features(features)
        write_versioned(self.counts_file, counts.model_dump())
        self.journal.unlink(missing_ok=True)

    def reopen_if_refused(self) -> None:
        """Mark the shard as not done if a server refused any turn, so that the next run asks for those again.

        The store still holds every reply that the server gave.
        """
        if self.done and self.counts().has_refusals:
            self.counts_file.unlink()

    def counts(self) -> Counts:
        """Read the counts of a shard that is done."""
        absent_in_first_release = {"written_tokens": None, "logged_tokens": None}
        try:
            return Counts.model_validate(absent_in_first_release | read_versioned(self.counts_file))
        except ValidationError as error:
            raise damaged_file_error(self.counts_file, first_line(error)) from None

    def documents(self) -> list[Document]:
        """Read all documents of the shard."""
        stored = read_tensors(self.tokens_file)
        lengths = stored["lengths"].tolist()
        all_tokens = stored["tokens"].long().split(lengths)
        all_supervised = stored["supervised"].split(lengths)
        return [Document(tokens, supervised) for tokens, supervised in zip(all_tokens, all_supervised, strict=True)]

    def document(self, positions: slice) -> Document:
        """Read only the document at these positions among the shard's tokens."""
        with open_tensors(self.tokens_file) as file:
            tokens = file.get_slice("tokens")[positions].long()
            supervised = file.get_slice("supervised")[positions].clone()
        return Document(tokens, supervised)

    def lengths(self) -> Tensor:
        """Read the number of tokens in each document."""
        return read_tensors(self.tokens_file)["lengths"].clone()

    def prompt_keys(self) -> list[int]:
        """Read the hashes of the prompts that the shard's conversations ask."""
        return read_tensors(self.tokens_file)["prompt_keys"].tolist()

    def feature_rows(self) -> int:
        """Return the number of rows of hidden states that the shard has. A document's last token has none."""
        return int((self.lengths() - 1).sum())

    def has_features(self, taps: Sequence[int]) -> bool:
        """Return whether the shard's hidden states are cached, at least at these layers."""
        if not self.features_file.exists():
            return False
        with open_tensors(self.features_file) as file:
            return {_tap_name(layer) for layer in taps} <= set(file.keys())

    def has_damaged_features(self) -> bool:
        """Return whether the shard has a file of hidden states that is corrupt, or that belongs to other documents."""
        if not self.features_file.exists():
            return False
        if not is_intact(self.features_file):
            return True
        num_rows = self.feature_rows()
        with open_tensors(self.features_file) as file:
            names = file.keys()
            return "final" not in names or any(file.get_slice(name).get_shape()[:1] != [num_rows] for name in names)

    def write_features(self, parts: Iterable[Features]) -> None:
        """Store the hidden states of all the shard's rows, which come in order and need not fit in memory together."""
        if self.features_file.is_symlink():  # other runs read the file behind it
            self.features_file.unlink()
        write_cache_in_parts(self.features_file, self.feature_rows(), map(_by_stored_name, parts))

    def features(self, rows: slice, taps: Sequence[int]) -> Features:
        """Read these rows of the cached hidden states: the final ones, and those at these layers."""
        with open_tensors(self.features_file) as file:
            final = file.get_slice("final")[rows]
            tapped = {layer: file.get_slice(_tap_name(layer))[rows] for layer in taps}
        return Features(final, tapped)

    def _with_suffix(self, suffix: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{suffix}")


@dataclass(frozen=True)
class StoredDocument:
    """A document, with its place in the shard that holds it."""

    document: Document
    shard: Shard
    rows: slice  # of the shard's hidden states


class DataFolder:
    """The `data` folder of a run, or one that was set aside."""

    SPLITS = ("train", "validation")

    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "manifest.json"
        self.held_out = root / "held_out.jsonl"
        self.validation = root / "validation.jsonl"
        self.written_prompts = root / "prompts.jsonl"
        self.speeds = root / SPEEDS_FILE
        self.origin = root / "origin.json"

    def settings(self) -> Settings | None:
        """Return the settings that the data here was made with, or None if there is no data."""
        if not self.manifest.exists():
            return None
        settings = read_versioned(self.manifest).get("settings")
        if not isinstance(settings, dict):
            raise damaged_file_error(self.manifest, "it has no settings")
        return settings

    def day(self) -> datetime | None:
        """Return the day on which data was first made here, if any was. Some chat templates print the date."""
        if not self.manifest.exists():
            return None
        try:
            return datetime.fromisoformat(read_versioned(self.manifest)["day"])
        except (KeyError, TypeError, ValueError):
            raise damaged_file_error(self.manifest, "it has no valid day") from None

    def begin(self, settings: Settings, day: datetime) -> None:
        """Write the manifest for data with these settings, whose prompts are rendered for this day."""
        write_versioned(self.manifest, {"day": day.date().isoformat(), "settings": settings})

    def files(self) -> list[Path]:
        """Return the files that the data stage has written here, but for the manifest and the parsed sources."""
        return sorted(path for path in self.root.glob("*") if self._is_stage_file(path.name) and path.exists())

    def leftovers(self) -> list[Path]:
        """Return the temporary files that killed writes have left here."""
        paths = list(self.root.glob(".tmp??????"))  # safetensors has temporary names of its own
        other_names = (self.manifest.name, self.origin.name, SOURCE_CACHE_FILE, SOURCE_RECORD_FILE)
        for path in self.root.glob(".*.partial"):
            final_name = path.name.removeprefix(".").removesuffix(".partial")
            if self._is_stage_file(final_name) or final_name in other_names:
                paths.append(path)
        return paths

    def cached_bytes(self) -> int:
        """Return the size of the files here that can be computed again."""
        return sum(path.stat().st_size for path in self.files() if is_cache(path))

    def shard(self, split: str, index: int) -> Shard:
        """Return the shard with this number in the split `train` or `validation`, whether or not it exists."""
        return Shard(self.root / f"{split}-{index:05d}")

    def shards(self, split: str) -> list[Shard]:
        """Return the shards of the split `train` or `validation` that are done, in order."""
        return [Shard(path.with_suffix("")) for path in self.files() if path.match(f"{split}-*.json")]

    def all_shards(self) -> list[Shard]:
        """Return the shards of both splits that are done."""
        return list(chain.from_iterable(map(self.shards, self.SPLITS)))

    def counts(self, split: str) -> Counts:
        """Return the sum of the counts of a split's shards."""
        return sum((shard.counts() for shard in self.shards(split)), Counts())

    def _is_stage_file(self, name: str) -> bool:
        prompt_files = (self.held_out.name, self.validation.name, self.written_prompts.name)
        return bool(_SHARD_FILE.fullmatch(name)) or name in (*prompt_files, RECORD_FILE, TENSORS_FILE, SPEEDS_FILE)


def is_cache(path: Path) -> bool:
    """Return whether this file of a data folder can be computed again, with no reply lost."""
    return path.name.endswith(("features.safetensors", TENSORS_FILE, RECORD_FILE, SPEEDS_FILE))


def replies_in(shard: Shard, stop_tokens: frozenset[int]) -> Iterator[tuple[list[int], Reply]]:
    """Yield each supervised answer of a shard, with the tokens that come before it."""
    for document in shard.documents():
        tokens = document.tokens.tolist()
        is_reply, lengths = document.supervised.unique_consecutive(return_counts=True)
        for stop, length in zip(lengths.cumsum(0)[is_reply].tolist(), lengths[is_reply].tolist(), strict=True):
            reply = tokens[stop - length : stop]
            yield tokens[: stop - length], Reply(reply, finished=reply[-1] in stop_tokens, features=None)


def write_prompts_file(path: Path, conversations: Sequence[Conversation]) -> None:
    """Write the conversations' prompts as JSON lines, which any command can read as a source."""
    lines = [json.dumps(conversation.as_prompt_record(), ensure_ascii=False) + "\n" for conversation in conversations]
    write_text(path, "".join(lines))


def _count(dialogues: Sequence[Dialogue], supervised: Tensor) -> Counts:
    """Return the counts of a shard, given the mask of the supervised tokens in all its documents."""
    supervised_tokens = int(supervised.sum())
    logged_tokens = sum(dialogue.logged_tokens for dialogue in dialogues)
    return Counts.of(
        count_unusable(dialogues),
        samples=sum(bool(dialogue.documents) for dialogue in dialogues),
        tokens=len(supervised),
        supervised_tokens=supervised_tokens,
        written_tokens=supervised_tokens - logged_tokens,
        logged_tokens=logged_tokens,
        cut_replies=sum(dialogue.cut_replies for dialogue in dialogues),
        lost_to_length=sum(dialogue.lost_to_length for dialogue in dialogues),
    )


def _tap_name(layer: int) -> str:
    return f"tap.{layer}"


def _by_stored_name(features: Features) -> dict[str, Tensor]:
    return {"final": features.final} | {_tap_name(layer): states for layer, states in features.taps.items()}
