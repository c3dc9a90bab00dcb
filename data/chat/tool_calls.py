"""Tool calls and their results, with the ids that a client would have sent."""

import re
from collections.abc import Sequence

from drafthead.data.chat.conversation import Message, ToolCall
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
