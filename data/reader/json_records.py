"""Read the records of JSON and JSONL files one at a time. The content decides which it is, not the suffix.

JSONL is parsed line by line. A JSON document is parsed value by value, also with Python's `json`. A streaming parser
such as ijson would give no line numbers, and would refuse comments, a trailing comma and the NaN that pandas writes.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NoReturn

from pydantic_core import from_json

from drafthead.data.reader.lines import Lines, is_garbled
from drafthead.data.reader.unusable import CURES, MAX_RECORD, NOT_JSON, NOT_UTF8, TOO_BIG, Unusable, record_too_long
from drafthead.errors import InputError, join_names

IsRecord = Callable[[object], bool]
CHUNK = 1 << 18  # characters of a document that are read at once
# The usual names of the array in an object that wraps the records, the likeliest first.
WRAPPER_KEYS = ("train", "data", "rows", "records", "examples", "samples", "items", "prompts", "questions", "texts")
_COMMENT_MARKS = ("//", "#", "```")
_BETWEEN_VALUES = re.compile(r"(?:[\s,:\ufeff]+|(?://|#|```).*\n?)*+")
# This near to the end of the buffer, a number or a comment's mark may have been cut.
_CUT_MARGIN = 3
# An error this near to the end of the buffer may come from a literal or an escape that was cut.
_CUT_ERROR_MARGIN = 16
_DECODER = json.JSONDecoder(strict=False)  # which lets a tab stand in a string


def json_records(lines: Lines, is_record: IsRecord, split: str | None) -> Iterator[tuple[int, object]]:
    """Yield the line number and the record of each line of JSONL, or of each item in a JSON document."""
    if _is_jsonl(lines.head):
        return _jsonl_records(lines)
    return _document_records(_Scanner(lines), is_record, split)


def _is_jsonl(head: list[str]) -> bool:
    """Return whether a file with these first lines holds a value on each line, even if some lines are broken."""
    content = [line for line in map(str.strip, head) if _is_content(line)]
    if len(content) < 2:
        return False
    is_value = [not isinstance(_parse_line(line), Unusable) for line in content]
    # Within one JSON document, the first line is no whole value, nor are two lines in a row, nor is the last.
    has_two_in_a_row = any(first and second for first, second in pairwise(is_value))
    return is_value[0] or has_two_in_a_row or is_value == [False, True]


def _jsonl_records(lines: Lines) -> Iterator[tuple[int, object]]:
    for line_number, line in lines:
        line = line.strip()
        if _is_content(line):
            yield line_number, _parse_line(line.removesuffix(","))


def _is_content(stripped_line: str) -> bool:
    return bool(stripped_line) and not stripped_line.startswith(_COMMENT_MARKS)


def _parse_line(line: str) -> object:
    if is_garbled(line):
        return Unusable(NOT_UTF8)
    try:
        return _DECODER.decode(line)
    except ValueError:
        return Unusable(NOT_JSON)
    except RecursionError:
        return Unusable(TOO_BIG)


def _document_records(scanner: "_Scanner", is_record: IsRecord, split: str | None) -> Iterator[tuple[int, object]]:
    """Yield the records of a document: an array, an object that wraps one, or values that follow each other."""
    preview = scanner.preview()
    is_message_list = _is_message_list(preview, is_record)
    wrapper_key = None
    if isinstance(preview, dict) and not is_record(preview):
        wrapper_key = _guess_wrapper_key(preview, split)
    while opening := scanner.peek():
        if opening == "[" and not is_message_list:
            yield from scanner.read_array()
        elif opening == "{" and wrapper_key is not None:
            yield from _wrapped_records(scanner, split or wrapper_key, is_guess=not split)
        else:
            line_number, value = scanner.read_value()
            records = [value] if is_record(value) else _table_rows(value)
            for record in records:
                yield line_number, record


def _is_message_list(value: object, is_record: IsRecord) -> bool:
    """Return whether a value is an array that holds the messages of one conversation, rather than many records."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return not is_record(value[0]) and is_record(value)


def _guess_wrapper_key(wrapper: dict[str, object], split: str | None) -> str | None:
    """Return the key of the array that holds the records: `split`, or else a usual name, or else the longest."""
    arrays = {key: value for key, value in wrapper.items() if isinstance(value, list)}
    for name in (split, *WRAPPER_KEYS):
        for key in arrays:
            if name in (key, key.lower()):
                return key
    if len(wrapper) > 1:  # beside other keys, an array of strings may be only tags
        arrays = {key: items for key, items in arrays.items() if items and isinstance(items[0], dict | list)}
    return max(arrays, key=lambda key: len(arrays[key]), default=None)


