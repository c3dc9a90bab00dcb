"""Keep `drafthead eval` and `drafthead bench` from overwriting files that are not their own earlier results."""

import json
import re
from pathlib import Path
from typing import Literal

from drafthead.errors import InputError
from drafthead.eval.report.render import REPORT
from drafthead.files import open_bytes, require_writable

Command = Literal["eval", "bench"]

# The JSON files that each command writes beside its report. A file is drafthead's if it has all keys of one set.
RESULT_KEYS: dict[Command, dict[str, list[set[str]]]] = {
    "eval": {
        "eval.json": [{"drafter", "acceptance_length"}, {"drafters"}],
        "replies.json": [{"replies"}],
    },
    "bench": {
        "bench.json": [{"workload", "loads"}],
        "baseline.json": [{"workload", "loads"}],
        "candidate.json": [{"workload", "loads"}],
    },
}
HEADER_BYTES = 1024
_REPORT_HEADER = re.compile(rb"<!doctype html>.*default-src 'none'.*<title>drafthead(: | bench<)", re.DOTALL)
_JSON_HEADER = b'{"format_version"'
_CURE = "Move it away, or write to another folder."


def require_replaceable_results(folder: Path, command: Command) -> None:
    """Refuse a folder in which `command` would overwrite a file that is not its own earlier result.

    Both commands give their report the same name, so neither writes into a folder that holds the other's.
    """
    other_command = "bench" if command == "eval" else "eval"
    if (folder / f"{other_command}.json").exists() and (folder / REPORT).exists():
        raise InputError(f"{folder} holds the {REPORT} of `drafthead {other_command}`, and it would be lost", _CURE)
    for name in (REPORT, *RESULT_KEYS[command]):
        path = folder / name
        if (path.exists() or path.is_symlink()) and not _was_written_by(command, path):
            raise InputError(f"{path} was not written by drafthead, and it would be lost", _CURE)
    require_writable(folder)


def _was_written_by(command: Command, path: Path) -> bool:
    """Return whether this file is a result of `command`, whole or cut short by a crash."""
    if not path.is_file():
        return False
    with open_bytes(path) as file:
        header = file.read(HEADER_BYTES)
        without_spaces = b"".join(header.split())
        if _JSON_HEADER.startswith(without_spaces):  # empty, or cut short before it held anything
            return True
        if path.name == REPORT:
            return bool(_REPORT_HEADER.match(header))
        if not without_spaces.startswith(_JSON_HEADER):
            return False
        content = header + file.read()
    try:
        keys = json.loads(content).keys() - {"format_version"}
    except ValueError:  # it begins as drafthead's files do, and was cut short
        return True
    return not keys or any(expected <= keys for expected in RESULT_KEYS[command][path.name])
