"""Read a text file line by line, without ever holding more than one record's limit."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from drafthead.data.reader.unusable import MAX_RECORD, Gap, record_too_long

NumberedLine = tuple[int, str]
HEAD_LINES = 200


class Lines:
    """The numbered lines of an open text file.

    The first lines are read ahead into `head`, to tell the file's format. A pipe could not be opened twice.
    """

    def __init__(self, path: Path, file: TextIO, gap: Gap) -> None:
        self.path = path
        self.file = file
        self.gap = gap
        self.head: list[str] = []
        self._unread = iter(partial(file.readline, MAX_RECORD + 2), "")
        for line in islice(self._unread, HEAD_LINES):
            self.head.append(line)
            if sum(map(len, self.head)) > MAX_RECORD:
                break

    def place(self, line_number: int) -> str:
        """Return the file and the line as messages name them."""
        return f"{self.path}, line {line_number}"

    def __iter__(self) -> Iterator[NumberedLine]:
        for line_number, line in enumerate(chain(self.head, self._unread), 1):
            if len(line) > MAX_RECORD + 1:
                raise record_too_long(self.place(line_number))
            self.gap.widen(rows=1, characters=len(line))
            yield line_number, line.lstrip("\ufeff")  # files that were joined keep their byte-order marks


def is_garbled(text: str) -> bool:
    """Return whether a text holds bytes that could not be decoded, which are kept as lone surrogates."""
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False
