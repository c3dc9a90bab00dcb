"""Read lists of messages and of tools, as OpenAI, ShareGPT and their relatives write them."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from drafthead.data.chat.conversation import Message, ToolCall
from drafthead.data.reader.unusable import BAD_ROLE, BAD_TOOL, NOT_TEXT, UnappliedField, Unusable, builtin_tool_error
from drafthead.data.reader.values import (
    Record,
    as_json,
    as_list,
    as_text,
    decoded,
    first_present,
    is_blank,
    with_lowercase_keys,
)

ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text")
# Each spelling of a role, with the role that it stands for. "call" is ShareGPT's message that holds only a tool call.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "agent"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_MEDIA = ("image", "audio", "video", "file", "document")
_PAYLOAD_KEYS = ("image_url", "file_data", "file_id", "source", "data")  # beside the key that a part's type names


class _Content(NamedTuple):
    """A message's content, sorted by the types of its parts."""

    text: str
    reasoning: str
    calls: list[Any]


def read_messages(items: list[Any]) -> list[Message]:
    """Return the messages of a list of objects with roles, or of bare strings in which the two sides take turns."""
    if all(isinstance(decoded(item), str) for item in items):
        return [Message("assistant" if index % 2 else "user", as_text(item)) for index, item in enumerate(items)]
    messages: list[Message] = []
    for item in map(decoded, items):
        fields = with_lowercase_keys(item) if isinstance(item, dict) else {}
        role = role_of(fields)
        if role is None:
            raise Unusable(BAD_ROLE)
        message = _read_message(role, fields)
        if role == "call" and messages and messages[-1].role == "assistant":  # ShareGPT splits such a turn
            previous = messages.pop()
            message = previous._replace(tool_calls=previous.tool_calls + message.tool_calls)
        messages.append(message)
    return messages


def read_tools(value: object) -> str:
    """Return tool definitions as a JSON list in OpenAI's shape, or "" if there are none."""
    tools = []
    for entry in as_list(value):
        if _is_builtin_tool(entry):
            raise builtin_tool_error()
        function = {key: part for key, part in _unwrap_function(entry).items() if key != "type"}
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"])
        tools.append({"type": "function", "function": function})
    return as_json(tools) if tools else ""


def read_call(entry: Any) -> ToolCall:
    """Return a tool call, with or without OpenAI's wrapping."""
    function = _unwrap_function(entry)
    arguments = _read_arguments(first_present(function, "arguments", "parameters", "args"))
    return ToolCall(name=as_text(function["name"]), arguments=arguments, id=as_text(entry.get("id")))


def role_of(fields: Record) -> str | None:
    """Return the role of a message whose keys are in lower case, or None if it has no known one."""
    return ROLES.get(str(first_present(fields, *ROLE_KEYS)).strip().lower())


def media_of(fields: Record) -> list[str]:
    """Return the kind of each medium that is dropped from a message, whose keys are in lower case."""
    content = first_present(fields, *CONTENT_KEYS)
    parts = content if isinstance(content, list) else []
    if role_of(fields) == "tool":
        parts = list(filter(_is_media_part, parts))
    media = [medium for medium in map(_medium_of, parts) if medium]
    images = fields.get("images")  # as Ollama keeps them
    if isinstance(images, list):
        media += ["image"] * len(images)
    return media


def _medium_of(part: object) -> str | None:
    """Return the kind of medium that a part of a message's content holds, or None if it holds none."""
    if not isinstance(part, dict):
        return None
    part_type = _type_of(with_lowercase_keys(part))
    return next((medium for medium in _MEDIA if medium in part_type), None)


def _read_message(role: str, fields: Record) -> Message:
    raw_content = first_present(fields, *CONTENT_KEYS)
    if role == "tool":
        result = _read_tool_result(raw_content)
        return Message(role, result, tool_call_id=as_text(fields.get("tool_call_id")), name=as_text(fields.get("name")))
    name = as_text(fields["name"]) if isinstance(fields.get("name"), str) and role != "call" else ""
    if role in ("system", "user"):
        return Message(role, _read_content(raw_content).text, name=name)
    content = _Content("", "", calls=as_list(raw_content)) if role == "call" else _read_content(raw_content)
    calls = content.calls + as_list(first_present(fields, "tool_calls", "function_call"))
    reasoning = _read_content(first_present(fields, "reasoning_content", "reasoning", "thinking")).text
    return Message(
        "assistant",
        content.text,
        reasoning=reasoning or content.reasoning,
        tool_calls=tuple(map(read_call, calls)),
        name=name,
        context_only=fields.get("weight") == 0 or fields.get("loss") == 0,
    )


def _read_tool_result(content: object) -> str:
    """Return a tool's result as text. Data that is not a list of text parts is written as JSON. Media are dropped."""
    if isinstance(content, list):
        content = [part for part in content if not _is_media_part(part)]
        if any(isinstance(part, dict) and part.get("type") == "tool_reference" for part in content):
            raise UnappliedField("tool_reference", "A tool's result is read only as text. Leave out such requests.")
    has_only_text_parts = isinstance(content, list) and all(map(_is_text_part, content))
    if isinstance(content, list | dict) and not has_only_text_parts:
        return as_json(content)
    return _read_content(content).text


def _is_media_part(item: object) -> bool:
    """Return whether an item of a tool's result is an API's part for a medium, and not data such as a file's entry."""
    if not (isinstance(item, dict) and "type" in item and _medium_of(item)):
        return False
    return not item.keys().isdisjoint({str(item["type"]), *_PAYLOAD_KEYS})


def _is_text_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return str(part.get("type", "")).endswith("text") and ("text" in part or "value" in part)


def _read_content(content: object) -> _Content:
    """Read content that is one text or a list of typed parts. Media are dropped."""
    if not isinstance(content, list):
        return _Content(as_text(content), reasoning="", calls=[])
    texts: list[str] = []
    reasonings: list[str] = []
    calls: list[Any] = []
    for item in content:
        part = with_lowercase_keys(item) if isinstance(item, dict) else {"text": item}
        part_type = _type_of(part)
        value = first_present(part, *CONTENT_KEYS, part_type)
        if part_type in ("reasoning", "thinking"):
            reasonings.append(as_text(value))
        elif part_type in ("tool_call", "function_call"):
            calls += as_list(value or part)
        elif part_type.endswith(("text", "value", "refusal")):
            texts.append(as_text(value))
        elif not _medium_of(part):
            raise Unusable(NOT_TEXT)
    return _Content(_join_lines(texts), reasoning=_join_lines(reasonings), calls=calls)


def _type_of(part: Record) -> str:
    """Return the type of a part of a message's content. One that names none goes by its first key with a value."""
    filled_keys = (key for key, value in part.items() if value is not None)
    return str(part.get("type") or next(filled_keys, "text")).lower()


def _join_lines(texts: list[str]) -> str:
    return "\n".join(text for text in texts if text)


def _unwrap_function(entry: object) -> Record:
    """Return the function of a call or a definition, with or without OpenAI's wrapping."""
    function = decoded(entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable(BAD_TOOL)
    return function


def _is_builtin_tool(entry: object) -> bool:
    if not isinstance(entry, dict) or entry.get("type") in (None, "function"):
        return False
    return entry.keys().isdisjoint(("function", "parameters"))


def _read_arguments(arguments: object) -> str:
    """Return a call's arguments as JSON in one spelling. Text that is no JSON stays as it is."""
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):  # some logs encode them twice
            arguments = json.loads(arguments)
    if is_blank(arguments):
        return "{}"
    return as_text(arguments) if isinstance(arguments, str) else as_json(arguments)
