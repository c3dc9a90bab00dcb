"""Read Ollama's `/api/generate` and `/api/chat`."""

from drafthead.data.reader.apis.fields import held_by_server_error, messages_of
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import Record, as_flag, as_object, decoded, is_count

FIELDS = ("model", "raw", "template", "think")


def adapt(record: Record, template: TemplateCheck) -> Record:
    """Return the record without its token ids, and with the names of its tools' results as OpenAI's chat has them."""
    if "prompt" in record and _are_token_ids(record.get("context")):
        # A response's `context` repeats its own tokens. A request's holds the earlier turns.
        if record.keys().isdisjoint(("response", "done")):
            raise held_by_server_error("context")
        record = record | {"context": None}
    if "model" not in record:  # data sets use the keys below for other things
        return record
    if as_flag(record.get("raw")):
        raise UnappliedField("raw", "This prompt was served without a chat template. Log its messages instead.")
    if "{{" in str(record.get("template")):
        raise UnappliedField("template", "Give the template in Jinja as target.chat_template, and delete it here.")
    think = record.get("think")
    if think in ("low", "medium", "high"):
        template.require_effort("think", think)
    else:
        template.require_arguments("think", {"enable_thinking": as_flag(think)})
    if record.get("format") == "json" or as_object(record.get("format")):
        record = record | {"response_format": {"type": "json_object"}}
    if messages := messages_of(record):
        return record | {"messages": [{"name": message.get("tool_name")} | message for message in messages]}
    return record


def answer(response: Record) -> Record | None:
    """Return the message of a response from `/api/chat`, or the text of one from `/api/generate`."""
    if response.keys() >= {"model", "done"} and "prompt" not in response and isinstance(response.get("response"), str):
        return {"role": "assistant", "content": response["response"]}
    message = as_object(response.get("message"))
    return message if message.get("role") == "assistant" else None


def _are_token_ids(value: object) -> bool:
    items = decoded(value)
    return isinstance(items, list) and sum(map(is_count, items)) > len(items) / 2
