"""Turn logged requests and responses of chat APIs into records in OpenAI's chat shape.

Each API has a module with two functions. `adapt` rewrites what is that API's own in a request, and leaves any other
record as it is. It raises `UnappliedField` for a field that changes the served prompt and cannot be applied.
`answer` returns the assistant's message in that API's response, or None for any other value.
"""

from drafthead.data.reader.apis import anthropic, bedrock, gemini, ollama, openai_chat, openai_responses
from drafthead.data.reader.apis.envelopes import unwrap, with_outer_fields
from drafthead.data.reader.apis.fields import RESPONSE, ends_with_assistant, prefill_error
from drafthead.data.reader.apis.non_answers import has_error_status, is_non_answer
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.messages import read_messages
from drafthead.data.reader.schemas import ANSWER_KEYS, INSTRUCTION_KEYS, LIST_KEYS, SYSTEM_KEYS, is_chat
from drafthead.data.reader.values import Record, as_object, decoded, first_present, is_null

# Bedrock's blocks become Anthropic's, and OpenAI's chat comes last because it checks what the others have made.
_APIS = (gemini, bedrock, anthropic, openai_responses, ollama, openai_chat)
# Where clients and gateways keep those fields of a request that they only pass on.
NESTED_FIELDS = ("extra_body", "model_parameters", "optional_params", "additionalmodelrequestfields")
# The fields that belong to a request's prompt, and so go with it when `columns` name a nested one.
REQUEST_FIELDS = frozenset((*NESTED_FIELDS, *SYSTEM_KEYS, *INSTRUCTION_KEYS)).union(*(api.FIELDS for api in _APIS))


def as_request(row: Record, remarks: list[str]) -> Record:
    """Return the request that a row is or wraps. A wrapped one gets the row's own fields where it lacks them."""
    request, outer = unwrap(_without_nulls(row), remarks)
    if not outer:
        return request
    request = _with_nested_fields(_without_nulls(request))
    return with_outer_fields(request, _with_nested_fields(_without_nulls(outer)), REQUEST_FIELDS)


def as_chat_record(record: Record, template: TemplateCheck) -> Record:
    """Return a record with its request and its logged answer in OpenAI's chat shape."""
    record = _with_nested_fields(_without_nulls(record))
    messages = decoded(first_present(record, *LIST_KEYS))
    if is_chat(messages):
        record["messages"] = [as_object(message) or message for message in messages]
    for api in _APIS:
        record = api.adapt(record, template)
    responses = {key: record[key] for key in (*ANSWER_KEYS, RESPONSE) if first_present(record, key) is not None}
    if responses and (has_error_status(record) or any(map(is_non_answer, responses.values()))):
        template.remarks.append("the response is a raw stream or an error, so it counts as no answer")
        return record | dict.fromkeys(responses)
    return _with_logged_answer(record)


def _without_nulls(record: Record) -> Record:
    """Return a record with no value for each field of a request that only spells one, as a table's `NULL` does."""
    keys = [key for key, value in record.items() if is_null(value)]
    # Alone, such a word may be what a user has sent. In a table of requests, `prompt` is empty beside `input`.
    has_other_prompt = any(first_present(record, key) and key not in keys for key in ("input", *LIST_KEYS))
    nullable = {*REQUEST_FIELDS, *LIST_KEYS, "error", *(["prompt"] if has_other_prompt else [])} if keys else set()
    return record | {key: None for key in keys if key in nullable}


def _with_nested_fields(record: Record) -> Record:
    nested: Record = {}
    for key in NESTED_FIELDS:
        if key in record:
            fields = as_object(record[key])
            nested |= fields | as_object(fields.get("extra_body"))
    missing_keys = [key for key in nested if key in REQUEST_FIELDS and first_present(record, key) is None]
    return record | {key: nested[key] for key in missing_keys}


def _with_logged_answer(record: Record) -> Record:
    """Put the message of an API's response where the layouts look for an answer."""
    answer = _logged_answer(record)
    if answer is None:
        return record
    # Some logs append the answer to the request's messages. Any other message there is what the model continued.
    if ends_with_assistant(record):
        (last,) = read_messages(record["messages"][-1:])
        if last.content.strip() not in ("", read_messages([answer])[0].content.strip()):
            raise prefill_error("messages")
    return record | {ANSWER_KEYS[0]: [answer]}


def _logged_answer(record: Record) -> Record | None:
    given = decoded(first_present(record, *ANSWER_KEYS, RESPONSE))
    if isinstance(given, str):
        return None
    for response in (as_object(given), record):  # a log may keep the response's fields beside the request's
        for api in _APIS:
            answer: Record | None = api.answer(response)
            if answer:
                return answer
    return None
