"""The records of a JSON or JSONL file, each with the line on which it begins."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from drafthead.errors import InputError
from drafthead.files import read_text

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*,?\s*")


def read_records(path: Path) -> Iterator[tuple[int, object]]:
    """Read one array of records, or one record after another. The content decides, not the suffix."""
    text = read_text(path)
    start = _after(_SPACE, text, 0)
    if start == len(text):
        raise InputError(f"{path} is empty", "Give a JSON or JSONL file with at least one prompt.")
    first, end = _decode(path, text, start)
    if isinstance(first, list) and not text[end:].strip():
        del first  # decoded again one record at a time, for the line numbers
        start, stop, gap = _after(_SPACE, text, start + 1), end - 1, _SEPARATOR
    else:
        stop, gap = len(text), _SPACE
    line = text.count("\n", 0, start) + 1
    while start < stop:
        record, end = _decode(path, text, start)
        yield line, record
        following = _after(gap, text, end)
        line, start = line + text.count("\n", start, following), following


def _after(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start


def _decode(path: Path, text: str, start: int) -> tuple[object, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except json.JSONDecodeError as error:
        reason, line = error.msg.removesuffix(" at"), error.lineno
        if text[start] == "{" and ("\n{" in text[start : error.pos + 1] or error.pos == len(text)):
            # A JSONL line that was cut short only shows in a later one, or at the end of the file.
            reason, line = "the record is not closed", text.count("\n", 0, start) + 1
    except (RecursionError, ValueError):
        reason, line = "nested too deeply, or a number too long", text.count("\n", 0, start) + 1
    raise InputError(
        f"{path}, line {line}: not valid JSON ({reason})",
        "Mend or delete that line. The file must be one JSON array, or one JSON record a line.",
    )
