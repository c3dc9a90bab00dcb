"""Read Anthropic's Messages API, which keeps calls and their results among the blocks of a message's content."""

from drafthead.data.reader.apis.fields import URL_KEYS, held_by_server_error, messages_of, openai_call
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.schemas import API_SYSTEM
from drafthead.data.reader.values import Record, as_list, as_object, as_text, decoded, first_present

FIELDS = ("system", "thinking", "output_config", "mcp_servers")
_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "tool_reference")
# Some clients send this as a block of the system prompt, and servers leave it out.
_BILLING_HEADER = "x-anthropic-billing-header"


def adapt(record: Record, template: TemplateCheck) -> Record:
    """Return the record with its tools, calls and results in OpenAI's chat shape."""
    if as_list(record.get("mcp_servers")):
        raise held_by_server_error("mcp_servers")
    if as_object(record.get("thinking")).get("type") == "disabled":
        template.require_effort("thinking", "none")
    output_config = as_object(record.get("output_config"))
    template.require_effort("output_config.effort", output_config.get("effort"))

    record = dict(record)
    if "format" in output_config:
        record["response_format"] = output_config["format"]
    if tools := as_list(record.get("tools")):
        record["tools"] = [_as_function(tool) for tool in tools]
    if messages := messages_of(record):
        record["messages"] = [part for message in messages for part in _as_messages(message)]
    blocks = [as_object(block) for block in as_list(record.get("system"))]
    if blocks and all(block.get("type") == "text" for block in blocks):
        texts = [as_text(block.get("text")) for block in blocks]
        record[API_SYSTEM] = "".join(text for text in texts if not text.startswith(_BILLING_HEADER))
        del record["system"]
    elif "anthropic_version" in record or any(str(record.get(key)).endswith("/v1/messages") for key in URL_KEYS):
        record[API_SYSTEM] = record.pop("system", None)
    return record


def answer(response: Record) -> Record | None:
    """Return the response itself, which is a message."""
    is_answer = response.get("role") == "assistant" and not response.keys().isdisjoint(("content", "tool_calls"))
    return _as_messages(response)[-1] if is_answer else None


def _as_messages(message: Record) -> list[Record]:
    """Return a message with its calls apart from its content, behind a message for each result that it held."""
    content = message.get("content")
    blocks = [as_object(block) or {"text": block} for block in content] if isinstance(content, list) else []
    thoughts = [block for block in blocks if block.get("type") == "thinking" and "thinking" in block]
    if len(thoughts) > 1:  # servers join these with nothing between them
        joined = {"type": "thinking", "thinking": "".join(as_text(block["thinking"]) for block in thoughts)}
        blocks = [joined, *(block for block in blocks if block not in thoughts)]
        message = message | {"content": blocks}
    if not any(block.get("type") in _OWN_BLOCKS for block in blocks):
        return [message]
    results = [_as_result(block) for block in blocks if block.get("type") == "tool_result"]
    calls = [_as_call(block) for block in blocks if block.get("type") == "tool_use"]
    others = [block for block in blocks if block.get("type") not in _OWN_BLOCKS]
    if results and not calls and not any(first_present(block, "text") for block in others):
        # Media without a word would make a blank prompt. Within the result, they are dropped and counted.
        if others:
            results[-1]["content"] = [*_as_blocks(results[-1]["content"]), *others]
        return results
    return [*results, message | {"content": others, "tool_calls": calls}]


def _as_blocks(content: object) -> list[object]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _as_call(block: Record) -> Record:
    return openai_call(block.get("name"), block.get("input"), block.get("id"))


def _as_result(block: Record) -> Record:
    return {"role": "tool", "content": block.get("content"), "tool_call_id": block.get("tool_use_id")}


def _as_function(tool: object) -> object:
    """Return a tool with its schema as `parameters`. The Model Context Protocol spells the key `inputSchema`."""
    fields = as_object(tool)
    schema_key = next((key for key in ("input_schema", "inputschema") if key in fields), None)
    if schema_key is None:
        return tool
    function = {
        "name": fields.get("name"),
        "description": fields.get("description"),
        "parameters": decoded(fields[schema_key]),
        "strict": fields.get("strict"),
        "defer_loading": fields.get("defer_loading"),
    }
    return {key: value for key, value in function.items() if value is not None}
