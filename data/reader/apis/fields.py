"""Check the fields of a request that change its prompt. The adapters of all APIs share these checks."""

import shlex
from collections.abc import Mapping
from typing import Any

from drafthead.data.reader.messages import role_of
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import Record, as_json, is_blank

TemplateArgs = Mapping[str, Any]


def require_template_args(field: str, wanted: TemplateArgs, template_args: TemplateArgs) -> None:
    """Raise `UnappliedField` unless prompts are rendered with the arguments that a request's field asks for."""
    wanted = {name: value for name, value in wanted.items() if not is_blank(value)}
    if all(template_args.get(name) == value for name, value in wanted.items()):
        return
    setting = shlex.quote(f"generation.template_args={as_json({**template_args, **wanted})}")
    raise UnappliedField(
        field,
        f"All prompts of a run share their template arguments. To use rows like this one, give the recipe {setting}. "
        f"If the target's template ignores `{field}`, delete it from the rows.",
    )


def require_effort(field: str, effort: object, template_args: TemplateArgs) -> None:
    """Raise `UnappliedField` unless prompts are rendered with this reasoning effort, if it is one."""
    if not isinstance(effort, str) or effort == template_args.get("reasoning_effort"):
        return
    wanted = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
    require_template_args(field, wanted, template_args)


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
