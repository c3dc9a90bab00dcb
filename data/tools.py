"""Tool use in a shape that a template accepts: with ids, or spelt out as text."""

import json
import re
from collections.abc import Sequence

from drafthead.data.conversation import Message, ToolCall
from drafthead.files import digest

ANY_ID, SHORT_ID = ".+", "[A-Za-z0-9]{9}"  # the second is the strictest demand known, Mistral's


def has_result(messages: Sequence[Message], index: int) -> bool:
    """Whether a logged result answers this turn. Another call in its place would not match that result."""
    return index + 1 < len(messages) and messages[index + 1].role == "tool"


def with_ids(messages: Sequence[Message], pattern: str = SHORT_ID) -> list[Message]:
    """Each call gets an id that fits, and each result the id and name of its call: by id, or else in order."""
    found: list[Message] = []
    waiting: list[tuple[str, ToolCall]] = []
    for message in messages:
        if message.tool_calls:
            calls = tuple(
                call if re.fullmatch(pattern, call.id) else call._replace(id=digest([len(found), i, call])[:9])
                for i, call in enumerate(message.tool_calls)
            )
            waiting = [(old.id, call) for old, call in zip(message.tool_calls, calls, strict=True)]
            message = message._replace(tool_calls=calls)
        elif message.role == "tool" and waiting:
            _, call = waiting.pop(next((i for i, (old, _) in enumerate(waiting) if old == message.tool_call_id), 0))
            message = message._replace(tool_call_id=call.id, name=message.name or call.name)
        found.append(message)
    return found


def definitions_as_text(messages: Sequence[Message], tools: str) -> list[Message]:
    """Before the first system or user message's text, as a template may refuse a system turn."""
    lines = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in json.loads(tools))
    first = next(i for i, message in enumerate(messages) if message.role != "assistant")
    content = f"You may call these tools:\n<tools>\n{lines}\n</tools>\n\n{messages[first].content}"
    return [*messages[:first], messages[first]._replace(content=content), *messages[first + 1 :]]


def calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Calls join the answer's text. Results join the user's turn, so that the roles still alternate."""
    found: list[Message] = []
    for i, message in enumerate(messages):
        parts = [message.content] if message.content else []
        for name, arguments, _ in message.tool_calls:
            parts.append(f'<tool_call>\n{{"name": "{name}", "arguments": {arguments or "{}"}}}\n</tool_call>')
        if message.role == "tool":
            message, parts = Message("user", ""), [f"<tool_response>\n{message.content}\n</tool_response>"]
        if message.role == "user" and i and messages[i - 1].role == "tool":
            parts.insert(0, found.pop().content)
        found.append(message._replace(content="\n".join(parts), tool_calls=()))
    return found
