"""The files of a model, in a folder or on the Hugging Face Hub, each fetched only when it is asked for."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from drafthead.configs.sections.base import without_secret
from drafthead.errors import InputError, first_line
from drafthead.files import read_text, unreadable, user_path

TRUST_VARIABLE = "DRAFTHEAD_TRUST_REMOTE_CODE"
_trusted: set[str] = set()  # for the whole process, as later stages open the target anew; never from a stored record


@dataclass(frozen=True)
class Repository:
    name: str  # an absolute folder, or a hub id
    revision: str | None = None

    @staticmethod
    def at(place: str | Path, revision: str | None = None) -> "Repository":
        folder, text = user_path(place), without_secret(str(place))
        if folder.is_dir():
            return Repository(str(folder.resolve()))
        if folder.exists():
            raise InputError(f"{place} is a file", "Name the folder that holds it.")
        if text.startswith((".", "/", "~")) or text.count("/") > 1:
            raise InputError(f"{place}: no such folder", "Give a folder or a Hugging Face id.")
        return Repository(text, revision)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def trust(self) -> None:
        _trusted.add(self.name)

    @property
    def trusted(self) -> bool:
        """Whether the user has asked for its Python files to be run."""
        return self.name in _trusted or os.environ.get(TRUST_VARIABLE) == "1"

    @property
    def public_name(self) -> str:
        """For what may be published: a hub id, or the name of a folder without its path."""
        return Path(self.name).name if self.is_local else self.name

    def find(self, file: str) -> Path | None:
        if self.is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            found = cached_file(self.name, file, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        except Exception as error:  # the hub and its HTTP client each raise types of their own
            raise InputError(
                f"{self.name}: no such folder, and the Hugging Face Hub did not give it ({first_line(error)})",
                "Check the name; a gated or private model needs `hf auth login`.",
            ) from None
        return Path(found) if found else None

    def json(self, file: str) -> Any:
        """None if there is no such file."""
        path = self.find(file)
        try:
            return path and json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise unreadable(Path(self.name, file), f"line {error.lineno}: {error.msg}") from None

    def json_object(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        found = self.json(file)
        if not isinstance(found, dict | None):
            raise unreadable(Path(self.name, file), "it holds no JSON object")
        return found or {}
