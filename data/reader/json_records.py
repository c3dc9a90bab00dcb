"""The records of JSON and JSONL files, one at a time. The content decides which it is, not the suffix."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import pairwise, takewhile
from typing import NoReturn

from pydantic_core import from_json

from drafthead.data.reader.lines import Lines, is_garbled
from drafthead.data.reader.unusable import CURES, MAX_RECORD, NOT_JSON, NOT_UTF8, TOO_BIG, Unusable, too_long
from drafthead.errors import InputError

CHUNK = 1 << 18
WRAPPERS = ("train", "data", "rows", "records", "examples", "samples", "items", "prompts", "questions", "texts")
_COMMENTS = ("//", "#", "```")
_GAP = re.compile(r"(?:[\s,:\ufeff]+|(?://|#|```).*\n?)*+")
_DECODER = json.JSONDecoder(strict=False)  # which lets a tab stand in a string


def json_records(lines: Lines, is_record: Callable[[object], bool], split: str | None) -> Iterator[tuple[int, object]]:
    starts = [line for line in map(str.strip, lines.head) if line and not line.startswith(_COMMENTS)]
    whole = [not isinstance(_parse(line), Unusable) for line in starts] if len(starts) > 1 else [False]
    # Within one JSON document, no first line is a whole value, nor are two lines in a row, nor is the last.
    if whole[0] or any(map(all, pairwise(whole))) or whole == [False, True]:
        for number, line in lines:
            if (line := line.strip()) and not line.startswith(_COMMENTS):
                yield number, _parse(line.removesuffix(","))
    else:
        yield from _Document(lines).records(is_record, split)


def _parse(line: str) -> object:
    try:
        return Unusable(NOT_UTF8) if is_garbled(line) else _DECODER.decode(line)
    except ValueError:
        return Unusable(NOT_JSON)
    except RecursionError:
        return Unusable(TOO_BIG)


class _Document:
    """A window that moves over JSON of any size. An error ends it, as the next record cannot be told for sure."""

    def __init__(self, lines: Lines) -> None:
        self.lines, self.text, self.at, self.line = lines, "".join(lines.head), 0, 1
        self.text += lines.file.read(CHUNK)

    def records(self, is_record: Callable[[object], bool], split: str | None) -> Iterator[tuple[int, object]]:
        self._next()
        try:
            start = from_json(self.text[self.at : self.at + CHUNK].encode(errors="replace"), allow_partial=True)
        except ValueError:
            start = None
        item = start[0] if isinstance(start, list) and start else None
        one_conversation = isinstance(item, dict) and not is_record(item) and is_record(start)
        key = _wrapping_key(start, split) if isinstance(start, dict) and not is_record(start) else None
        while opening := self._next():
            if opening == "[" and not one_conversation:
                yield from self._items()
            elif opening == "{" and key is not None:
                yield from self._wrapped(split or key, chosen=bool(split))
            else:
                line, value = self.line, self._value()
                yield from ((line, row) for row in ([value] if is_record(value) else _by_row(value)))

    def _wrapped(self, key: str, chosen: bool) -> Iterator[tuple[int, object]]:
        """Unless the user has chosen it, the key is a guess from the file's beginning, which the rest may refute."""
        lists = []
        for _ in self._until("}"):
            name, is_list = str(self._value()), self._next() == "["
            lists += [name] * is_list
            for item in self._items() if is_list else [(self.line, self._value())]:
                if name.lower() == key.lower():
                    yield item
                elif item[1]:  # another split may be of any size
                    self.lines.gap.close(self.lines.place(item[0]))
        better = () if chosen else takewhile(key.lower().__ne__, WRAPPERS)
        if key.lower() not in (found := {name.lower() for name in lists}) or not found.isdisjoint(better):
            cure = f"Set the source's `split` to one of: {', '.join(lists[:20])}."
            raise InputError(f"{self.lines.place(1)}: it is not clear that `{key}` holds the records", cure)

    def _items(self) -> Iterator[tuple[int, object]]:
        return ((self.line, self._value()) for _ in self._until("]"))

    def _until(self, closing: str) -> Iterator[None]:
        self.at += 1
        while self._next() != closing:
            yield
        self.at += 1

    def _next(self) -> str:
        """Move to the next value or bracket, and give its first character."""
        while True:
            end = gap.end() if (gap := _GAP.match(self.text, self.at)) else self.at
            if end + 3 <= len(self.text) or not self._extend():  # or a comment's mark may have been cut
                self._move(end)
                return self.text[end : end + 1]

    def _value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + 16 > len(self.text)
                line = self.line + self.text.count("\n", self.at, error.pos)
                if not (cut and self._extend()):
                    self._fail(error.msg.removesuffix(" at"), line)
            except (RecursionError, ValueError):
                self._fail("nested too deeply, or a number too long")
            else:
                if end - self.at > MAX_RECORD:
                    raise too_long(self.lines.place(self.line))
                if end + 3 <= len(self.text) or not self._extend():  # or a number may have been cut
                    self.lines.gap.widen(1, 0)
                    return Unusable(NOT_UTF8) if is_garbled(self._move(end)) else value

    def _move(self, end: int) -> str:
        passed, self.at = self.text[self.at : end], end
        self.line += passed.count("\n")
        self.lines.gap.widen(0, len(passed))
        return passed

    def _extend(self) -> bool:
        """Twice as far each time, so that a long record is decoded only a few times."""
        held = len(self.text) - self.at
        if held > MAX_RECORD + 3:
            raise too_long(self.lines.place(self.line))
        if more := self.lines.file.read(max(CHUNK, min(held, MAX_RECORD // 4))):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _fail(self, reason: str, line: int = 0) -> NoReturn:
        raise InputError(f"{self.lines.place(line or self.line)}: {NOT_JSON} ({reason})", CURES[NOT_JSON])


def _by_row(value: object) -> list[object]:
    """pandas saves a table column by column, as {column: {row: cell}}; others, as {column: [cell]}."""
    if not (isinstance(value, dict) and value):
        return [value]
    columns = [
        list(own.values()) if isinstance(own, dict) and all(map(str.isdigit, own)) else own for own in value.values()
    ]
    if not all(isinstance(own, list) and own and len(own) == len(columns[0]) for own in columns):
        return [value]
    return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]


def _wrapping_key(start: dict[str, object], split: str | None) -> str | None:
    """Where an object that is no record keeps its records. A list of strings may be only tags."""
    lists = {key: value for key, value in start.items() if isinstance(value, list)}
    named = [key for name in (split, *WRAPPERS) for key in lists if key.lower() == name or key == name]
    others = [key for key, items in lists.items() if len(start) == 1 or (items and isinstance(items[0], dict | list))]
    return next(iter(named), None) or max(others, key=lambda key: len(lists[key]), default=None)
