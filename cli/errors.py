"""Turn failures of the machine, such as a full disk, into a message with a cause and a cure."""

import re

from drafthead.errors import CheckError, DraftheadError, InputError, first_line, is_out_of_memory

# These are known by their words, because safetensors and the hub pass them on with no error number.
_FULL_DISK = re.compile("No space left|Disk quota exceeded|File too large")
_LOST_RANK = re.compile("gloo.*Connection (closed|reset)|ncclRemoteError", re.DOTALL)
_WORK_IS_KEPT = "All finished work is kept, including the last checkpoint."
MAX_QUOTED_CHARACTERS = 200


def explain(error: Exception) -> DraftheadError | None:
    """Return the error to show the user in place of this one, or None for a bug, which keeps its traceback."""
    if isinstance(error, DraftheadError):
        return error
    if is_out_of_memory(error):
        quoted = first_line(error)[:MAX_QUOTED_CHARACTERS]
        return CheckError(f"Out of memory ({quoted})", "Use shorter or fewer prompts, or a larger device.")
    if isinstance(error, OSError):
        return _explain_os_error(error)
    if isinstance(error, RuntimeError) and _LOST_RANK.search(str(error)):
        return CheckError("Another rank has ended", f"Its own message says why. {_WORK_IS_KEPT}")
    return None


def _explain_os_error(error: OSError) -> DraftheadError:
    prefix = f"{error.filename}: " if error.filename else ""
    if match := _FULL_DISK.search(str(error)):
        return CheckError(
            f"{prefix}the disk is full ({match[0]})",
            f"{_WORK_IS_KEPT} Free some space, and run again to continue. "
            "With data.features=live, the files data/*.features.safetensors are not needed.",
        )
    return InputError(f"{prefix}{error.strerror or error}", "Check the path and its permissions.")
