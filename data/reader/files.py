"""The records of a file of any format, each with its place."""

import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from drafthead.data.reader.csv_records import csv_records
from drafthead.data.reader.json_records import json_records
from drafthead.data.reader.lines import Lines, is_garbled
from drafthead.data.reader.paths import format_of
from drafthead.data.reader.unusable import NOT_UTF8, Gap, Unusable
from drafthead.errors import InputError, first_line
from drafthead.files import open_bytes, unreadable

GZIP, PARQUET, ARROW = b"\x1f\x8b", b"PAR1", b"\xff\xff\xff\xff"
OTHERS = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9", b"\xd0\xcf\x11\xe0", b"%PDF", b"ARROW1")
_LFS_POINTER = "version https://git-lfs"
_JSON = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"])')


def read_records(
    path: Path, names: Collection[str], is_record: Callable[[object], bool], split: str | None, gap: Gap
) -> Iterator[tuple[str, object]]:
    """`names` tell a table's header from its title, and `is_record` one record from an object that wraps many."""
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(open_bytes(path))
            if zipped := file.peek(2).startswith(GZIP):
                file = stack.enter_context(gzip.open(file))
            start = file.peek(8)[:8]
            if start.startswith(OTHERS):
                raise InputError(f"{path} is in a format that is not read", "Unpack it, or export it as CSV or JSONL.")
            if start.startswith((PARQUET, ARROW)):
                from drafthead.data.reader.arrow_records import file_rows

                if zipped and start.startswith(PARQUET):  # it is read from its end
                    shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
                rows = file_rows(path, file, start.startswith(PARQUET))
                yield from placed_rows(str(path), rows, gap)
            else:
                text = stack.enter_context(io.TextIOWrapper(file, json.detect_encoding(start), "surrogateescape"))
                lines = Lines(str(path), text, gap)
                found = _text_records(lines, format_of(path), names, is_record, split)
                yield from ((lines.place(number), record) for number, record in found)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise unreadable(path, first_line(error)) from None


def placed_rows(name: str, rows: Iterable[object], gap: Gap) -> Iterator[tuple[str, object]]:
    """Yield each row of a table that has no lines, with its place."""
    for number, row in enumerate(rows, 1):
        gap.widen(1, 0)
        yield f"{name}, row {number}", row


def _text_records(
    lines: Lines, suffix: str, names: Collection[str], is_record: Callable[[object], bool], split: str | None
) -> Iterator[tuple[int, object]]:
    start = "".join(line[:1000] for line in lines.head[:10])
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{lines.name} is only a Git LFS pointer", "Fetch the file with `git lfs pull`.")
    if suffix not in (".csv", ".tsv", ".txt") or _JSON.match(start):
        return json_records(lines, is_record, split)
    if suffix == ".txt":
        return ((at, Unusable(NOT_UTF8) if is_garbled(line) else line.strip()) for at, line in lines if line.strip())
    return csv_records(lines, names)
