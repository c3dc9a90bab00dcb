"""The layouts in which datasets store a conversation. Keys are matched in any letter case."""

import re
from collections.abc import Callable
from typing import Any

from drafthead.data.conversation import STYLES, Conversation, Message, encodable

Record = dict[str, Any]
ROLES = ("system", "user", "assistant")


class LayoutError(Exception):
    """A cause and a cure, to which the reader adds the file and the line."""


def to_conversation(value: object) -> Conversation | None:
    """The conversation in a record, or None if its prompt is blank."""
    record = _lowered({"prompt": value} if isinstance(value, str) else value, "a record")
    layout = next((key for key in LAYOUTS if record.get(key) is not None), None)
    if layout is None and LAYOUTS.keys() & record.keys():  # null, as tables export a blank
        return None
    if layout is None:
        raise LayoutError(
            f"no prompt in this record (its keys: {', '.join(record) or 'none'})",
            f"Give each record one of: {', '.join(LAYOUTS)}.",
        )
    messages = LAYOUTS[layout](record)
    prompts = [message.content for message in messages if message.role == "user"]
    if not prompts or not all(prompt.strip() for prompt in prompts):
        return None
    if (system := _text(record, "system")) and messages[0].role != "system":
        messages.insert(0, Message("system", system))
    if messages[-1].role != "assistant":
        messages.append(Message("assistant", ""))
    style = re.sub(r"[ _]", "-", str(record.get("style")).strip().lower())
    return Conversation(tuple(messages), _text(record, "task", "category") or "all", style if style in STYLES else None)


def _messages(record: Record, key: str = "messages") -> list[Message]:
    messages = []
    for item in _list(record, key):
        message = _lowered(item, "a message")
        role = _text(message, "role").strip().lower()
        if role == "tool" or record.get("tools") or message.get("tool_calls") or message.get("function_call"):
            raise LayoutError("tool calls cannot be read", "Leave out the conversations that use tools.")
        if role not in ROLES:
            raise LayoutError(f"a message has the role {role!r}", f"Use one of: {', '.join(ROLES)}.")
        messages.append(Message(role, _text(message, "content")))
    return messages


def _turns(record: Record) -> list[Message]:
    prompts = [_text({"turns": turn}, "turns") for turn in _list(record, "turns")]
    return [message for prompt in prompts for message in _exchange(prompt, "")]


def _alpaca(record: Record) -> list[Message]:
    parts = [part for part in (_text(record, "instruction"), _text(record, "input")) if part.strip()]
    return _exchange("\n\n".join(parts), _text(record, "output", "response"))


def _prompt(record: Record) -> list[Message]:
    if isinstance(record["prompt"], list):
        return _messages(record, "prompt")
    return _exchange(_text(record, "prompt"), _text(record, "completion", "response"))


def _exchange(prompt: str, answer: str) -> list[Message]:
    return [Message("user", prompt), Message("assistant", answer)]


# Each layout under the key that gives it away.
LAYOUTS: dict[str, Callable[[Record], list[Message]]] = {
    "messages": _messages,
    "turns": _turns,
    "instruction": _alpaca,
    "prompt": _prompt,
}


def _lowered(value: object, what: str) -> Record:
    if not isinstance(value, dict):
        raise LayoutError(f"{what} is not a JSON object", 'Write it as {"key": "text", ...}.')
    return {key.strip().lower(): item for key, item in value.items()}


def _list(record: Record, key: str) -> list[Any]:
    if not isinstance(items := record[key], list):
        raise LayoutError(f"`{key}` is not a list", "Write it as [...], with one entry for each.")
    return items


def _text(record: Record, *keys: str) -> str:
    """The first of these keys that has a value."""
    for key in keys:
        if isinstance(value := record.get(key), list | dict):
            raise LayoutError(f"`{key}` is not text", "Give it as one string.")
        if value is not None:
            return encodable(str(value))
    return ""
