"""Open a data file, tell its format, and read its records, each with its place: the file and the line or row."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from drafthead.data.reader.csv_records import csv_records, is_table
from drafthead.data.reader.json_records import IsRecord, json_records
from drafthead.data.reader.lines import Lines, is_garbled
from drafthead.data.reader.paths import format_suffix
from drafthead.data.reader.unusable import NOT_UTF8, Gap, Unusable
from drafthead.errors import InputError, first_line
from drafthead.files import open_bytes, unreadable_file_error

# How files begin. Only CSV, TSV and text files are told by their names.
_PARQUET_MAGIC = b"PAR1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_UNSUPPORTED_MAGIC = (
    b"PK\x03\x04",  # zip and xlsx
    b"\xd0\xcf\x11\xe0",  # xls and doc
    b"%PDF",
    b"ARROW1",  # Feather
)
_LFS_POINTER = "version https://git-lfs"
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"])')


def _open_zstandard(file: IO[bytes]) -> IO[bytes]:
    import pyarrow as pa  # type: ignore[import-untyped]

    return io.BufferedReader(pa.CompressedInputStream(file, "zstd"))


_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstandard,
    b"\xfd7zX": lzma.open,
    b"BZh": bz2.open,
}


def read_records(
    path: Path, *, header_names: Collection[str], is_record: IsRecord, split: str | None, gap: Gap
) -> Iterator[tuple[str, object]]:
    """Yield the place and the record of each row of a file. An `Unusable` stands in for a row that cannot be parsed.

    `header_names` tell a table's header from its title. In a JSON document, `is_record` tells one record from an
    object that wraps many, and `split` names the array to read.
    """
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(open_bytes(path))
            unpack = next((unpack for magic, unpack in _UNPACKERS.items() if file.peek(4).startswith(magic)), None)
            if unpack:
                file = stack.enter_context(unpack(file))
            magic = file.peek(8)[:8]
            if magic.startswith(_UNSUPPORTED_MAGIC):
                raise InputError(f"{path} is in a format that is not read", "Unpack it, or export it as CSV or JSONL.")
            if magic.startswith((_PARQUET_MAGIC, _ARROW_STREAM_MAGIC)):
                from drafthead.data.reader.arrow_records import arrow_rows, parquet_rows

                is_parquet = magic.startswith(_PARQUET_MAGIC)
                rows = parquet_rows(path, file, is_packed=bool(unpack)) if is_parquet else arrow_rows(path, file)
                yield from numbered_rows(str(path), rows, gap)
                return
            text = io.TextIOWrapper(file, encoding=json.detect_encoding(magic), errors="surrogateescape")
            lines = Lines(path, stack.enter_context(text), gap)
            for line_number, record in _text_records(lines, header_names, is_record, split):
                yield lines.place(line_number), record
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise unreadable_file_error(path, first_line(error)) from None


def numbered_rows(name: str, rows: Iterable[object], gap: Gap) -> Iterator[tuple[str, object]]:
    """Yield the place and the record of each row of a table that has no lines."""
    for row_number, row in enumerate(rows, 1):
        gap.widen(rows=1)
        yield f"{name}, row {row_number}", row


def _text_records(
    lines: Lines, header_names: Collection[str], is_record: IsRecord, split: str | None
) -> Iterator[tuple[int, object]]:
    beginning = "".join(line[:1000] for line in lines.head[:10])
    if beginning.startswith(_LFS_POINTER):
        raise InputError(f"{lines.path} is only a Git LFS pointer", "Fetch the file with `git lfs pull`.")
    suffix = format_suffix(lines.path)
    if suffix not in (".csv", ".tsv", ".txt") or _JSON_START.match(beginning):
        return json_records(lines, is_record, split)
    if suffix == ".txt" and not is_table(lines, header_names):
        return _plain_text_records(lines)
    return csv_records(lines, header_names)


def _plain_text_records(lines: Lines) -> Iterator[tuple[int, object]]:
    for line_number, line in lines:
        if text := line.strip():
            yield line_number, Unusable(NOT_UTF8) if is_garbled(text) else text
