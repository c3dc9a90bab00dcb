"""Read the values within a record alike, however a file's format has stored them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from drafthead.data.chat.conversation import encodable
from drafthead.data.reader.unusable import MAX_NESTING, MAX_RECORD, NOT_TEXT, TOO_BIG, Unusable

Record = dict[str, Any]
MAX_PYTHON_LITERAL = 1_000_000  # characters, as Python's parser takes far more memory than JSON's
_NULLS = ("null", "NULL", "Null", "None", "\\N", "NaN", "nan", "<NA>")  # but APIs give "none" a meaning
_COUNT = re.compile(r"\d[\d,.'\s]*(e\+?\d+)?", re.I)  # also as a spreadsheet formats it


def with_lowercase_keys(record: dict[Any, Any]) -> Record:
    """Return a copy of an object whose keys are lowercase and have no spaces around them."""
    return {str(key).strip().lower(): value for key, value in record.items()}


def is_blank(value: object) -> bool:
    """Return whether a value is missing, empty or only whitespace."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict):
        return not value
    is_nan = value != value  # which pandas writes for a missing value
    return value is None or is_nan


def is_null(value: object) -> bool:
    """Return whether a value is a word that databases and programs write into a cell without a value."""
    return isinstance(value, str) and value in _NULLS


def is_count(value: object) -> bool:
    """Return whether a value is a number that is not negative, possibly as text."""
    return isinstance(value, int | float | str) and _COUNT.fullmatch(str(value)) is not None


def first_present(record: Record, *keys: str) -> Any:
    """Return the first of these keys' values that is not blank, or None."""
    for key in keys:
        if key in record and not is_blank(record[key]):
            return record[key]
    return None


def as_text(value: object) -> str:
    """Return a string or a number as text that a tokenizer takes, and "" for a missing value."""
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise Unusable(TOO_BIG)
        return value if value.isascii() else encodable(value)
    if isinstance(value, list | tuple | dict | bytes):
        raise Unusable(NOT_TEXT)
    return "" if is_blank(value) else str(value)


def as_json(value: object) -> str:
    """Return a value as JSON text, spelt as chat templates write it."""
    if _nests_too_deeply(value):
        raise Unusable(TOO_BIG)
    return as_text(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))


def decoded(value: Any) -> Any:
    """Return the list or object that a cell holds as JSON, or as pandas prints it. Any other value stays as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    if value.startswith(("[", "{'")) and "'" in value and len(value) < MAX_PYTHON_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def as_object(value: object) -> Record:
    """Return the object that a value holds, possibly as JSON text, with lowercase keys. Any other value gives {}."""
    value = decoded(value)
    return with_lowercase_keys(value) if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    """Return the entries of a value that holds none, one or a list of them, possibly as JSON text."""
    if value in (None, "null"):
        return []
    value = decoded(value)
    if is_blank(value):
        return []
    if isinstance(value, list):
        return [decoded(item) for item in value]
    return [value]


def as_flag(value: object) -> bool | None:
    """Return the truth value that a field or a table's cell holds, or None if it holds none."""
    return {"true": True, "false": False}.get(str(value).lower())


def _nests_too_deeply(value: object) -> bool:
    values_at_depth = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in values_at_depth if isinstance(item, list | dict)]
        if not containers:
            return False
        values_at_depth = []
        for container in containers:
            values_at_depth.extend(container.values() if isinstance(container, dict) else container)
    return True
