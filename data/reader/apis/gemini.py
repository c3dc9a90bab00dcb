"""Read Google's Gemini API, whose `contents` hold messages of `parts`. Its keys come in camel case or snake case."""

from drafthead.data.reader.apis.fields import held_by_server_error, openai_call, tool_choice_error
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.unusable import NOT_TEXT, Unusable, builtin_tool_error
from drafthead.data.reader.values import Record, as_list, as_object, first_present

FIELDS = ("cachedcontent", "cached_content", "tool_config", "generationconfig", "generation_config")


def adapt(record: Record, template: TemplateCheck) -> Record:
    """Return the record with its contents as `messages`, and with its system instruction and its functions."""
    contents = [_fields(content) for content in as_list(record.get("contents"))]
    if not contents or not all("parts" in content for content in contents):
        return record
    request = _fields(record)
    request |= _fields(request.get("generationconfig")) | _fields(request.get("config"))
    _require_applied(request, template)
    return record | {
        "messages": [message for content in contents for message in _as_messages(content)],
        "systeminstruction": request.get("systeminstruction"),
        "tools": [function for tool in as_list(request.get("tools")) for function in _functions(_fields(tool))],
    }


def answer(response: Record) -> Record | None:
    """Return the message of a response's first candidate."""
    candidates = as_list(response.get("candidates"))
    content = _fields(_fields(candidates[0]).get("content")) if candidates else {}
    return _as_messages(content | {"role": "model"})[-1] if "parts" in content else None


def _fields(value: object) -> Record:
    """Return an object under one spelling of its keys, and without the nulls that Google's client writes."""
    return {key.replace("_", ""): field for key, field in as_object(value).items() if field is not None}


def _require_applied(request: Record, template: TemplateCheck) -> None:
    if first_present(request, "cachedcontent"):
        raise held_by_server_error("cachedContent")
    mode = _fields(_fields(request.get("toolconfig")).get("functioncallingconfig")).get("mode", "auto")
    if str(mode).lower() != "auto":
        raise tool_choice_error("toolConfig")
    thinking = _fields(request.get("thinkingconfig"))
    effort = "none" if thinking.get("thinkingbudget") == 0 else str(thinking.get("thinkinglevel", "")).lower()
    template.require_effort("thinkingConfig", effort)


def _functions(tool: Record) -> list[Record]:
    if tool.keys() != {"functiondeclarations"}:
        raise builtin_tool_error()
    functions = []
    for declaration in map(_fields, as_list(tool["functiondeclarations"])):
        function: Record = {key: declaration[key] for key in ("name", "description") if key in declaration}
        if schema := first_present(declaration, "parameters", "parametersjsonschema"):
            function["parameters"] = schema
        functions.append(function)
    return functions


def _as_messages(content: Record) -> list[Record]:
    """Return a content as one message, behind a message for each result that it holds."""
    results = []
    calls = []
    parts = []
    for part in map(_fields, as_list(content["parts"])):
        if result := _fields(part.get("functionresponse")):
            result_id = result.get("id")
            name = result.get("name")
            results.append({"role": "tool", "content": result.get("response"), "tool_call_id": result_id, "name": name})
        elif call := _fields(part.get("functioncall")):
            calls.append(openai_call(call.get("name"), call.get("args"), call.get("id")))
        elif medium := _fields(first_present(part, "inlinedata", "filedata")):
            kind = str(medium.get("mimetype")).partition("/")[0]
            parts.append({"type": kind if kind in ("image", "audio", "video") else "file"})
        elif "text" in part:
            parts.append({"type": "reasoning" if part.get("thought") else "text", "text": part["text"]})
        else:
            raise Unusable(NOT_TEXT)
    if results and not parts and not calls:
        return results
    return [*results, {"role": content.get("role", "user"), "content": parts, "tool_calls": calls}]
