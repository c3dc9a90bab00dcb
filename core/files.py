"""Read text files as users save them, and store files so that they appear whole or not at all."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from drafthead.damage import GET_IT_AGAIN, cure_for
from drafthead.errors import InputError

# The `format_version` of every JSON file that drafthead stores.
FORMAT_VERSION = 1


def user_path(name: str | Path) -> Path:
    """Return a path as a shell reads it: `~name` is a home folder if there is such a user, and else a plain name."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111, as pathlib's raises for an unknown user
    try:
        path.stat()
    except ValueError as error:
        raise InputError(f"{str(name)!r} is not a path ({error})", "In YAML, put a path in single quotes.") from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{name}: its links form a loop", "Fix the link, or name another path.") from None
    return path


def open_bytes(path: Path) -> BinaryIO:
    """Open a file for reading, and turn a failure into an `InputError`."""
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file", f"Check the path, as seen from {Path.cwd()}.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}", "Name a file that you may read.") from None


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Return a file's text. It may be UTF-8, -16 or -32, with or without a byte-order mark, with any line ending."""
    with open_bytes(path) as file:
        raw = file.read(-1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(raw) > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes:,} bytes", "Check that it is the file you meant.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text", "Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def digest(value: object) -> str:
    """Return a short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder, which replaces `path` if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    previous = path.with_name(f".{path.name}.previous")
    remove(partial)
    _restore_if_missing(path, previous)  # after a kill between the two renames below
    try:
        yield partial
        _flush_to_disk(partial)
        if partial.is_dir() and path.is_dir():  # a rename cannot replace a folder that has files
            remove(previous)
            path.rename(previous)
        partial.replace(path)
        remove(previous)
    except OSError as error:
        error.filename = error.filename or str(path)  # a failed write names no file
        raise
    finally:
        _restore_if_missing(path, previous)
        remove(partial)


@contextmanager
def staged_beside_others(folder: Path, replaced_files: Collection[str]) -> Iterator[Path]:
    """Stage a folder in which the user may keep files too. Only `replaced_files`, by relative path, are dropped."""

    def names_to_leave_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(folder).as_posix() in replaced_files]

    with staged(folder) as partial:
        if folder.is_dir():
            shutil.copytree(folder, partial, symlinks=True, ignore=names_to_leave_out)
        yield partial


def _flush_to_disk(path: Path) -> None:
    """Flush a file, or each file under a folder."""
    for file in [path, *path.rglob("*")]:
        if file.is_file() and not file.is_symlink() and os.access(file, os.W_OK):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())


def _restore_if_missing(path: Path, previous: Path) -> None:
    if previous.exists() and not path.exists():
        previous.rename(path)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists. A link's destination is left alone."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_writable(folder: Path) -> None:
    """Make a folder and try to write in it, so as to fail before the work whose result it is to hold."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file, whole or not at all."""
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    """Write an indented JSON file, whole or not at all."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_versioned(path: Path, value: Mapping[str, Any]) -> None:
    """Write a JSON file that begins with its `format_version`."""
    write_json(path, {"format_version": FORMAT_VERSION, **value})


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a JSON file that drafthead wrote, and refuse one that is damaged or of another format version."""
    try:
        with open_bytes(path) as file:
            stored = json.load(file)
    except UnicodeDecodeError:
        raise damaged_file_error(path, "it is not text") from None
    except json.JSONDecodeError as error:
        raise damaged_file_error(path, f"line {error.lineno}: {error.msg}") from None
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise InputError(f"{path} was not written by drafthead", "Name a folder that drafthead wrote.")
    stored_version = stored.pop("format_version")
    if stored_version != FORMAT_VERSION:
        cause = f"{path} has format version {stored_version}, and this drafthead reads {FORMAT_VERSION}"
        raise InputError(cause, "Upgrade drafthead.")
    return stored


def unreadable_file_error(path: Path, reason: str) -> InputError:
    """Return the error for a damaged file that drafthead may not have written, and so cannot rebuild."""
    return InputError(f"{path} is damaged ({reason})", GET_IT_AGAIN)


def damaged_file_error(path: Path, reason: str) -> InputError:
    """Return the error for a damaged file that drafthead wrote, with the cheapest way to get the file back."""
    return InputError(f"{path} is damaged ({reason})", cure_for(path))
