"""The lines of a text file, within the limit of a record."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import TextIO

from drafthead.data.reader.unusable import MAX_RECORD, Gap, too_long

HEAD_LINES = 200


class Lines:
    """The file's `head` is read ahead, to tell its form. A pipe could not be opened twice."""

    def __init__(self, name: str, file: TextIO, gap: Gap) -> None:
        self.name, self.file, self.gap = name, file, gap
        self.head: list[str] = []
        self._rest = iter(partial(file.readline, MAX_RECORD + 2), "")
        for line in islice(self._rest, HEAD_LINES):
            self.head.append(line)
            if sum(map(len, self.head)) > MAX_RECORD:
                break

    def place(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(chain(self.head, self._rest), 1):
            if len(line) > MAX_RECORD + 1:
                raise too_long(self.place(number))
            self.gap.widen(1, len(line))
            yield number, line.lstrip("\ufeff")  # files that were joined keep their marks


def is_garbled(text: str) -> bool:
    """Whether it holds bytes that could not be decoded, which are kept as lone surrogates."""
    try:
        return not (text.isascii() or text.encode())
    except UnicodeEncodeError:
        return True
