"""Read Amazon Bedrock's Converse API, by turning its blocks and tools into Anthropic's."""

from drafthead.data.reader.apis import anthropic
from drafthead.data.reader.apis.fields import held_by_server_error, messages_of, tool_choice_error
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.values import Record, as_json, as_list, as_object, first_present

FIELDS = ("toolconfig", "promptvariables")


def adapt(record: Record, template: TemplateCheck) -> Record:
    """Return the record with its tools and the blocks of its messages in Anthropic's shape."""
    messages = messages_of(record)
    if not messages:
        return record
    if first_present(record, "promptvariables"):
        raise held_by_server_error("promptVariables")
    record = record | {"messages": [_with_blocks(message) for message in messages]}
    system = [as_object(block) for block in as_list(record.get("system"))]
    if system and all(block.keys() in ({"text"}, {"cachepoint"}) for block in system):
        record["system"] = [block | {"type": "text"} for block in system if "text" in block]
    config = as_object(record.get("toolconfig"))
    if as_object(config.get("toolchoice")).keys() - {"auto"}:
        raise tool_choice_error("toolConfig.toolChoice")
    if tools := [as_object(tool) for tool in as_list(config.get("tools"))]:
        record["tools"] = [_as_tool(as_object(tool.get("toolspec"))) for tool in tools if "cachepoint" not in tool]
    return record


def answer(response: Record) -> Record | None:
    """Return the message in a response's `output`."""
    message = as_object(as_object(response.get("output")).get("message"))
    return anthropic.answer(_with_blocks(message))


def _as_tool(specification: Record) -> Record:
    return specification | {"inputschema": as_object(specification.get("inputschema")).get("json")}


def _with_blocks(message: Record) -> Record:
    content = message.get("content")
    if not isinstance(content, list):
        return message
    return message | {"content": [_as_block(block) for block in content if "cachepoint" not in as_object(block)]}


def _as_block(block: object) -> object:
    fields = as_object(block)
    if call := as_object(fields.get("tooluse")):
        return call | {"type": "tool_use", "id": call.get("tooluseid")}
    if result := as_object(fields.get("toolresult")):
        content = [_as_result_part(as_object(part)) for part in as_list(result.get("content"))]
        return {"type": "tool_result", "tool_use_id": result.get("tooluseid"), "content": content}
    if reasoning := as_object(fields.get("reasoningcontent")):
        return {"type": "thinking", "thinking": as_object(reasoning.get("reasoningtext")).get("text")}
    return block


def _as_result_part(part: Record) -> Record:
    """Return a part of a result with a type, which Bedrock gives only as the part's one key."""
    if "json" in part:
        return {"type": "text", "text": as_json(part["json"])}
    return part | {"type": next(iter(part), "text")}
