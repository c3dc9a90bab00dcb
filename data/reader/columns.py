"""Apply a source's `columns`, which say where records of an unconventional layout keep their text."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from drafthead.data.reader.apis import REQUEST_FIELDS
from drafthead.data.reader.flattened import nested
from drafthead.data.reader.schemas import ANSWER_KEYS, INSTRUCTION_KEYS, LAYOUT_KEYS, LIST_KEYS
from drafthead.data.reader.values import Record, as_object, decoded, first_present, with_lowercase_keys
from drafthead.errors import InputError

COLUMNS = ("prompt", "input", "response", "messages", "role", "content", "text", "system", "tools", "task", "style")
_MESSAGE_COLUMNS = ("role", "content")  # their paths lead into a message, and the others' into the record
_ABSENT = object()
_LIST_INDEX = re.compile(r"-?\d{1,9}")


class Columns:
    """A mapping from conventional keys, such as `prompt`, to dotted paths into a record.

    A record that lacks a column is read as it is, so that one mapping can serve sources of several layouts.
    """

    def __init__(self, columns: Mapping[str, str]) -> None:
        paths = {key.strip().lower(): path.strip().lower() for key, path in columns.items()}
        for key in paths:
            _require_column_key(key)
        self._record_paths = {key: path for key, path in paths.items() if key not in _MESSAGE_COLUMNS}
        self._message_paths = {key: path for key, path in paths.items() if key in _MESSAGE_COLUMNS}
        # The paths that no record has had so far.
        self.unseen_paths = set(self._record_paths.values())
        # The names by which a table's header is told from its title.
        self.header_names = {*LAYOUT_KEYS, "role", "custom_id", *self.unseen_paths}
        self.header_names.update(path.partition(".")[0] for path in self.unseen_paths)
        self.names_the_prompt = not paths.keys().isdisjoint(("prompt", "input", "messages", "text"))

    def apply(self, value: object, record: Record) -> Record:
        """Return a row's record with the named columns of the whole row, `value`, under their conventional keys."""
        if not self._record_paths and not self._message_paths:
            return record
        mapped = _values_at(value, self._record_paths)
        self.unseen_paths.difference_update(self._record_paths[key] for key in mapped)
        lacks_a_column = len(mapped) < len(self._record_paths)
        if lacks_a_column and "messages" not in self._record_paths and first_present(record, *LIST_KEYS):
            return record  # another source's chat, which happens to have one of the names
        # A column that is named as something else is no system prompt.
        named = {self._record_paths[key].rpartition(".")[2] for key in mapped}
        named |= {self._record_paths[key].partition(".")[0] for key in mapped}
        overridden = _overridden_keys(mapped) | named.intersection(INSTRUCTION_KEYS)
        for key in mapped.keys() & {"prompt", "messages"}:
            record = record | _fields_beside(value, self._record_paths[key])
        if isinstance(mapped.get("prompt"), list):
            mapped["turns"] = mapped.pop("prompt")
        record = {key: part for key, part in record.items() if key not in overridden} | mapped
        if self._message_paths:
            for key in LAYOUT_KEYS:
                items = decoded(record.get(key))
                if isinstance(items, list):
                    record[key] = [self._apply_to_message(item) for item in items]
        return record

    def _apply_to_message(self, item: object) -> object:
        if not isinstance(item, dict):
            return item
        return with_lowercase_keys(item) | _values_at(item, self._message_paths)


def value_at(value: Any, path: str) -> Any:
    """Follow a lowercase path such as `a.b` into a value. A path that leads nowhere gives a private marker.

    Within a list, a number takes one item, and a name takes that key of every item.
    """
    if not path:
        return value
    value = decoded(value)
    if isinstance(value, dict):
        return _value_in_object(with_lowercase_keys(value), path)
    if isinstance(value, list):
        return _value_in_list(value, path)
    return _ABSENT


def _value_in_object(record: Record, path: str) -> Any:
    # A key may itself hold dots, so the longest key that begins the path is taken.
    matching_keys = [key for key in record if f"{path}.".startswith(f"{key}.")]
    if not matching_keys:
        return _ABSENT
    key = max(matching_keys, key=len)
    return value_at(record[key], path[len(key) + 1 :])


def _value_in_list(items: list[Any], path: str) -> Any:
    step, _, rest = path.partition(".")
    if _LIST_INDEX.fullmatch(step):
        index = int(step)
        return value_at(items[index], rest) if -len(items) <= index < len(items) else _ABSENT
    values = [value_at(item, path) if isinstance(item, dict) else _ABSENT for item in items]
    if all(value is _ABSENT for value in values):
        return _ABSENT
    return [None if value is _ABSENT else value for value in values]


def _values_at(value: object, paths: Mapping[str, str]) -> Record:
    """Return the value at each path under that path's key, without the paths that lead nowhere."""
    values = {key: value_at(value, path) for key, path in paths.items()}
    return {key: part for key, part in values.items() if part is not _ABSENT}


def _fields_beside(value: object, path: str) -> Record:
    """Return the fields of a request, such as its tools, that stand beside the prompt or the messages at a path."""
    parent = path.rpartition(".")[0]
    holder = decoded(value_at(value, parent))
    fields = dict(holder) if isinstance(holder, dict) else {}
    if parent and isinstance(value, dict):  # a table flattens a request into columns such as `body.tools`
        for key, part in value.items():
            if str(key).lower().startswith(f"{parent}."):
                fields[key[len(parent) + 1 :]] = part
    return {key: part for key, part in as_object(nested(fields)).items() if key in REQUEST_FIELDS}


def _overridden_keys(mapped: Record) -> set[str]:
    """Return the conventional keys that would otherwise be read in place of the mapped columns."""
    keys: set[str] = set()
    if "response" in mapped:
        keys.update(ANSWER_KEYS)
    if mapped.keys() & {"prompt", "messages", "text"}:
        keys.update(LAYOUT_KEYS, ("context", "history", "instances"))
    return keys


def _require_column_key(key: str) -> None:
    if key in COLUMNS:
        return
    (closest,) = difflib.get_close_matches(key, COLUMNS, n=1, cutoff=0)
    raise InputError(
        f"`columns` has an unknown key `{key}`",
        f"Did you mean `{closest}`? Write it as {{prompt: YOUR_COLUMN}}, with these keys: {', '.join(COLUMNS)}.",
    )
