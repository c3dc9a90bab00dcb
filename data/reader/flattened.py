"""Nest the columns into which a table has flattened a request or a response, such as `body.messages`."""

import json
from contextlib import suppress
from typing import Any

from drafthead.data.reader.apis import NESTED_FIELDS
from drafthead.data.reader.apis.envelopes import REQUEST_KEYS, RESPONSE_KEYS
from drafthead.data.reader.unusable import MAX_NESTING
from drafthead.data.reader.values import as_flag, decoded, first_present, is_blank, is_null, with_lowercase_keys

# The fields that APIs give as objects. Any other name with a dot is a table's own.
_OBJECTS = frozenset(
    (
        *(*REQUEST_KEYS, *RESPONSE_KEYS, *NESTED_FIELDS),
        *("reasoning", "thinking", "output_config", "chat_template_kwargs", "tool_choice", "function_call"),
        *("response_format", "structured_outputs", "guided_json", "format", "promptvariables", "message", "error"),
        *("toolconfig", "tool_config", "generationconfig", "generation_config", "config"),
        *("systeminstruction", "system_instruction"),
    )
)
_REQUESTS_IN_INPUT = ("input.messages", "input.contents", "input.inputbodyjson")
_STORED_IDS = {"prompt.id": "pmpt_", "conversation.id": "conv_"}
# Within these objects, the text of a cell may stand for a number or a truth value.
_TYPED_OBJECTS = ("chat_template_kwargs", "thinkingconfig", "thinking_config")


def nested(row: object) -> object:
    """Return a row with an object for each field that is spread over columns with dots in their names."""
    if not isinstance(row, dict) or not any("." in str(key) for key in row):
        return row
    record = with_lowercase_keys(row)
    heads = {head for head in _OBJECTS if is_blank(record.get(head)) or is_null(record[head])}
    if first_present(record, *RESPONSE_KEYS) is not None:  # beside an answer, `output.tokens` is none
        heads.difference_update(RESPONSE_KEYS)
    if not any(key.startswith(_REQUESTS_IN_INPUT) for key in record):
        heads.discard("input")
    objects: dict[str, Any] = {}
    for key, cell in row.items():
        name = str(key).strip().lower()
        head, *path = str(key).strip().split(".", MAX_NESTING)
        is_stored_id = name in _STORED_IDS and str(cell).startswith(_STORED_IDS[name])
        is_field = head.lower() in heads or is_stored_id or name.startswith("text.format.")
        if path and is_field and not is_blank(cell) and not is_null(cell):
            _put(objects, [head.lower(), *path], cell)
    return record | objects


def _put(objects: dict[str, Any], path: list[str], cell: object) -> None:
    *parents, name = path
    for parent in parents:
        if not isinstance(objects.get(parent), dict):
            objects[parent] = {}
        objects = objects[parent]
    is_typed = any(parent.lower() in _TYPED_OBJECTS for parent in parents)
    objects[name] = _typed(cell) if is_typed and isinstance(cell, str) else cell


def _typed(cell: str) -> object:
    if (flag := as_flag(cell)) is not None:
        return flag
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    return decoded(cell)
