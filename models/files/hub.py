"""The files of a model, in a folder or on the Hugging Face Hub, each fetched only when it is asked for."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError

from drafthead.configs.sections.base import without_secret
from drafthead.errors import InputError, first_line
from drafthead.files import read_text, unreadable_file_error, user_path

TRUST_VARIABLE = "DRAFTHEAD_TRUST_REMOTE_CODE"
# The repositories whose code the user's recipe trusts. This lasts for the whole process, as later stages open the
# target anew. Nothing that is stored ever adds to it.
_trusted: set[str] = set()


@dataclass(frozen=True)
class Repository:
    """A folder or a Hub repository that holds a model."""

    name: str  # an absolute folder, or a hub id
    revision: str | None = None

    @staticmethod
    def at(place: str | Path, revision: str | None = None) -> "Repository":
        """Return the folder of this name if there is one, and else the Hub repository."""
        path = user_path(place)
        name = without_secret(str(place))
        if path.is_dir():
            return Repository(str(path.resolve()))
        if path.exists():
            raise InputError(f"{place} is a file", "Name the folder that holds it.")
        could_be_hub_id = not name.startswith((".", "/", "~")) and name.count("/") <= 1
        if not could_be_hub_id:
            raise InputError(f"{place}: no such folder", "Give a folder or a Hugging Face id.")
        return Repository(name, revision)

    @property
    def is_local(self) -> bool:
        """Whether this is a folder, and not a Hub repository."""
        return Path(self.name).is_absolute()

    def trust(self) -> None:
        """Allow this repository's Python files to run, for the rest of the process."""
        _trusted.add(self.name)

    @property
    def trusted(self) -> bool:
        """Whether the user has asked for this repository's Python files to be run."""
        return self.name in _trusted or os.environ.get(TRUST_VARIABLE) == "1"

    @property
    def public_name(self) -> str:
        """A name that may be published: the hub id, or the folder's name without its path."""
        return Path(self.name).name if self.is_local else self.name

    def find(self, file: str) -> Path | None:
        """Return the local path of a file, after downloading it if need be, or None if there is no such file."""
        if self.is_local:
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            if self._is_known_to_lack(file):
                return None
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except EntryNotFoundError:  # The Hub lacks the file, or cannot be reached and the cache lacks it.
            return None
        except Exception as error:  # The hub and its HTTP client each raise types of their own.
            raise InputError(
                f"{self.name}: no such folder, and the Hugging Face Hub did not give it ({first_line(error)})",
                "Check the name; a gated or private model needs `hf auth login`.",
            ) from None

    def _is_known_to_lack(self, file: str) -> bool:
        """Return whether the revision is a commit, which cannot gain files, and the cache records that it lacks this.

        `hf_hub_download` would ask the Hub all the same, and without a network it would retry for a long time.
        """
        if not re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            return False
        return try_to_load_from_cache(self.name, file, revision=self.revision) is _CACHED_NO_EXIST

    def json(self, file: str) -> Any:
        """Return the content of a JSON file, or None if there is no such file."""
        path = self.find(file)
        if path is None:
            return None
        try:
            return json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise unreadable_file_error(Path(self.name, file), f"line {error.lineno}: {error.msg}") from None

    def json_object(self, file: str) -> dict[str, Any]:
        """Return the object in a JSON file, or an empty one if there is no such file."""
        content = self.json(file)
        if not isinstance(content, dict | None):
            raise unreadable_file_error(Path(self.name, file), "it holds no JSON object")
        return content or {}
