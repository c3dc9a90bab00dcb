"""Read the rows of CSV and TSV files, wherever their header stands and whatever separates their cells.

Python's `csv` parses the rows. On top of it, this finds the header below a title, and lets a stray quote cost one row.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple

from drafthead.data.reader.lines import Lines, NumberedLine, is_garbled
from drafthead.data.reader.unusable import BAD_CELLS, MAX_RECORD, NOT_UTF8, Unusable, record_too_long

ONE_COLUMN = "\x1f"  # a separator that no text holds, so a lone column needs no quotes around its commas
SEPARATORS = (ONE_COLUMN, ",", "\t", ";", "|")
MAX_TITLE_ROWS = 20
# At most four short words that are neither a number nor a sentence.
_COLUMN_NAME = re.compile(r"(?!\d+$)(?:[^\s?!]{1,40}\s*){0,4}+(?<!\.)")


class _Row(NamedTuple):
    line_number: int
    cells: list[str]  # empty if the row's quotes are wrong


class _Header(NamedTuple):
    row: _Row
    separator: str
    has_expected_name: bool
    num_columns: int


def csv_records(lines: Lines, header_names: Collection[str]) -> Iterator[tuple[int, object]]:
    """Yield the line number and the record of each row below the header.

    `header_names` are the lowercase column names that give the header away.
    """
    header = _likeliest_header(lines, header_names)
    keys = _distinct_keys(header.row.cells)
    for line_number, cells in _rows(_LineFeed(lines, lines), header.separator):
        is_repeated_header = bool(cells) and cells == header.row.cells  # as in files that were joined
        if line_number <= header.row.line_number or is_repeated_header:
            continue
        if not cells or any(cells[len(keys) :]):
            yield line_number, Unusable(BAD_CELLS)
        elif any(map(is_garbled, cells)):
            yield line_number, Unusable(NOT_UTF8)
        else:
            yield line_number, dict(zip_longest(keys, cells[: len(keys)], fillvalue=""))


def is_table(lines: Lines, header_names: Collection[str]) -> bool:
    """Return whether a text file holds a table, as spreadsheets save one, rather than a prompt on each line."""
    header = _likeliest_header(lines, header_names)
    if not header.has_expected_name:  # prompts often hold commas, but seldom the same number of tabs
        header = _find_header(lines, "\t", header_names)
    rows = _head_rows(lines, header.separator)
    if header.num_columns < 2:
        return header.has_expected_name and header.row == rows[0]
    rows = [row for row in rows if row.line_number >= header.row.line_number]
    num_full_rows = sum(len(row.cells) == len(header.row.cells) for row in rows)
    is_header_first = header.has_expected_name and header.row.line_number == 1
    return is_header_first or (_filled_width(header.row) > 1 and num_full_rows > max(1, len(rows) / 2))


def _likeliest_header(lines: Lines, header_names: Collection[str]) -> _Header:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))
    candidates = [_find_header(lines, separator, header_names) for separator in SEPARATORS]
    return max(candidates, key=lambda candidate: (candidate.has_expected_name, candidate.num_columns))


def _head_rows(lines: Lines, separator: str) -> list[_Row]:
    feed = _LineFeed(lines, enumerate(lines.head, 1))
    return [row for row in _rows(feed, separator) if row.cells]


def _find_header(lines: Lines, separator: str, header_names: Collection[str]) -> _Header:
    """Return the likeliest header among the file's first lines, when they are split at this separator."""
    rows = _head_rows(lines, separator)
    named_rows = [row for row in rows[:MAX_TITLE_ROWS] if _names_columns(row, header_names)]
    if named_rows:
        widest = max(named_rows, key=_filled_width)
        return _Header(widest, separator, has_expected_name=True, num_columns=_filled_width(widest))
    if not rows:
        return _Header(_Row(0, []), separator, has_expected_name=False, num_columns=0)
    # Take the first row of the commonest width, but no title that a spreadsheet has padded with empty cells.
    width_counts = Counter(len(row.cells) for row in rows)
    width = max(width_counts, key=lambda width: (width_counts[width], width))
    full_rows = [row for row in rows if len(row.cells) == width and sum(map(bool, row.cells)) >= min(width, 2)]
    return _Header((full_rows or rows)[0], separator, has_expected_name=False, num_columns=width)


