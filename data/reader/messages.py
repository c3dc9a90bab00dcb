"""Lists of messages and of tools, as OpenAI, ShareGPT and their relatives write them."""

import json
from contextlib import suppress
from typing import Any

from drafthead.data.chat.conversation import Message, ToolCall
from drafthead.data.reader.unusable import BAD_ROLE, BAD_TOOL, NOT_TEXT, Unusable
from drafthead.data.reader.values import Record, decoded, first, is_blank, lowered, spelled, text

ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "text")
_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter customer",
    "assistant": "assistant gpt chatgpt bing bard bot model ai agent",
    "tool": "tool function observation ipython function_response tool_response",
    "call": "function_call tool_call",
}
ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_MEDIA = ("image", "audio", "video", "file", "document")


def read_messages(items: list[Any]) -> list[Message]:
    if all(isinstance(decoded(item), str) for item in items):  # the two sides take turns
        return [Message("assistant" if at % 2 else "user", text(item)) for at, item in enumerate(items)]
    messages: list[Message] = []
    for item in map(decoded, items):
        fields = lowered(item) if isinstance(item, dict) else {}
        role = ROLES.get(text(first(fields, *ROLE_KEYS)).strip().lower())
        if role is None:
            raise Unusable(BAD_ROLE)
        message = _message(role, fields)
        if role == "call" and messages and messages[-1].role == "assistant":  # ShareGPT splits such a turn
            before = messages.pop()
            message = before._replace(tool_calls=before.tool_calls + message.tool_calls)
        messages.append(message)
    return messages


def _message(role: str, fields: Record) -> Message:
    content = first(fields, *CONTENT_KEYS)
    if role == "tool":
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and _is_text(part) for part in content)
        result = spelled(content) if isinstance(content, list | dict) and not is_parts else _parts(content)[0]
        return Message(role, result, tool_call_id=text(fields.get("tool_call_id")), name=text(fields.get("name")))
    said, thought, calls = ("", "", _listed(content)) if role == "call" else _parts(content)
    if role in ("system", "user"):
        return Message(role, said)
    calls += _listed(first(fields, "tool_calls", "function_call"))
    reasoning = _parts(first(fields, "reasoning_content", "reasoning", "thinking"))[0] or thought
    context_only = fields.get("weight") == 0 or fields.get("loss") == 0
    return Message("assistant", said, reasoning, tuple(map(_call, calls)), context_only=context_only)


def _is_text(part: Record) -> bool:
    return str(part.get("type", "")).endswith("text") and ("text" in part or "value" in part)


def _parts(content: object) -> tuple[str, str, list[Any]]:
    """Its text, its reasoning and its tool calls."""
    if not isinstance(content, list):
        return text(content), "", []
    said, thought, calls = [], [], []
    for item in content:
        part = lowered(item) if isinstance(item, dict) else {"text": item}
        kind = str(part.get("type") or next(iter(part), "text")).lower()
        value = first(part, *CONTENT_KEYS, kind)
        if kind in ("reasoning", "thinking"):
            thought.append(text(value))
        elif kind in ("tool_call", "function_call"):
            calls += _listed(value or part)
        elif kind.endswith(("text", "value", "refusal")):
            said.append(text(value))
        elif not any(medium in kind for medium in _MEDIA):
            raise Unusable(NOT_TEXT)
    return "\n".join(filter(None, said)), "\n".join(filter(None, thought)), calls


def _listed(value: object) -> list[Any]:
    value = decoded(value)
    return [] if is_blank(value) else [decoded(item) for item in value] if isinstance(value, list) else [value]


def _function(entry: object) -> Record:
    """A call or a definition, with or without OpenAI's wrapping."""
    function = decoded(entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable(BAD_TOOL)
    return function


def _call(entry: Any) -> ToolCall:
    function = _function(entry)
    arguments = first(function, "arguments", "parameters", "args")
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):  # some logs encode them twice
            arguments = json.loads(arguments)
    written = "{}" if is_blank(arguments) else text(arguments) if isinstance(arguments, str) else spelled(arguments)
    return ToolCall(text(function["name"]), written, text(entry.get("id")))


def read_tools(value: object) -> str:
    if value in (None, "null"):
        return ""
    functions = [
        {key: decoded(part) if key == "parameters" else part for key, part in function.items() if key != "type"}
        for function in map(_function, _listed(value))
    ]
    return spelled([{"type": "function", "function": function} for function in functions]) if functions else ""
