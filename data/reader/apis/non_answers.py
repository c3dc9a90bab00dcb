"""Recognise what a log holds in the place of an answer: a raw stream, or the body of an error."""

import re

from drafthead.data.reader.values import Record, as_flag, as_list, as_object, decoded

STATUS_KEYS = ("status", "status_code", "statuscode", "status code", "http_status", "response_status", "response_code")
_ERROR_STATUS = re.compile(r"[45]\d\d(\.0)?(\s.*)?|error", re.I)
# Server-sent events, whose first data may follow comments and other fields.
_EVENTS = re.compile(r"\s*+((:|event:|id:|retry:).*+\s++)*+data: ?(\{\s*[\"}.]|\[DONE\])")
_EVENT_TYPE = re.compile(r"message_(start|delta)|content_block_\w+|response\.[\w.]+")
_EVENT_KEYS = ("messagestart", "contentblockdelta")


def has_error_status(record: Record) -> bool:
    """Return whether a row says that its request has failed."""
    return any(_ERROR_STATUS.fullmatch(str(record[key])) for key in STATUS_KEYS if key in record)


def is_non_answer(response: object) -> bool:
    """Return whether a logged response is a stream, a piece of one, or an API's error."""
    value = decoded(response)
    if isinstance(value, str):
        first_line, _, rest = value.strip().partition("\n")
        return _EVENTS.match(value) is not None or (bool(rest) and _is_chunk(as_object(first_line), is_alone=False))
    if isinstance(value, list):
        return any(_is_chunk(as_object(item), is_alone=False) or _EVENTS.match(str(item)) for item in value[:2])
    fields = as_object(value)
    return _is_chunk(fields, is_alone=True) or _is_error(fields)


def _is_chunk(fields: Record, *, is_alone: bool) -> bool:
    """Return whether an object is a piece of a stream. Some pieces look like a whole response, if they stand alone."""
    choices = [as_object(choice) for choice in as_list(fields.get("choices"))]
    if any("delta" in choice and "message" not in choice for choice in choices):
        return True
    if _EVENT_TYPE.fullmatch(str(fields.get("type"))) or not fields.keys().isdisjoint(_EVENT_KEYS):
        return True
    has_text = "role" in as_object(fields.get("message")) or ("response" in fields and "model" in fields)
    if as_flag(fields.get("done")) is False and (has_text or (not is_alone and "response" in fields)):
        return True
    has_candidates = any(
        "parts" in as_object(as_object(item).get("content")) for item in as_list(fields.get("candidates"))
    )
    return not is_alone and (has_candidates or any("finish_reason" in choice for choice in choices))


def _is_error(fields: Record) -> bool:
    if fields.get("object") == "error":
        return True
    return "message" in as_object(fields.get("error")) and fields.keys() <= {"error", "type", "request_id"}