def _names_columns(row: _Row, header_names: Collection[str]) -> bool:
    has_expected_name = any(cell.lower() in header_names for cell in row.cells)
    return has_expected_name and all(map(_COLUMN_NAME.fullmatch, row.cells))


def _filled_width(row: _Row) -> int:
    """Return the number of cells up to the last that is not empty."""
    return max((position for position, cell in enumerate(row.cells, 1) if cell), default=0)


def _distinct_keys(names: list[str]) -> list[str]:
    """Return the header's names, with "column N" in place of one that is empty or repeated."""
    return [name if name and name not in names[:index] else f"column {index + 1}" for index, name in enumerate(names)]


class _LineFeed:
    """Hands lines to `csv.reader` and remembers those of the current row, so that they can be read again."""

    def __init__(self, file: Lines, numbered_lines: Iterable[NumberedLine]) -> None:
        self._file = file
        self._unread = iter(numbered_lines)
        self._put_back: deque[NumberedLine] = deque()
        self._row_lines: list[NumberedLine] = []
        self._row_characters = 0

    def __iter__(self) -> "_LineFeed":
        return self

    def __next__(self) -> str:
        line_number, line = self._put_back.popleft() if self._put_back else next(self._unread)
        self._row_lines.append((line_number, line))
        self._row_characters += len(line)
        if self._row_characters > MAX_RECORD + 1:
            first_line_number, _ = self._row_lines[0]
            raise record_too_long(self._file.place(first_line_number))
        return line

    def end_row(self) -> list[NumberedLine]:
        """Return the lines that were handed out since the last call."""
        row_lines = self._row_lines
        self._row_lines = []
        self._row_characters = 0
        return row_lines

    def put_back(self, numbered_lines: list[NumberedLine]) -> None:
        self._put_back.extendleft(reversed(numbered_lines))


def _rows(feed: _LineFeed, separator: str) -> Iterator[_Row]:
    """Yield the rows that are not blank. After a row with wrong quotes, the lines that it swallowed are read again."""
    while True:
        try:
            for cells in csv.reader(feed, delimiter=separator, skipinitialspace=True, strict=True):
                yield from _parsed_rows(cells, feed.end_row(), separator)
            return
        except csv.Error:
            (line_number, line), *swallowed = feed.end_row()
            feed.put_back(swallowed)
            is_often_unquoted = separator in ("\t", ONE_COLUMN)  # there, a quote is likely part of the text
            yield _Row(line_number, _split_ignoring_quotes(line, separator) if is_often_unquoted else [])


def _parsed_rows(cells: list[str], row_lines: list[NumberedLine], separator: str) -> list[_Row]:
    """Return what `csv` has parsed as one row: usually that row, but none if it is blank or a Markdown code fence."""
    if separator == "\t" and _are_whole_rows(row_lines, num_cells=len(cells)):
        return [_Row(line_number, _split_ignoring_quotes(line, separator)) for line_number, line in row_lines]
    line_number, first_line = row_lines[0]
    if not any(cell.strip() for cell in cells) or first_line.strip() == "```":
        return []
    return [_Row(line_number, [cell if "\n" in cell else cell.strip() for cell in cells])]


def _are_whole_rows(row_lines: list[NumberedLine], num_cells: int) -> bool:
    """Return whether these are several complete TSV rows, which two stray quotes have joined into one."""
    if len(row_lines) < 2 or num_cells < 2:
        return False
    return all(line.count("\t") == num_cells - 1 for _, line in row_lines)


def _split_ignoring_quotes(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in line.split(separator)]
