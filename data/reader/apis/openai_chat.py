"""Read OpenAI's Chat Completions and Completions, with the fields that serving engines add to them."""

import re

from drafthead.data.reader.apis.fields import (
    RESPONSE,
    URL_KEYS,
    ends_with_assistant,
    messages_of,
    prefill_error,
    tool_choice_error,
)
from drafthead.data.reader.apis.template_check import TemplateCheck
from drafthead.data.reader.unusable import UnappliedField
from drafthead.data.reader.values import Record, as_flag, as_list, as_object, first_present

# Each of these changes the prompt whenever it is set.
_CURES = {
    "truncate_prompt_tokens": "Prompts are never cut. To use them whole, delete it from the rows.",
    "prompt_embeds": "Only text is read. Log the text of these prompts.",
}
_CONSTRAINTS = ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_COMPLETIONS_URL = re.compile(r"(^|\s|/v\d+|/(deployments|engines)/[^/]+)/completions/?($|[?\s])")
FIELDS = (
    *_CURES,
    *_CONSTRAINTS,
    *("tools", "functions", "tool_choice", "function_call", "documents"),
    *("chat_template", "chat_template_kwargs", "reasoning_effort"),
    *("continue_final_message", "add_generation_prompt", "add_special_tokens", "suffix", "response_format"),
)


def adapt(record: Record, template: TemplateCheck) -> Record:
    """Return the record as it is, once it is known to ask for nothing that would not be applied."""
    for field, cure in _CURES.items():
        if first_present(record, field) is not None:
            raise UnappliedField(field, cure)
    template.require_own_template("chat_template", record.get("chat_template"))
    template.require_arguments("chat_template_kwargs", _template_kwargs(record))
    template.require_effort("reasoning_effort", record.get("reasoning_effort"))
    _require_free_choice(record)
    if messages_of(record):
        _require_plain_rendering(record, template)
    elif "model" in record and first_present(record, "suffix"):
        raise UnappliedField("suffix", "The target does not fill in the middle of a text. Leave out such requests.")
    return record


def answer(response: Record) -> Record | None:
    """Return the message of a response's first choice."""
    choices = as_list(response.get("choices"))
    choice = as_object(choices[0]) if choices else {}
    if message := as_object(choice.get("message")):
        return message | {"role": "assistant"}
    is_completion = "text" in choice and "finish_reason" in choice  # and not an option of a quiz
    return {"role": "assistant", "content": choice["text"]} if is_completion else None


def completions_field(record: Record) -> str | None:
    """Return the field that shows a `prompt` to have been continued as it is, without a chat template, if any does."""
    if first_present(record, "prompt") is None or messages_of(record):
        return None
    for key in URL_KEYS:
        if _COMPLETIONS_URL.search(str(record.get(key))):
            return key
    responses = (record, *(as_object(record.get(key)) for key in (RESPONSE, "response")))
    return "prompt" if any(response.get("object") == "text_completion" for response in responses) else None


def constraining_field(record: Record) -> str | None:
    """Return the field by which a request holds its reply to a format, if it has one. The prompt stays the same."""
    if as_object(record.get("response_format")).get("type") not in (None, "text"):
        return "response_format"
    return next((field for field in _CONSTRAINTS if first_present(record, field)), None)


def _template_kwargs(record: Record) -> Record:
    kwargs = as_list(record.get("chat_template_kwargs"))  # which keeps the case of the names
    return kwargs[0] if kwargs and isinstance(kwargs[0], dict) else {}


def _require_free_choice(record: Record) -> None:
    if not as_list(first_present(record, "tools", "functions")):
        return
    choice = first_present(record, "tool_choice")
    if choice not in (None, "auto") and as_object(choice).get("type") != "auto":
        raise tool_choice_error("tool_choice")
    # With arguments, it is a data set's answer and not the older name of `tool_choice`.
    function = record.get("function_call")
    if function == "none" or as_object(function).keys() == {"name"}:
        raise tool_choice_error("function_call")


def _require_plain_rendering(record: Record, template: TemplateCheck) -> None:
    """Raise `UnappliedField` unless the prompt is the messages and the tools, followed by the opening of an answer."""
    if as_list(record.get("documents")):
        template.require_unread("documents", "The template prints them. Put their text into a message instead.")
    if as_flag(record.get("add_special_tokens")):
        raise UnappliedField("add_special_tokens", "Only the template adds special tokens. Delete it from the rows.")
    if as_flag(record.get("continue_final_message")):
        raise prefill_error("continue_final_message")
    if as_flag(record.get("add_generation_prompt")) is False and not ends_with_assistant(record):
        raise UnappliedField("add_generation_prompt", "Each prompt opens an answer. Delete it from the rows.")
    for field in ("prefix", "partial"):  # as Mistral, DeepSeek and Moonshot mark a prefill
        if as_flag(record["messages"][-1].get(field)):
            raise prefill_error(field)
