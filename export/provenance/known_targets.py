"""This user's notes of where local targets lie.

An export may be published, so it holds no path. It holds the random key of a note, and the note stays in the user's
state folder.
"""

import os
import re
import secrets
from pathlib import Path

from pydantic import BaseModel, ValidationError

from drafthead.files import write_text

_KEY_BYTES = 8


class TargetNote(BaseModel, frozen=True):
    """Where a local target lies, and which weights it had when it was last loaded."""

    folder: str
    files: str | None = None  # the fingerprint of its weight files at that time
    fingerprints: list[str] = []  # those of the loaded model


def read_note(key: str | None) -> TargetNote | None:
    """Return the note with this key, if there is one. The key comes from an export, which may be anyone's."""
    if key is None or not re.fullmatch("[0-9a-f]+", key):
        return None
    try:
        return TargetNote.model_validate_json((_notes_folder() / f"{key}.json").read_bytes())
    except (OSError, ValidationError):
        return None


def find_key(folder: str) -> str | None:
    """Return the key of the note about a target's folder, if there is one."""
    try:
        keys = sorted(path.stem for path in _notes_folder().iterdir())
    except OSError:
        return None
    for key in keys:
        note = read_note(key)
        if note and note.folder == folder:
            return key
    return None


def write_note(note: TargetNote) -> str | None:
    """Store a note, and return its key. Without a writable home there is none, and commands ask for the target."""
    key = find_key(note.folder) or secrets.token_hex(_KEY_BYTES)
    try:
        if read_note(key) != note:
            write_text(_notes_folder() / f"{key}.json", note.model_dump_json())
    except OSError:
        return None
    return key


def _notes_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111, which never raises
    if not Path(state).is_absolute():  # or the notes would land in the working directory, in a folder named `~`
        raise FileNotFoundError("This user has no home.")
    return Path(state, "drafthead", "targets")
