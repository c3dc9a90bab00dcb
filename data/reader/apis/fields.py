"""Check the fields of a request that change its prompt. The adapters of all APIs share these checks."""

from drafthead.data.reader.messages import role_of
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import Record

# The logged response is kept under this key, apart from any field of the request.
RESPONSE = "logged response"
URL_KEYS = ("url", "path", "endpoint")


def tool_choice_error(field: str) -> UnappliedField:
    """Return the error for a request that forces or forbids a call."""
    return UnappliedField(field, f"The target is always free to call a tool. To let it choose, delete `{field}`.")


def held_by_server_error(field: str) -> UnappliedField:
    """Return the error for a request whose prompt is partly on the server that it was sent to."""
    return UnappliedField(field, f"`{field}` stands for text that only the server had. Log the whole conversation.")


def prefill_error(field: str) -> UnappliedField:
    """Return the error for a request that gives the beginning of its answer."""
    return UnappliedField(
        field, "The request ends within an answer (a prefill), and the target only writes whole ones. Leave that out."
    )


def messages_of(record: Record) -> list[Record]:
    """Return a record's list of messages, or an empty list if it has none or they are not all objects."""
    messages = record.get("messages")
    are_objects = isinstance(messages, list) and all(isinstance(message, dict) for message in messages)
    return record["messages"] if are_objects else []


def ends_with_assistant(record: Record) -> bool:
    """Return whether the last of a record's messages is the assistant's."""
    messages = messages_of(record)
    return bool(messages) and role_of(messages[-1]) == "assistant"


def openai_call(name: object, arguments: object, call_id: object) -> Record:
    """Return a tool call in OpenAI's chat shape."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}
