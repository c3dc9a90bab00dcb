"""Turn logged requests and responses of chat APIs into records in OpenAI's chat shape.

Each API has a module with two functions. `adapt` rewrites what is that API's own in a request, and leaves any other
record as it is. It raises `UnappliedField` for a field that changes the served prompt and cannot be applied.
`answer` returns the assistant's message in that API's response, or None for any other value.
"""

from drafthead.data.reader.apis import anthropic, bedrock, gemini, ollama, openai_chat, openai_responses
from drafthead.data.reader.apis.envelopes import RESPONSE
from drafthead.data.reader.apis.fields import TemplateArgs, ends_with_assistant, prefill_error
from drafthead.data.reader.messages import read_messages
from drafthead.data.reader.schemas import ANSWER_KEYS, LIST_KEYS, is_chat
from drafthead.data.reader.values import Record, as_object, decoded, first_present

# Bedrock's blocks become Anthropic's, and OpenAI's chat comes last because it checks what the others have made.
_APIS = (gemini, bedrock, anthropic, openai_responses, ollama, openai_chat)
# Where clients and gateways keep those fields of a request that they only pass on.
_NESTED_FIELDS = ("extra_body", "model_parameters", "optional_params", "additionalmodelrequestfields")
# The fields that belong to a request's prompt, and so go with it when `columns` name a nested one.
REQUEST_FIELDS = frozenset(_NESTED_FIELDS).union(*(api.FIELDS for api in _APIS))


def as_chat_record(record: Record, template_args: TemplateArgs) -> Record:
    """Return a record with its request and its logged answer in OpenAI's chat shape.

    `template_args` are those with which the prompt will be rendered.
    """
    record = _with_nested_fields(record)
    messages = decoded(first_present(record, *LIST_KEYS))
    if is_chat(messages):
        record["messages"] = [as_object(message) or message for message in messages]
    for api in _APIS:
        record = api.adapt(record, template_args)
    return _with_logged_answer(record)


def _with_nested_fields(record: Record) -> Record:
    nested: Record = {}
    for key in _NESTED_FIELDS:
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
