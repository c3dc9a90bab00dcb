"""Prepared data on disk: shards of token ids, each beside an optional file of its features."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from drafthead.data.chat.conversation import Conversation
from drafthead.data.regenerate.turns import SERVER_REFUSED, Dialogue, unusable
from drafthead.data.skipped import Skipped
from drafthead.errors import first_line
from drafthead.files import damaged, read_versioned, write_text, write_versioned
from drafthead.models.batch import Document, Features
from drafthead.models.files.tensors import open_tensors, read_tensors, write_cache_in_parts, write_tensors
from drafthead.models.target.embed_head import RECORD, TENSORS

SPEEDS = "speeds.json"
Settings = dict[str, Any]  # all that a stage's result depends on, by dotted key
_SHARD_FILE = re.compile(r"(train|validation)-\d{5,}\.(json|safetensors|features\.safetensors|replies\.jsonl)")


class Counts(BaseModel, frozen=True):
    samples: int = 0  # conversations
    tokens: int = 0
    supervised_tokens: int = 0
    # The supervised tokens by their origin. Both are None if a shard was stored without these counts.
    written_tokens: int | None = 0  # regenerated, by the target or by the server's model
    logged_tokens: int | None = 0  # kept as the sources give them
    cut_replies: int = 0
    lost_to_length: float = 0.0  # conversations, each by the share of its turns that did not fit
    skipped: dict[str, int] = {}  # by reason
    skipped_at: dict[str, list[str]] = {}  # the first files and lines of each

    @staticmethod
    def of(left_out: Skipped, **numbers: float | None) -> "Counts":
        return Counts.model_validate(numbers | {"skipped": left_out.counts, "skipped_at": left_out.places})

    @property
    def has_refusals(self) -> bool:
        """Whether a server refused any turn, or gave it an empty reply."""
        return any(reason.endswith(SERVER_REFUSED) for reason in self.skipped)

    @property
    def left_out(self) -> Skipped:
        return Skipped(Counter(self.skipped), self.skipped_at)

    def __add__(self, other: "Counts") -> "Counts":
        pairs = {name: (value, getattr(other, name)) for name, value in self if not isinstance(value, dict)}
        sums = {name: None if None in pair else sum(pair) for name, pair in pairs.items()}
        return Counts.of(self.left_out + other.left_out, **sums)


@dataclass(frozen=True)
class Shard:
    stem: Path

    @property
    def done(self) -> bool:
        return self._file("json").exists()

    @property
    def journal(self) -> Path:
        """A server's replies, until the shard is written."""
        return self._file("replies.jsonl")

    @property
    def features_file(self) -> Path:
        return self._file("features.safetensors")

    @property
    def may_gain_replies(self) -> bool:
        """Whether it is done but for refused turns, and its journal still holds the other replies."""
        return self.done and self.journal.exists() and self.counts().has_refusals

    def write(self, dialogues: Sequence[Dialogue]) -> None:
        documents = [document for dialogue in dialogues for document in dialogue.documents]
        keys = [key for dialogue in dialogues for key in dialogue.conversation.prompt_keys]
        nothing = torch.zeros(0, dtype=torch.bool)  # `cat` needs something, and a shard may be empty
        tokens = torch.cat([nothing, *(document.tokens for document in documents)]).int()
        supervised = torch.cat([nothing, *(document.supervised for document in documents)])
        lengths = torch.tensor([len(document) for document in documents], dtype=torch.int64)
        self._file("json").unlink(missing_ok=True)  # it is not done again until all of it is replaced
        write_tensors(
            self._file("safetensors"),
            {"tokens": tokens, "supervised": supervised, "lengths": lengths, "prompt_keys": torch.tensor(keys)},
        )
        features = [part for dialogue in dialogues for part in dialogue.features if part is not None]
        self._file("features.safetensors").unlink(missing_ok=True)
        if features and len(features) == len(documents):
            self.write_features(features)
        logged_tokens = sum(dialogue.logged_tokens for dialogue in dialogues)
        counts = Counts.of(
            unusable(dialogues),
            samples=sum(bool(dialogue.documents) for dialogue in dialogues),
            tokens=len(tokens),
            supervised_tokens=int(supervised.sum()),
            written_tokens=int(supervised.sum()) - logged_tokens,
            logged_tokens=logged_tokens,
            cut_replies=sum(dialogue.cut_replies for dialogue in dialogues),
            lost_to_length=sum(dialogue.lost_to_length for dialogue in dialogues),
        )
        write_versioned(self._file("json"), counts.model_dump())
        if not counts.has_refusals:
            self.journal.unlink(missing_ok=True)

    def reopen_if_refused(self) -> None:
        """So that a mended server is asked again. The journal still holds all that it has answered."""
        if self.done and self.counts().has_refusals:
            self._file("json").unlink()

    def counts(self) -> Counts:
        unknown = {"written_tokens": None, "logged_tokens": None}
        try:
            return Counts.model_validate(unknown | read_versioned(self._file("json")))
        except ValidationError as error:
            raise damaged(self._file("json"), first_line(error)) from None

    def documents(self) -> list[Document]:
        stored = read_tensors(self._file("safetensors"))
        lengths = stored["lengths"].tolist()
        return list(map(Document, stored["tokens"].long().split(lengths), stored["supervised"].split(lengths)))

    def document(self, tokens: slice) -> Document:
        with open_tensors(self._file("safetensors")) as file:
            return Document(file.get_slice("tokens")[tokens].long(), file.get_slice("supervised")[tokens].clone())

    def lengths(self) -> Tensor:
        return read_tensors(self._file("safetensors"))["lengths"].clone()

    def feature_rows(self) -> int:
        """Return the number of rows in its cache. A document's last token has none."""
        return int((self.lengths() - 1).sum())

    def prompt_keys(self) -> list[int]:
        return read_tensors(self._file("safetensors"))["prompt_keys"].tolist()

    def has_features(self, taps: Sequence[int]) -> bool:
        if not self.features_file.exists():
            return False
        with open_tensors(self.features_file) as file:
            return {f"tap.{layer}" for layer in taps} <= set(file.keys())

    def write_features(self, parts: Iterable[Features]) -> None:
        """Store the features of all the shard's rows, which come in order. They need not fit in memory together."""
        named = ({"final": part.final} | {f"tap.{i}": state for i, state in part.taps.items()} for part in parts)
        write_cache_in_parts(self.features_file, self.feature_rows(), named)

    def features(self, rows: slice, taps: Sequence[int]) -> Features:
        with open_tensors(self.features_file) as file:
            return Features(file.get_slice("final")[rows], {i: file.get_slice(f"tap.{i}")[rows] for i in taps})

    def _file(self, suffix: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{suffix}")


@dataclass(frozen=True)
class StoredDocument:
    """A document, with its place in the shard that holds it."""

    document: Document
    shard: Shard
    rows: slice  # of the shard's hidden states


class DataFolder:
    PARTS = "train", "validation"

    def __init__(self, root: Path) -> None:
        self.root = root
        self.manifest = root / "manifest.json"
        self.held_out = root / "held_out.jsonl"
        self.validation = root / "validation.jsonl"
        self.written_prompts = root / "prompts.jsonl"
        self.speeds = root / SPEEDS

    def settings(self) -> dict[str, Any] | None:
        """What the data here was made from, if there is any."""
        if not self.manifest.exists():
            return None
        settings = read_versioned(self.manifest).get("settings")
        if not isinstance(settings, dict):
            raise damaged(self.manifest, "it has no settings")
        return settings

    def day(self) -> datetime:
        """That on which data was first made here, for templates that print the date."""
        stored = read_versioned(self.manifest).get("day") if self.manifest.exists() else None
        try:
            return datetime.fromisoformat(stored or date.today().isoformat())
        except (TypeError, ValueError):
            raise damaged(self.manifest, "its day is no date") from None

    def begin(self, settings: dict[str, Any]) -> None:
        day = self.day().date().isoformat()
        write_versioned(self.manifest, {"day": day, "settings": settings})

    def files(self) -> list[Path]:
        """All that the data stage writes here beside the manifest. Any other file is the user's."""
        return sorted(path for path in self.root.glob("*") if self._is_own(path.name) and path.exists())

    def leftovers(self) -> list[Path]:
        """Of writes that were killed. safetensors has temporary names of its own."""
        names = {path: path.name[1:].removesuffix(".partial") for path in self.root.glob(".*.partial")}
        partial = [path for path, name in names.items() if self._is_own(name) or name == self.manifest.name]
        return [*self.root.glob(".tmp??????"), *partial]

    def cached_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files() if is_cache(path))

    def shard(self, part: str, index: int) -> Shard:
        return Shard(self.root / f"{part}-{index:05d}")

    def counts(self, part: str) -> Counts:
        return sum((shard.counts() for shard in self.shards(part)), Counts())

    def shards(self, part: str) -> list[Shard]:
        return [Shard(path.with_suffix("")) for path in self.files() if path.match(f"{part}-*.json")]

    def _is_own(self, name: str) -> bool:
        prompts = self.held_out.name, self.validation.name, self.written_prompts.name
        return bool(_SHARD_FILE.fullmatch(name)) or name in (*prompts, RECORD, TENSORS, SPEEDS)


def is_cache(path: Path) -> bool:
    return path.name.endswith(("features.safetensors", TENSORS, RECORD, SPEEDS))


def write_prompts_file(path: Path, conversations: Sequence[Conversation]) -> None:
    records = (found.as_prompt_record() for found in conversations)
    write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
