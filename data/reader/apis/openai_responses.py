"""Read OpenAI's Responses API, whose `input` and `output` list messages, reasoning, calls and results side by side."""

from drafthead.data.reader.apis.fields import held_by_server_error, openai_call, prefill_error
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.schemas import LIST_KEYS, PROMPT_KEYS
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import Record, as_list, as_object, first_present

_EARLIER_TURNS = ("previous_response_id", "previous_input_messages")
FIELDS = (*_EARLIER_TURNS, "reasoning")
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_OTHER_LAYOUT_KEYS = tuple(key for key in (*LIST_KEYS, *PROMPT_KEYS) if key not in ("input", "conversation"))


def adapt(record: Record, template: TemplateCheck) -> Record:
    """Return the record with its items as `messages`."""
    _require_whole_prompt(record)
    template.require_effort("reasoning.effort", as_object(record.get("reasoning")).get("effort"))
    if _has_items(record.get("messages")):  # as agents keep their history, and as `columns` may name it
        return record | {"messages": _request_messages(record["messages"])}
    if first_present(record, "input") is None or first_present(record, *_OTHER_LAYOUT_KEYS) is not None:
        return record
    record = dict(record)
    if reply_format := as_object(record.get("text")).get("format"):
        record["response_format"] = reply_format
    if _has_items(record["input"]) or any("role" in as_object(item) for item in as_list(record["input"])):
        record["messages"] = _request_messages(record.pop("input"))
    return record


def answer(response: Record) -> Record | None:
    """Return the message that a response's `output` makes up, unless the server used a tool of its own for it."""
    items = [as_object(item) for item in as_list(response.get("output"))]
    if not items or any(item.get("type") not in _ITEM_TYPES for item in items):
        return None
    messages = _as_messages(items)
    return messages[0] if len(messages) == 1 and messages[0].get("role") == "assistant" else None


def _require_whole_prompt(record: Record) -> None:
    for field in _EARLIER_TURNS:
        if first_present(record, field):
            raise held_by_server_error(field)
    # Other layouts have these two keys as well, so they are told by the ids that the API gives out.
    for field, prefix in (("conversation", "conv_"), ("prompt", "pmpt_")):
        reference = as_object(record.get(field)).get("id", record.get(field))
        if isinstance(reference, str) and reference.startswith(prefix) and "messages" not in record:
            raise held_by_server_error(field)


def _has_items(value: object) -> bool:
    items = map(as_object, as_list(value))
    return any(item.get("type") in _ITEM_TYPES and first_present(item, "role", "from") is None for item in items)


def _request_messages(value: object) -> list[Record]:
    items = [as_object(item) for item in as_list(value)]
    if items[-1].get("status") in ("in_progress", "incomplete"):
        raise prefill_error("status")
    return _as_messages(items)


def _as_messages(items: list[Record]) -> list[Record]:
    """Return items as messages. The reasoning, the text and the calls of one turn become one message."""
    messages: list[Record] = []
    for item in items:
        item_type = item.get("type")
        previous = messages[-1] if messages else {}
        is_in_answer = previous.get("role") == "assistant"
        if item_type == "reasoning":
            parts = as_list(first_present(item, "content", "summary"))
            texts = [as_object(part).get("text") for part in parts]
            if is_in_answer and "content" not in previous:
                previous["reasoning"] = [*as_list(previous.get("reasoning")), *texts]
            else:
                messages.append({"role": "assistant", "reasoning": texts})
        elif item_type == "function_call":
            if not is_in_answer:
                messages.append({"role": "assistant"})
            call = openai_call(item.get("name"), item.get("arguments"), item.get("call_id"))
            messages[-1]["tool_calls"] = [*as_list(messages[-1].get("tool_calls")), call]
        elif item_type == "function_call_output":
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif item_type and "role" not in item:
            cure = "Of a request's items, only messages, reasoning, and calls of functions and their outputs are read."
            raise UnappliedField("input", cure)
        elif item.get("role") == "assistant" and is_in_answer and "content" not in previous:
            previous["content"] = item.get("content")
        else:
            messages.append(item)
    return messages
