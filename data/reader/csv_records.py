"""The rows of CSV and TSV files, wherever their header stands and whatever separates their cells."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import zip_longest

from drafthead.data.reader.lines import Lines, is_garbled
from drafthead.data.reader.unusable import BAD_CELLS, MAX_RECORD, NOT_UTF8, Unusable, too_long

ONE_COLUMN = "\x1f"  # no text holds it, so a lone column needs no quotes around its commas
SEPARATORS = (ONE_COLUMN, ",", "\t", ";", "|")
MAX_TITLE_ROWS = 20
_NAME = re.compile(r"(?!\d+$)(?:[^\s?!]{1,40}\s*){0,4}+(?<!\.)")


def csv_records(lines: Lines, names: Collection[str]) -> Iterator[tuple[int, object]]:
    """`names` are those of the columns that give a header away, in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))
    (*_, header_line, header), separator = max(
        ((_header(lines, separator, names), separator) for separator in SEPARATORS), key=lambda found: found[0][:2]
    )
    keys = [name if name and name not in header[:at] else f"column {at + 1}" for at, name in enumerate(header)]
    for number, cells in _rows(lines, lines, separator):
        if number <= header_line or cells == header:  # files that were joined repeat it
            continue
        if cells is None or any(cells[len(keys) :]):
            yield number, Unusable(BAD_CELLS)
        elif any(map(is_garbled, cells)):
            yield number, Unusable(NOT_UTF8)
        else:
            yield number, dict(zip_longest(keys, cells[: len(keys)], fillvalue=""))


def _header(lines: Lines, separator: str, names: Collection[str]) -> tuple[bool, int, int, list[str]]:
    """How well this separator does (a known name, and the width), and then the header's line and cells."""
    rows = [(number, cells) for number, cells in _rows(lines, enumerate(lines.head, 1), separator) if cells]
    named = [
        (max(at for at, cell in enumerate(cells, 1) if cell), number, cells)
        for number, cells in rows[:MAX_TITLE_ROWS]
        if any(cell.lower() in names for cell in cells) and all(map(_NAME.fullmatch, cells))
    ]
    if named:
        return True, *max(named, key=lambda found: found[0])
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda count: (widths[count], count), default=0)
    # A spreadsheet pads a title with empty cells.
    full = [row for row in rows if len(row[1]) == width and sum(map(bool, row[1])) >= min(width, 2)]
    return False, width, *next(iter(full or rows), (0, []))


def _rows(lines: Lines, numbered: Iterable[tuple[int, str]], separator: str) -> Iterator[tuple[int, list[str] | None]]:
    """None for a row whose quotes are wrong. The lines that its open quote swallowed are read again."""
    source = iter(numbered)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(source, None):
            size = len(line[1]) + (size if taken else 0)
            taken.append(line)
            if size > MAX_RECORD + 1:
                raise too_long(lines.place(taken[0][0]))
            yield line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                if separator == "\t" and taken[1:] and all(0 < own.count("\t") == len(cells) - 1 for _, own in taken):
                    # Whole rows, joined by stray quotes.
                    yield from ((at, [cell.strip() for cell in own.split("\t")]) for at, own in taken)
                elif any(cell.strip() for cell in cells) and taken[0][1].strip() != "```":
                    yield taken[0][0], [cell if "\n" in cell else cell.strip() for cell in cells]
                taken.clear()
            return
        except csv.Error:
            (number, line), *swallowed = taken
            again.extendleft(reversed(swallowed))
            taken.clear()
            unquoted = separator in ("\t", ONE_COLUMN)  # such files are often written with no quoting
            yield number, [cell.strip() for cell in line.split(separator)] if unquoted else None
