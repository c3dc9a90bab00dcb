"""Take a request out of the row that wraps it: a line of a batch file, or a gateway's log of request and response."""

import re

from drafthead.data.reader.apis.fields import ends_with_assistant, prefill_error
from drafthead.data.reader.schemas import LAYOUT_KEYS, PROMPT_KEYS, is_chat
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import Record, as_list, as_object, decoded, first_present

# The logged response is kept under this key, apart from any field of the request.
RESPONSE = "logged response"
# OpenAI's batch has `body`, Anthropic's `params`, Vertex AI's `request`, and Bedrock's `modelInput`.
_REQUEST_KEYS = ("body", "params", "request", "request_body", "requestbody", "modelinput", "input", "inputbodyjson")
_RESPONSE_KEYS = ("response", "response_body", "responsebody", "modeloutput", "output", "outputbodyjson")
_LABEL_KEYS = ("task", "category", "style")
_URL_KEYS = ("url", "path", "endpoint")
_OTHER_ENDPOINT = re.compile(r"/(embed|embeddings|moderations|rerank|score|tokenize|count_tokens|images|audio)\b")
_STREAM_STARTS = ("data:", "event:")


def unwrap(record: Record) -> Record:
    """Return the request that a row wraps, with the row's labels and its response. Any other row stays as it is."""
    for key in _REQUEST_KEYS:
        if key in record and (request := _request_at(record, key)):
            if key == "params" and "custom_id" in record and _ends_with_prefill(request):
                raise prefill_error("messages")
            labels = {label: record[label] for label in _LABEL_KEYS if label in record}
            return request | labels | _response_of(record)
    return record


def _request_at(record: Record, key: str) -> Record | None:
    """Return the request under a key, or one level further down, as in `request.body`."""
    wrapper = as_object(record[key])
    is_data_of_prompt = key == "input" and first_present(record, *PROMPT_KEYS) is not record[key]  # as in Alpaca
    if not wrapper or is_data_of_prompt:
        return None
    for request in (wrapper, *(as_object(wrapper[inner]) for inner in _REQUEST_KEYS if inner in wrapper)):
        # Beside a prompt of the row's own, anything less than a chat may be that prompt's data.
        has_prompt = first_present(request, "prompt", "input", "contents")
        if _has_chat(request) or (has_prompt and first_present(record, *LAYOUT_KEYS) is None):
            _require_chat_endpoint(record)
            _require_chat_endpoint(wrapper)
            return request
    return None


def _has_chat(request: Record) -> bool:
    has_gemini_contents = any("parts" in as_object(content) for content in as_list(request.get("contents")))
    return has_gemini_contents or any(is_chat(decoded(request.get(key))) for key in ("messages", "input"))


def _require_chat_endpoint(envelope: Record) -> None:
    for key in _URL_KEYS:
        if _OTHER_ENDPOINT.search(str(envelope.get(key))):
            raise UnappliedField(key, "This request did not ask for a reply. Leave out those to other endpoints.")


def _ends_with_prefill(request: Record) -> bool:
    """Return whether a request that is yet to be answered, as in Anthropic's batch, ends with the assistant."""
    return ends_with_assistant({"messages": decoded(request.get("messages"))})


def _response_of(record: Record) -> Record:
    """Return the row's response: an API's object, or the answer's bare text. A raw stream counts as none."""
    response = first_present(record, *_RESPONSE_KEYS)
    if fields := as_object(response):
        body = as_object(first_present(fields, "body", "outputbodyjson")) or fields
        # Ollama's response keeps its text under `response`.
        return {RESPONSE: body} | ({"answer": body["response"]} if isinstance(body.get("response"), str) else {})
    is_text = isinstance(response, str) and not response.startswith(_STREAM_STARTS)
    return {"answer": response} if is_text or is_chat(response) else {RESPONSE: {"output": response}}
