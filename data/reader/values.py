"""The values within a record, however a file's format has stored them."""

import ast
import json
from contextlib import suppress
from typing import Any

from drafthead.data.chat.conversation import encodable
from drafthead.data.reader.unusable import MAX_NESTING, MAX_RECORD, NOT_TEXT, TOO_BIG, Unusable

Record = dict[str, Any]
MAX_LITERAL = 1_000_000  # Python's parser takes far more memory than JSON's


def lowered(record: dict[Any, Any]) -> Record:
    return {str(key).strip().lower(): value for key, value in record.items()}


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return not value if isinstance(value, list | dict) else value is None or value != value  # pandas writes NaN


def first(record: Record, *keys: str) -> Any:
    """The first of these keys' values that is not blank."""
    for key in keys:
        if key in record and not is_blank(record[key]):
            return record[key]
    return None


def text(value: object) -> str:
    if isinstance(value, str):
        if len(value) > MAX_RECORD:
            raise Unusable(TOO_BIG)
        return value if value.isascii() else encodable(value)
    if isinstance(value, list | tuple | dict | bytes):
        raise Unusable(NOT_TEXT)
    return "" if is_blank(value) else str(value)


def decoded(value: Any) -> Any:
    """The list or object that a cell holds as JSON, or as pandas prints it. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        printed = value.startswith(("[", "{'")) and "'" in value and len(value) < MAX_LITERAL
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value) if printed else value
    return value


def spelled(value: object) -> str:
    """JSON as chat templates write it."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, list | dict)]
        if not nested:
            return text(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))
        level = [item for items in nested for item in items]
    raise Unusable(TOO_BIG)
