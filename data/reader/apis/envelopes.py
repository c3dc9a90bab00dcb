"""Take a request out of the row that wraps it: a line of a batch file, or a gateway's log of request and response."""

import re
from collections.abc import Collection

from drafthead.data.reader.apis.fields import RESPONSE, URL_KEYS, ends_with_assistant, prefill_error
from drafthead.data.reader.apis.non_answers import has_error_status
from drafthead.data.reader.schemas import (
    ANSWER_KEYS,
    INSTRUCTION_KEYS,
    LAYOUT_KEYS,
    LIST_KEYS,
    PROMPT_KEYS,
    SYSTEM_KEYS,
    as_list_of_objects,
    is_chat,
)
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import Record, as_flag, as_list, as_object, decoded, first_present, is_blank, is_count

# OpenAI's batch has `body`, Anthropic's `params`, Vertex AI's `request`, and Bedrock's `modelInput`.
REQUEST_KEYS: tuple[str, ...] = ("body", "params", "request", "request_body", "requestbody", "modelinput", "input")
REQUEST_KEYS += ("inputbodyjson", "proxy_server_request")  # the last is LiteLLM's
RESPONSE_KEYS = ("response", "response_body", "responsebody", "modeloutput", "output", "outputbodyjson", *ANSWER_KEYS)
_LABEL_KEYS = ("task", "category", "style")
# The spellings of one field. A request that has any of them takes none from its row.
_SYNONYMS = ((*SYSTEM_KEYS, *INSTRUCTION_KEYS), ("tools", "functions", "toolconfig"))
_OTHER_ENDPOINT = re.compile(r"/(embed|embeddings|moderations|rerank|score|tokenize|count_tokens|images|audio)\b")


def unwrap(record: Record, remarks: list[str]) -> tuple[Record, Record]:
    """Return the request that a row wraps, with the row's labels and its response, and the fields around it.

    A row that wraps none, or that has a prompt of its own, is returned as it is, with nothing around it.
    """
    for key in REQUEST_KEYS:
        if key not in record or not (request := _request_at(record, key)):
            continue
        own_key = _own_prompt_key(record, key)
        if own_key and decoded(record[own_key]) != decoded(request.get(own_key)):  # a log may repeat the messages
            remarks.append(f"the row's own `{own_key}` is read, and nothing of the request in `{key}`")
            break
        outer = record | as_object(record[key])
        _require_chat_endpoint(record)
        _require_chat_endpoint(outer)
        if key == "params" and "custom_id" in record and _ends_with_prefill(request):
            raise prefill_error("messages")
        labels = {label: record[label] for label in _LABEL_KEYS if label in record}
        urls = {name: url for name in URL_KEYS if (url := first_present(outer, name))}
        return request | labels | urls | _response_of(record), outer
    return record, {}


def with_outer_fields(request: Record, outer: Record, fields: Collection[str]) -> Record:
    """Return a request with those of these fields that it lacks, and that stand around it."""
    missing_keys = {key for key in outer if key in fields and is_blank(request.get(key))}
    for keys in _SYNONYMS:
        if first_present(request, *keys) is not None:
            missing_keys.difference_update(keys)
    return request | {key: outer[key] for key in missing_keys}


def _request_at(record: Record, key: str) -> Record | None:
    """Return the request under a key, or one level further down, as in `request.body`."""
    wrapper = as_object(record[key])
    is_data_of_prompt = key == "input" and first_present(record, *PROMPT_KEYS) is not record[key]  # as in Alpaca
    if not wrapper or is_data_of_prompt:
        return None
    for request in (wrapper, *(as_object(wrapper[inner]) for inner in REQUEST_KEYS if inner in wrapper)):
        # In `input`, anything less than a chat may be a prompt's data.
        if _has_chat(request) or (key != "input" and first_present(request, "prompt", "input", "contents")):
            return request
    return None


def _own_prompt_key(record: Record, wrapper_key: str) -> str | None:
    """Return the key of the row's own prompt. An id, a count or a URL's parameters under such a key are none."""
    for key in LAYOUT_KEYS:
        value = record.get(key)
        if key == wrapper_key or is_blank(value):
            continue
        if key in LIST_KEYS:
            is_broken_list = isinstance(value, str) and value.lstrip().startswith("[")
            if is_broken_list or isinstance(as_list_of_objects(decoded(value)), list):
                return key
        elif is_chat(decoded(value)) or (isinstance(value, str) and not is_count(value) and not as_object(value)):
            return key
    return None


def _has_chat(request: Record) -> bool:
    has_gemini_contents = any("parts" in as_object(content) for content in as_list(request.get("contents")))
    return has_gemini_contents or any(is_chat(decoded(request.get(key))) for key in ("messages", "input"))


def _require_chat_endpoint(envelope: Record) -> None:
    for key in URL_KEYS:
        if _OTHER_ENDPOINT.search(str(envelope.get(key))):
            raise UnappliedField(key, "This request did not ask for a reply. Leave out those to other endpoints.")


def _ends_with_prefill(request: Record) -> bool:
    """Return whether a request that is yet to be answered, as in Anthropic's batch, ends with the assistant."""
    return ends_with_assistant({"messages": decoded(request.get("messages"))})


def _response_of(record: Record) -> Record:
    """Return the row's response: an API's object, or the answer's bare text. A failure is given as a `status`."""
    response = first_present(record, *RESPONSE_KEYS)
    fields = as_object(response)
    error = first_present(record, "error")
    has_error = bool(error) and as_flag(error) is not False
    has_failed = str(record.get("status")).lower() in ("failed", "failure", "timeout")
    status = {"status": "error"} if has_error or has_failed or any(map(has_error_status, (record, fields))) else {}
    if fields:
        body = as_object(first_present(fields, "body", "outputbodyjson")) or fields
        # Ollama's response keeps its text under `response`.
        text = {"answer": body["response"]} if isinstance(body.get("response"), str) else {}
        return status | {RESPONSE: body} | text
    if isinstance(response, str) or is_chat(response):
        return status | {"answer": response}
    return status | {RESPONSE: {"output": response}} if response else status
