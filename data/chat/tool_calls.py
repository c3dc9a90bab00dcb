"""Match tool calls with their results, under the ids that a client would have sent."""

import re
from collections.abc import Sequence

from drafthead.data.chat.conversation import Message, ToolCall
from drafthead.files import digest

# Patterns for the ids that a template takes.
ANY_ID = ".+"
SHORT_ID = "[A-Za-z0-9]{9}"  # the strictest demand known, Mistral's


def has_result(messages: Sequence[Message], index: int) -> bool:
    """Return whether a logged result follows the answer at `index`. Another call there would not match that result."""
    return index + 1 < len(messages) and messages[index + 1].role == "tool"


def with_ids(messages: Sequence[Message], pattern: str = SHORT_ID) -> list[Message]:
    """Return the messages with an id that fits the pattern on each call, and the call's id and name on its result."""
    fitted = []
    unanswered: list[tuple[str, ToolCall]] = []  # the latest calls, each behind the id that it had in the source
    for message_index, message in enumerate(messages):
        if message.tool_calls:
            unanswered = []
            for call_index, call in enumerate(message.tool_calls):
                fits = re.fullmatch(pattern, call.id)
                new_id = call.id if fits else digest([message_index, call_index, call])[:9]
                unanswered.append((call.id, call._replace(id=new_id)))
            message = message._replace(tool_calls=tuple(call for _, call in unanswered))
        elif message.role == "tool" and unanswered:
            call = _pop_answered_call(unanswered, message)
            message = message._replace(tool_call_id=call.id, name=message.name or call.name)
        fitted.append(message)
    return fitted


def _pop_answered_call(unanswered: list[tuple[str, ToolCall]], result: Message) -> ToolCall:
    """Remove and return the call that a result answers: the one with its id, or else the first."""
    source_ids = [source_id for source_id, _ in unanswered]
    index = source_ids.index(result.tool_call_id) if result.tool_call_id in source_ids else 0
    _, call = unanswered.pop(index)
    return call