def _wrapped_records(scanner: "_Scanner", key: str, is_guess: bool) -> Iterator[tuple[int, object]]:
    """Yield the items under one key of the object that comes next, and pass over its other keys."""
    array_names = []
    for _ in scanner.entries(closing="}"):
        name = str(scanner.read_value()[1])
        if scanner.peek() == "[":
            array_names.append(name)
            items = scanner.read_array()
        else:
            items = iter([scanner.read_value()])
        for line_number, item in items:
            if name.lower() == key.lower():
                yield line_number, item
            elif item:  # another split may be of any size, so it does not count as useless rows
                scanner.lines.gap.close(scanner.lines.place(line_number))
    # A guess was made from the file's beginning, and the rest may have refuted it.
    lowercase_names = {name.lower() for name in array_names}
    is_refuted = is_guess and not lowercase_names.isdisjoint(_likelier_keys(key.lower()))
    if key.lower() not in lowercase_names or is_refuted:
        raise InputError(
            f"{scanner.lines.place(1)}: it is not clear that `{key}` holds the records",
            f"Set the source's `split` to one of: {join_names(array_names, 20)}.",
        )


def _likelier_keys(key: str) -> tuple[str, ...]:
    return WRAPPER_KEYS[: WRAPPER_KEYS.index(key)] if key in WRAPPER_KEYS else WRAPPER_KEYS


def _table_rows(value: object) -> list[object]:
    """Return the rows of a table that was saved column by column. Any other value is returned as the only row.

    pandas saves a table as {column: {row: cell}}, and others as {column: [cell]}.
    """
    if not isinstance(value, dict):
        return [value]
    columns = [_column_cells(column) for column in value.values()]
    lengths = {len(column) for column in columns}
    if len(lengths) != 1 or 0 in lengths:
        return [value]
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _column_cells(column: object) -> list[object]:
    """Return the cells of a column, or none if this value is no column."""
    if isinstance(column, dict) and all(map(str.isdigit, column)):
        return list(column.values())
    return column if isinstance(column, list) else []


class _Scanner:
    """Reads a JSON document of any size through a buffer, one value at a time.

    A syntax error ends the reading, as the next record cannot be told for sure.
    """

    def __init__(self, lines: Lines) -> None:
        self.lines = lines
        self._buffer = "".join(lines.head) + lines.file.read(CHUNK)
        self._position = 0
        self._line_number = 1

    def preview(self) -> object:
        """Return as much of the next value as one chunk holds, without moving past it, or None if it is broken."""
        self.peek()
        chunk = self._buffer[self._position : self._position + CHUNK]
        try:
            return from_json(chunk.encode(errors="replace"), allow_partial=True)
        except ValueError:
            return None

    def peek(self) -> str:
        """Move to the next value or bracket, and return its first character, or "" at the end of the file."""
        while True:
            filler = _BETWEEN_VALUES.match(self._buffer, self._position)
            end = filler.end() if filler else self._position
            if self._is_clear_of_cut(end) or not self._refill():
                self._advance_to(end)
                return self._buffer[end : end + 1]

    def entries(self, closing: str) -> Iterator[None]:
        """Enter the array or object that comes next, and yield before each entry, which the caller then reads."""
        self._position += 1
        while self.peek() != closing:
            yield
        self._position += 1

    def read_array(self) -> Iterator[tuple[int, object]]:
        """Yield the line number and the value of each item of the array that comes next."""
        for _ in self.entries(closing="]"):
            yield self.read_value()

    def read_value(self) -> tuple[int, object]:
        """Return the line number and the value that `peek` has moved to, and move past it."""
        line_number = self._line_number
        value, end = self._decode()
        self.lines.gap.widen(rows=1)
        source_text = self._advance_to(end)
        return line_number, Unusable(NOT_UTF8) if is_garbled(source_text) else value

    def _decode(self) -> tuple[object, int]:
        """Return the next value and where it ends in the buffer, which is refilled until it holds the value whole."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                is_near_end = error.pos + _CUT_ERROR_MARGIN > len(self._buffer)
                may_be_cut = is_near_end or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._refill()):
                    line_number = self._line_number + self._buffer.count("\n", self._position, error.pos)
                    self._fail(error.msg.removesuffix(" at"), line_number)
            except (RecursionError, ValueError):
                self._fail("nested too deeply, or a number too long", self._line_number)
            else:
                if end - self._position > MAX_RECORD:
                    raise record_too_long(self.lines.place(self._line_number))
                if self._is_clear_of_cut(end) or not self._refill():
                    return value, end

    def _is_clear_of_cut(self, end: int) -> bool:
        return end + _CUT_MARGIN <= len(self._buffer)

    def _advance_to(self, end: int) -> str:
        """Move to this position in the buffer, and return the text that was passed."""
        passed = self._buffer[self._position : end]
        self._position = end
        self._line_number += passed.count("\n")
        self.lines.gap.widen(characters=len(passed))
        return passed

    def _refill(self) -> bool:
        """Read on, and return whether there was more. The buffer doubles, so a long record is decoded few times."""
        num_unread = len(self._buffer) - self._position
        if num_unread > MAX_RECORD + _CUT_MARGIN:
            raise record_too_long(self.lines.place(self._line_number))
        more = self.lines.file.read(max(CHUNK, min(num_unread, MAX_RECORD // 4)))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)

    def _fail(self, reason: str, line_number: int) -> NoReturn:
        raise InputError(f"{self.lines.place(line_number)}: {NOT_JSON} ({reason})", CURES[NOT_JSON])
