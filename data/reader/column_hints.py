"""Guess the `columns` of a record that no layout fits. The guess is only suggested in an error, and never applied."""

import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from drafthead.data.reader.columns import value_at
from drafthead.data.reader.messages import CONTENT_KEYS, ROLE_KEYS, ROLES
from drafthead.data.reader.schemas import SYSTEM_KEYS
from drafthead.data.reader.values import decoded

KeyPath = tuple[str, ...]
MAX_DEPTH = 6
_PROMPT_NAME = re.compile(r"user|human|prompt|quest|instruct|query|input|request|^(q|src|source)$", re.I)
_ANSWER_NAME = re.compile(r"bot|assist|gpt|answer|respon|reply|output|complet|chosen|best|^(a|tgt|target)$", re.I)
_SYSTEM_NAME = re.compile(r"^sys(tem)?([\W_]|$)|^system(prompt|message|instruction)|^preamble$", re.I)
_LABEL_NAME = re.compile(r"(^|[\W_])(id|idx|uuid|url|date|time|name|lang|type|task|category|system|tags?)$", re.I)


def guess_columns(record: object) -> dict[str, str]:
    """Return `columns` that may read this record, or an empty mapping if nothing in it could be a prompt."""
    texts = dict(_texts_by_path(record, path=(), depth=MAX_DEPTH))
    system_paths = [path for path in texts if _SYSTEM_NAME.search(path[-1])]
    texts = {path: text for path, text in texts.items() if path not in system_paths}
    columns = _guess_messages(record, texts) or _guess_prompt_and_response(record, texts)
    for path in system_paths:
        is_label = _LABEL_NAME.search(path[-1]) or path[-1].lower() == "system_fingerprint"
        if columns and not is_label and path[-1].lower() not in SYSTEM_KEYS:  # a conventional name needs no entry
            return columns | {"system": ".".join(path)}
    return columns


def as_override(columns: Mapping[str, str]) -> str:
    """Return the command-line argument that sets `data.columns` to this mapping."""
    flow = yaml.safe_dump(dict(columns), default_flow_style=True, sort_keys=False, allow_unicode=True, width=10_000)
    return shlex.quote(f"data.columns={flow.strip()}")


def _guess_messages(record: object, texts: dict[KeyPath, str]) -> dict[str, str]:
    """Look for a list of objects in which one key holds a role, such as "user"."""
    for role_path, text in texts.items():
        list_path = role_path[:-1]
        if not (list_path and text.lower() in ROLES and _is_list_at(record, role_path)):
            continue
        siblings = [path for path in texts if path[: len(list_path)] == list_path and path != role_path]
        content_path = max(
            siblings, key=lambda path: (path[-1].lower() in CONTENT_KEYS, len(texts[path])), default=role_path
        )
        columns = {"messages": ".".join(list_path)}
        for key, name in (("role", role_path[-1]), ("content", ".".join(content_path[len(list_path) :]))):
            if name not in (*ROLE_KEYS, *CONTENT_KEYS):  # a conventional name needs no entry
                columns[key] = name
        return columns
    return {}


def _guess_prompt_and_response(record: object, texts: dict[KeyPath, str]) -> dict[str, str]:
    """Go by the names of the keys, or else take the two longest texts in the record's own order."""
    paths = [path for path in texts if not _LABEL_NAME.search(path[-1])]
    by_length = sorted(paths, key=lambda path: -len(texts[path]))
    answer = next((path for path in by_length if _ANSWER_NAME.search(path[-1])), None)
    two_longest = [path for path in paths if path in by_length[:2] and path != answer]
    named_prompts = [path for path in by_length if _PROMPT_NAME.search(path[-1]) and path != answer]
    if not named_prompts and not two_longest:
        return {}
    prompt = (named_prompts or two_longest)[0]
    if not named_prompts and len(prompt) == 1 and _is_list_at(record, prompt):
        return {"messages": prompt[0]}  # a list of strings, in which the two sides take turns
    columns = {"prompt": ".".join(prompt)}
    if answer is None:
        answer = next((path for path in two_longest if path != prompt), None)
    if answer is not None:
        columns["response"] = ".".join(answer)
    return columns


def _texts_by_path(value: Any, path: KeyPath, depth: int) -> Iterator[tuple[KeyPath, str]]:
    """Yield each text in a value with the keys that lead to it. A list's first item stands for all."""
    value = decoded(value)
    if isinstance(value, str) and path and value.strip():
        yield path, value
    elif isinstance(value, dict) and depth:
        for key, part in value.items():
            name = str(key).strip()
            if _may_be_column_name(name):
                yield from _texts_by_path(part, (*path, name), depth - 1)
    elif isinstance(value, list) and value and depth:
        yield from _texts_by_path(value[0], path, depth - 1)


def _may_be_column_name(key: str) -> bool:
    """Return False for a sentence, which becomes a key when a table has no header."""
    return len(key) <= 60 and len(key.split()) <= 4 and "?" not in key


def _is_list_at(record: object, path: KeyPath) -> bool:
    return isinstance(value_at(record, ".".join(path).lower()), list)
