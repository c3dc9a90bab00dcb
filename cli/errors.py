"""Failures of the machine, as a cause and a cure."""

import re

from drafthead.errors import CheckError, DraftheadError, InputError, first_line, is_out_of_memory

# By their words: safetensors and the hub pass them on with no error number.
_FULL_DISK = re.compile("No space left|Disk quota exceeded|File too large")
_LOST_RANK = re.compile("gloo.*Connection (closed|reset)|ncclRemoteError", re.DOTALL)
KEPT = "All that was finished is kept, the last checkpoint too."


def explained(error: Exception) -> DraftheadError | None:
    """None for a bug, which keeps its traceback."""
    if isinstance(error, DraftheadError):
        return error
    if is_out_of_memory(error):
        return CheckError(
            f"Out of memory ({first_line(error)[:200]})", "Use shorter or fewer prompts, or a larger device."
        )
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        if full := _FULL_DISK.search(str(error)):
            cure = "Free some space (data.features=live needs no data/*.features.safetensors), and run again to go on."
            return CheckError(f"{where}the disk is full ({full[0]})", f"{KEPT} {cure}")
        return InputError(f"{where}{error.strerror or error}", "Check the path and its permissions.")
    if isinstance(error, RuntimeError) and _LOST_RANK.search(str(error)):
        return CheckError("Another rank has ended", f"Its message says why. {KEPT}")
    return None
