"""Tell a log's metadata from text, where both go by the same keys: `context`, `input` and `output`."""

import re

from drafthead.data.reader.schemas import LIST_KEYS, PROMPT_KEYS
from drafthead.data.reader.values import Record, as_object, first_present, is_blank, is_count

# Alpaca's `input` and `output` may well be numbers. Beside any of these prompts, such a pair counts tokens.
_LOGGED_PROMPT_KEYS = tuple(key for key in PROMPT_KEYS if key not in ("instruction", "input"))
_NO_COUNT = re.compile(r"nan|inf|n/?a|null|none|-|#\S+", re.I)  # as programs and spreadsheets write a gap


def metadata_keys(record: Record) -> list[str]:
    """Return the keys that would be read as text beside the record's prompt, though they hold a log's metadata."""
    if record.keys().isdisjoint(PROMPT_KEYS) or first_present(record, *LIST_KEYS):
        return []
    keys = []
    # An object of lists is how `datasets` stores a list of passages with their titles.
    context = record.get("context")
    if is_count(context) or not all(isinstance(value, list) for value in as_object(context).values()):
        keys.append("context")
    if _has_token_counts(record):
        keys += ["input", "output"]
    return keys


def _has_token_counts(record: Record) -> bool:
    if record.keys().isdisjoint(_LOGGED_PROMPT_KEYS) or first_present(record, "instruction"):
        return False
    if is_blank(record.get("input")) or "output" not in record:
        return False
    cells = (record["input"], record["output"])
    return all(is_count(cell) or is_blank(cell) or _NO_COUNT.fullmatch(str(cell)) for cell in cells)
