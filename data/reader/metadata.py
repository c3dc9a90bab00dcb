"""Tell a log's metadata from text, where both go by the same keys, such as `context`, `input` and `output`."""

import re

from drafthead.data.reader.schemas import INSTRUCTION_KEYS, LIST_KEYS, PROMPT_KEYS
from drafthead.data.reader.values import Record, as_object, first_present, is_blank, is_count

# A data set's `input` and `output` may well be numbers. Beside one of these prompts, such a pair counts tokens.
_LOGGED_PROMPT_KEYS = tuple(key for key in PROMPT_KEYS if key not in ("instruction", "question", "problem", "input"))
# The columns that show a table to be a log.
_LOG_KEY = re.compile(
    r"@?(ts|time|timestamp|date|datetime|day|created|created.?at|(start|end).?time|request.?id|total)"
    r"|(latency|duration|cost)([\W_].*)?|total.?tokens"
)
_NO_COUNT = re.compile(r"nan|inf|n/?a|null|none|-|#\S+", re.I)  # as programs and spreadsheets write a gap
_ROUNDED_COUNT = re.compile(r"\d[\d,.]*\s?(k|m|tokens)", re.I)


def metadata_keys(record: Record) -> list[str]:
    """Return the keys that would be read as a prompt or an answer, though they hold a log's metadata."""
    keys = []
    if not record.keys().isdisjoint(PROMPT_KEYS) and not first_present(record, *LIST_KEYS):
        # An object of lists is how `datasets` stores a list of passages with their titles.
        context = record.get("context")
        if is_count(context) or not all(isinstance(value, list) for value in as_object(context).values()):
            keys.append("context")
    return keys + _token_count_keys(record)


def _token_count_keys(record: Record) -> list[str]:
    if first_present(record, "instruction", *INSTRUCTION_KEYS):
        return []
    for pair in (("input", "output"), ("prompt", "completion")):
        keys = [key for key in pair if not is_blank(record.get(key))]
        if pair[0] not in record or not keys or not all(_is_count_or_gap(record[key]) for key in keys):
            continue
        has_both_columns = pair[1] in record
        has_other_text = not record.keys().isdisjoint({*PROMPT_KEYS, *LIST_KEYS, "text"} - {pair[0]})
        if any(map(_LOG_KEY.fullmatch, record)) and (has_both_columns or has_other_text):
            return keys
        is_beside_logged_prompt = pair[0] == "input" and not record.keys().isdisjoint(_LOGGED_PROMPT_KEYS)
        if is_beside_logged_prompt and has_both_columns and "input" in keys:
            return keys
    return []


def _is_count_or_gap(cell: object) -> bool:
    return is_count(cell) or any(pattern.fullmatch(str(cell)) for pattern in (_NO_COUNT, _ROUNDED_COUNT))
