"""This user's notes of local targets. They lie outside any export, which holds only a note's random key."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from drafthead.files import write_text

KEY_BYTES = 8


class KnownTarget(BaseModel, frozen=True):
    folder: str
    files: str | None = None  # the fingerprint of its weight files when the model was last loaded
    fingerprints: list[str] = []  # those that the loaded model had


def recall(key: str | None) -> KnownTarget | None:
    """Return the note with this key. The key comes from an export, which may be anyone's."""
    if key is None or not re.fullmatch("[0-9a-f]+", key):
        return None
    try:
        return KnownTarget.model_validate_json((_notes() / f"{key}.json").read_bytes())
    except (OSError, ValidationError):
        return None


def key_of(folder: str) -> str | None:
    """Return the key of this folder's note, if there is one."""
    try:
        keys = sorted(path.stem for path in _notes().iterdir())
    except OSError:
        return None
    return next((key for key in keys if (known := recall(key)) and known.folder == folder), None)


def remember(target: KnownTarget) -> str | None:
    """Write the note, and return its key. Without a writable home there is none, and commands ask for the target."""
    with suppress(OSError):
        key = key_of(target.folder) or secrets.token_hex(KEY_BYTES)
        if recall(key) != target:
            write_text(_notes() / f"{key}.json", target.model_dump_json())
        return key
    return None


def _notes() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111, which never raises
    if not Path(state).is_absolute():  # or the notes would land in the working directory, in a folder named `~`
        raise FileNotFoundError("This user has no home.")
    return Path(state, "drafthead", "targets")
