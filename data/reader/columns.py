"""`columns`: where a layout that is no convention keeps its text, and a guess at that for the error message."""

import difflib
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from drafthead.data.reader.messages import CONTENT_KEYS, ROLE_KEYS, ROLES
from drafthead.data.reader.schemas import ANSWER_KEYS, LAYOUT_KEYS, LIST_KEYS, as_record
from drafthead.data.reader.values import Record, decoded, first, lowered
from drafthead.errors import InputError

COLUMNS = ("prompt", "input", "response", "messages", "role", "content", "text", "system", "tools", "task", "style")
_ABSENT = object()
_ASKS = re.compile(r"user|human|prompt|quest|instruct|query|input|request|^(q|src|source)$", re.I)
_ANSWERS = re.compile(r"bot|assist|gpt|answer|respon|reply|output|complet|chosen|best|^(a|tgt|target)$", re.I)
_LABELS = re.compile(r"(^|[\W_])(id|idx|uuid|url|date|time|name|lang|type|task|category|system|tags?)$", re.I)


class Columns:
    """A record that lacks a column is read as it is, so that one mapping can serve sources of several layouts."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.paths = {key.strip().lower(): path.strip().lower() for key, path in columns.items()}
        if unknown := next((key for key in self.paths if key not in COLUMNS), None):
            raise InputError(
                f"`columns` has an unknown key `{unknown}`",
                f"Did you mean `{difflib.get_close_matches(unknown, COLUMNS, 1, 0)[0]}`? Write it as "
                f"{{prompt: YOUR_COLUMN}}, with these keys: {', '.join(COLUMNS)}.",
            )
        self.within = {key: self.paths.pop(key) for key in ("role", "content") if key in self.paths}
        self.unseen = set(self.paths.values())
        self.header_names = {*LAYOUT_KEYS, *self.unseen, *(path.partition(".")[0] for path in self.unseen)}

    def apply(self, value: object) -> object:
        if not self.paths and not self.within:
            return value
        found = {key: part for key, path in self.paths.items() if (part := _at(value, path)) is not _ABSENT}
        self.unseen.difference_update(self.paths[key] for key in found)
        if len(found) < len(self.paths) and "messages" not in self.paths and first(as_record(value), *LIST_KEYS):
            return value  # another source's chat, which happens to have one of the names
        replaced = list(ANSWER_KEYS) if "response" in found else []
        if found.keys() & {"prompt", "messages", "text"}:
            replaced += [*LAYOUT_KEYS, "context", "history", "instances"]
        if isinstance(found.get("prompt"), list):
            found["turns"] = found.pop("prompt")
        record = {key: part for key, part in as_record(value).items() if key not in replaced} | found
        for key in LAYOUT_KEYS if self.within else ():
            if isinstance(items := decoded(record.get(key)), list):
                record[key] = [self._message(item) if isinstance(item, dict) else item for item in items]
        return record

    def _message(self, item: Record) -> Record:
        found = {key: part for key, path in self.within.items() if (part := _at(item, path)) is not _ABSENT}
        return lowered(item) | found


def _at(value: Any, path: str) -> Any:
    """Follow `a.b`. Within a list, a number takes one item and a name takes that key of every item."""
    if not path:
        return value
    value, (step, _, rest) = decoded(value), path.partition(".")
    if isinstance(value, dict):
        record = lowered(value)
        # A key may hold dots.
        key = max((key for key in record if f"{path}.".startswith(f"{key}.")), key=len, default=None)
        return _ABSENT if key is None else _at(record[key], path[len(key) + 1 :])
    if not isinstance(value, list):
        return _ABSENT
    if re.fullmatch(r"-?\d{1,9}", step):
        return _at(value[int(step)], rest) if -len(value) <= int(step) < len(value) else _ABSENT
    found = [_at(item, path) if isinstance(item, dict) else _ABSENT for item in value]
    return _ABSENT if all(one is _ABSENT for one in found) else [None if one is _ABSENT else one for one in found]


def guess_columns(record: object) -> dict[str, str]:
    """By the names of its keys, or else by the length of their text. Empty if nothing could be a prompt."""
    leaves = dict(_leaves(record, ()))
    for path, said in leaves.items():
        if len(path) > 1 and said.lower() in ROLES and isinstance(_at(record, ".".join(path).lower()), list):
            beside = [other for other in leaves if other[: len(path) - 1] == path[:-1] and other != path]
            content = max(beside, key=lambda one: (one[-1].lower() in CONTENT_KEYS, len(leaves[one])), default=path)
            inner = {"role": path[-1], "content": ".".join(content[len(path) - 1 :])}
            usual = (*ROLE_KEYS, *CONTENT_KEYS)
            return {"messages": ".".join(path[:-1])} | {key: name for key, name in inner.items() if name not in usual}
    texts = [path for path in leaves if not _LABELS.search(path[-1])]
    longest = sorted(texts, key=lambda path: -len(leaves[path]))
    answer = next((path for path in longest if _ANSWERS.search(path[-1])), None)
    others = [path for path in texts if path != answer and path in longest[:2]]
    prompt = next((path for path in longest if _ASKS.search(path[-1]) and path != answer), next(iter(others), None))
    if prompt is None:
        return {}
    if not _ASKS.search(prompt[-1]) and isinstance(_at(record, ".".join(prompt).lower()), list) and len(prompt) == 1:
        return {"messages": prompt[0]}  # a list of strings, in which the two sides take turns
    answer = answer or next((path for path in others if path != prompt), None)
    return {"prompt": ".".join(prompt)} | ({"response": ".".join(answer)} if answer else {})


def _leaves(value: Any, path: tuple[str, ...], depth: int = 6) -> Iterator[tuple[tuple[str, ...], str]]:
    value = decoded(value)
    if isinstance(value, str) and value.strip() and path:
        yield path, value
    elif isinstance(value, dict) and depth:
        for key, part in value.items():
            if len(name := str(key).strip()) <= 60 and len(name.split()) <= 4 and "?" not in name:  # or it is no header
                yield from _leaves(part, (*path, name), depth - 1)
    elif isinstance(value, list) and value and depth:
        yield from _leaves(value[0], path, depth - 1)


def as_override(columns: Mapping[str, str]) -> str:
    flow = yaml.safe_dump(dict(columns), default_flow_style=True, sort_keys=False, allow_unicode=True, width=10_000)
    return shlex.quote(f"data.columns={flow.strip()}")
