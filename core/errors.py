"""Errors that a user can act on. The command line prints the message alone and exits with the error's code."""

from collections.abc import Sequence

_OUT_OF_MEMORY_PHRASES = ("out of memory", "allocate memory", "bad_alloc")


class DraftheadError(Exception):
    """An error whose message is a `cause`, which says what is wrong, and a `cure`, which says what to do."""

    exit_code = 1

    def __init__(self, cause: str, cure: str) -> None:
        self.cause = cause.rstrip(".")
        self.cure = cure
        super().__init__(f"{self.cause}. {cure}")


class InputError(DraftheadError):
    """A recipe, file, model or argument cannot be used."""

    exit_code = 2


class CheckError(DraftheadError):
    """One of drafthead's own checks failed, so its result would be wrong."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, or the name of its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def join_names(names: Sequence[str], most: int = 6) -> str:
    """Join the first `most` names for a message, and count the others."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that memory ran out. torch has an exception type for that only on CUDA."""
    if isinstance(error, MemoryError):
        return True
    return any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)
