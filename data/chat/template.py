"""Render conversations as text with one chat template.

What a template can do is found by probing it: by rendering small conversations whose texts are markers, and looking
where those appear. It is never told from a model's name.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from drafthead.data.chat.conversation import Message, ToolCall
from drafthead.data.chat.tool_calls import ANY_ID, SHORT_ID, with_ids
from drafthead.errors import InputError, first_line

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
REFUSED = "refused by the chat template"

# Characters for private use, which no template changes.
MARKER = "\ue000"
_SECOND_MARKER = "\ue001"
_TOOL_MARKER = "\ue002"

# The messages and the tool that templates are probed with.
_QUESTION = Message("user", "?")
_ANSWER = Message("assistant", MARKER)
_REASONED_ANSWER = _ANSWER._replace(reasoning=_SECOND_MARKER)
_TOOL_CALL = ToolCall(name="f", arguments=f'{{"x": "{MARKER}"}}', id="a" * 9)
_CALLING_ANSWER = Message("assistant", "", tool_calls=(_TOOL_CALL,))
_RESULT = Message("tool", _SECOND_MARKER, tool_call_id=_TOOL_CALL.id, name=_TOOL_CALL.name)
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_FUNCTION = {"name": _TOOL_CALL.name, "description": _TOOL_MARKER, "parameters": _PARAMETERS}
PROBE_TOOLS = json.dumps([{"type": "function", "function": _FUNCTION}])


class Closing(NamedTuple):
    """The text that a template writes behind an answer."""

    as_last: str  # when the answer is the last message
    before_next: str  # when the chat goes on, up to the next message's content


class _ReplyShape(NamedTuple):
    """What a template writes around the parts of an answer. The last two are empty if it prints no reasoning."""

    before_bare_content: str = ""
    before_reasoning: str = ""
    after_reasoning: str = ""


class TemplateRefusal(InputError):
    """A template cannot render a conversation. `reason` quotes no data, so that refusals can be counted by it."""

    def __init__(self, detail: str, reason: str) -> None:
        self.reason = f"{REFUSED}: {reason}"
        super().__init__(f"A prompt was {REFUSED}: {detail}", "Correct its roles, the template or template_args.")


def apply_template(
    tokenizer: PreTrainedTokenizerBase,
    records: list[dict[str, Any]],
    *,
    tools: str,
    arguments: Mapping[str, Any],
    as_prompt: bool,
    source: str | None = None,
) -> str:
    """Render messages in OpenAI's shape with a template's `source`, or with the tokenizer's own template.

    With `as_prompt`, the text ends where the next answer begins. Any failure raises TemplateRefusal.
    """
    try:
        options = dict(arguments)
        if tools:
            options["tools"] = json.loads(tools)
        text = tokenizer.apply_chat_template(
            records, chat_template=source, add_generation_prompt=as_prompt, tokenize=False, **options
        )
    except Exception as error:  # a template is a program, and may raise anything
        detail = first_line(error)
        quotes_no_data = source is not None and detail in source
        raise TemplateRefusal(detail, reason=detail if quotes_no_data else type(error).__name__) from None
    return str(text)


class Template:
    """A chat template, with what probing has found out about it.

    `source` is its Jinja text, and `arguments` go to it at each rendering. `probe_tools` are for a template that
    cannot render without any tools.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str, arguments: Mapping[str, Any], probe_tools: str = ""
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._arguments = arguments
        self._probe_tools = probe_tools

        # A multimodal model's template may read a message's content only as a list of parts.
        self._takes_parts = False
        self._takes_argument_objects = True
        if not self._prints_question():
            self._takes_parts = True
            if not self._prints_question():  # it prints it in neither form
                self._takes_parts = False

        # Most templates encode a call's arguments, so they take an object, as servers give it. Some paste text.
        if not self._prints_in_call(MARKER):
            self._takes_argument_objects = False
            if not self._prints_in_call(MARKER):  # it prints them in neither form
                self._takes_argument_objects = True
        self._prints_calls = self._prints_in_call(MARKER)
        self._id_pattern = ANY_ID if self._takes_call_id("call_1") else SHORT_ID

        # A bare question as a prompt, and as it stands before an answer's content. The two may differ.
        self._question_prompt = self._probe([_QUESTION], probe_tools, as_prompt=True)
        self._question_before_content = self._probe([_QUESTION, _ANSWER], probe_tools).partition(MARKER)[0]

        self._knows_think_tags = THINK_OPEN in source or THINK_CLOSE in source
        self._is_thinking_off = self._question_prompt.rstrip().endswith(THINK_CLOSE)
        self._prints_reasoning = _SECOND_MARKER in self._probe([_QUESTION, _REASONED_ANSWER], probe_tools)
        reasoning = _TOOL_MARKER * 2  # which stands nowhere else in the probe
        self._prints_reasoning_of_calls = self._prints_in_call(reasoning, reasoning=reasoning)
        self._reply_shape = self._probe_reply_shape()

    def render(self, messages: Sequence[Message], tools: str = "", as_prompt: bool = False) -> str:
        """Return the text of these messages. With `as_prompt`, it ends where the next answer begins."""
        records = [self._as_record(message) for message in messages]
        return apply_template(
            self._tokenizer, records, tools=tools, arguments=self._arguments, as_prompt=as_prompt, source=self._source
        )

    def fit(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages as a client would send them. Nothing is added for what the template does not print."""
        fitted = [self._fit_reasoning(message) if message.role == "assistant" else message for message in messages]
        return with_ids(fitted, self._id_pattern)

    def render_answer(self, messages: Sequence[Message], tools: str, prompt: str) -> str:
        """Return the last message as the target would write it behind `prompt`, and what the template puts after it."""
        answer = messages[-1]._replace(name="")  # the prompt has opened the answer without one
        if answer.tool_calls and not self._prints_calls and not answer.content.strip():
            return ""
        prompt_opens_thinking = self._knows_think_tags and prompt.rstrip().endswith(THINK_OPEN)
        prompt_closes_thinking = self._knows_think_tags and prompt.rstrip().endswith(THINK_CLOSE)
        if prompt_closes_thinking:
            answer = answer._replace(reasoning="")
        text = self._text_behind_prompt(messages[:-1], answer, tools, prompt)
        if prompt_opens_thinking and THINK_CLOSE not in text:
            return f"{answer.reasoning}\n{THINK_CLOSE}\n\n{text}"
        if self._knows_think_tags and answer.reasoning and not self._prints_reasoning_of(answer):
            return f"{THINK_OPEN}\n{answer.reasoning}\n{THINK_CLOSE}\n\n{text}"
        return text

    def split_reply(self, reply: str, prompt_end: str) -> tuple[str, str]:
        """Return the reasoning and the content of a written reply, which may have been cut in either."""
        shape = self._reply_shape
        if shape.after_reasoning:
            reasoning, separator, content = reply.partition(shape.after_reasoning)
            prompt_opens_thinking = prompt_end.rstrip().endswith(THINK_OPEN)
            if separator or prompt_opens_thinking or reply.lstrip().startswith(shape.before_reasoning):
                return reasoning.strip().removeprefix(shape.before_reasoning).strip(), content.lstrip("\n")
        return "", reply.removeprefix(shape.before_bare_content)

    def call_sample(self) -> str | None:
        """Return how the template writes a call of the probe's tool, or None if it leaves out tools or calls."""
        with suppress(TemplateRefusal):
            prompt = self.render([_QUESTION], PROBE_TOOLS, as_prompt=True)
            answer = self.render_answer([_QUESTION, _CALLING_ANSWER], PROBE_TOOLS, prompt)
            if _TOOL_MARKER in prompt and MARKER in answer:
                return answer.replace(MARKER, "y")
        return None

    def prints_names(self) -> bool:
        """Return whether the template prints the `name` of a system, user or assistant message."""
        chat = [message._replace(name=_SECOND_MARKER) for message in (_QUESTION, _ANSWER, _QUESTION)]
        with_system = [Message("system", MARKER, name=_SECOND_MARKER), *chat]
        return any(_SECOND_MARKER in self._probe(probe, self._probe_tools, True) for probe in (chat, with_system))

    def answer_closing(self) -> Closing:
        """Return what the template writes behind the content of an ordinary answer."""
        return self._probe_closing(_ANSWER, Message("user", _SECOND_MARKER), self._probe_tools)

    def call_closing(self) -> Closing:
        """Return what the template writes behind the arguments of a tool call."""
        answer = _CALLING_ANSWER if self._prints_calls else _CALLING_ANSWER._replace(content=MARKER)
        return self._probe_closing(answer, _RESULT, PROBE_TOOLS)

    def _text_behind_prompt(self, history: Sequence[Message], answer: Message, tools: str, prompt: str) -> str:
        """Return the text that an answer adds to its prompt."""
        if self._question_before_content.startswith(self._question_prompt):
            text = self.render([*history, answer], tools)
            if text.startswith(prompt):
                return text.removeprefix(prompt)
            # The answer changes what stands before it, so it is rendered behind a bare question instead.
            text = self.render([_QUESTION, answer], self._probe_tools)
            if text.startswith(self._question_prompt):
                return text.removeprefix(self._question_prompt)
        # Even there the answer is opened otherwise than a prompt ends, so it begins where its content would.
        text = self.render([_QUESTION, answer._replace(reasoning="")], self._probe_tools)
        if text.startswith(self._question_before_content):
            return text.removeprefix(self._question_before_content)
        reason = "an answer does not follow its prompt"
        raise TemplateRefusal(detail=reason, reason=reason)

    def _as_record(self, message: Message) -> dict[str, Any]:
        record = message.as_openai()
        if self._takes_parts:
            record["content"] = [{"type": "text", "text": message.content}]
        if message.reasoning:  # templates look for it under three names
            record["reasoning"] = message.reasoning
            record["thinking"] = message.reasoning
        if self._takes_argument_objects:
            for call in record.get("tool_calls", ()):
                function = call["function"]
                with suppress(ValueError, RecursionError):  # arguments that are no JSON stay text
                    function["arguments"] = json.loads(function["arguments"] or "{}")
        return record

    def _fit_reasoning(self, answer: Message) -> Message:
        """Move a <think> block from an answer's content to its reasoning, and drop reasoning that cannot be shown."""
        if not self._knows_think_tags and not self._prints_reasoning_of(answer):
            return answer._replace(reasoning="")
        if not answer.reasoning and THINK_CLOSE in answer.content:
            reasoning, _, content = answer.content.partition(THINK_CLOSE)
            reasoning = reasoning.strip().removeprefix(THINK_OPEN).strip()
            answer = answer._replace(reasoning=reasoning, content=content.lstrip())
        return answer._replace(reasoning="") if self._is_thinking_off else answer

    def _prints_reasoning_of(self, answer: Message) -> bool:
        """Return whether the template prints the reasoning of such an answer. Some do so only beside a call."""
        return self._prints_reasoning or (bool(answer.tool_calls) and self._prints_reasoning_of_calls)

    def _prints_question(self) -> bool:
        return MARKER in self._probe([Message("user", MARKER)], self._probe_tools, as_prompt=True)

    def _prints_in_call(self, marker: str, reasoning: str = "") -> bool:
        """Return whether a call is rendered with this marker. An object that Python prints shows it escaped."""
        messages = [_QUESTION, _CALLING_ANSWER._replace(reasoning=reasoning)]
        return marker in self._probe([*messages, _RESULT], PROBE_TOOLS) or marker in self._probe(messages, PROBE_TOOLS)

    def _takes_call_id(self, call_id: str) -> bool:
        answer = _CALLING_ANSWER._replace(tool_calls=(_TOOL_CALL._replace(id=call_id),))
        return bool(self._probe([_QUESTION, answer, _RESULT._replace(tool_call_id=call_id)], PROBE_TOOLS))

    def _probe_reply_shape(self) -> _ReplyShape:
        shape = _ReplyShape()
        with suppress(TemplateRefusal):
            bare = self.render_answer([_QUESTION, _ANSWER], self._probe_tools, self._question_prompt)
            shape = shape._replace(before_bare_content=bare.partition(MARKER)[0])
            reasoned = self.render_answer([_QUESTION, _REASONED_ANSWER], self._probe_tools, self._question_prompt)
            if match := re.match(f"(?P<before>.*){_SECOND_MARKER}(?P<after>.*){MARKER}", reasoned, re.DOTALL):
                before_reasoning = match["before"].strip() or THINK_OPEN
                shape = shape._replace(before_reasoning=before_reasoning, after_reasoning=match["after"].strip())
        return shape

    def _probe_closing(self, answer: Message, next_message: Message, tools: str) -> Closing:
        """Return what follows an answer that ends in MARKER. The next message's content is the second marker."""
        as_last = self._probe([_QUESTION, answer], tools).rpartition(MARKER)[2]
        behind_answer = self._probe([_QUESTION, answer, next_message], tools).rpartition(MARKER)[2]
        return Closing(as_last, before_next=behind_answer.partition(_SECOND_MARKER)[0])

    def _probe(self, messages: Sequence[Message], tools: str, as_prompt: bool = False) -> str:
        """Return the text of these messages, or "" if the template refuses them."""
        with suppress(TemplateRefusal):
            return self.render(messages, tools, as_prompt)
        return ""


def with_fixed_date(source: str, today: datetime | None) -> str:
    """Return a template that prints this date as today's.

    transformers lets no function be passed to a template, so a macro hides its own `strftime_now`.
    """
    if today is None or "strftime_now" not in source:
        return source
    format_codes = sorted(set(re.findall(r"(?<!\{)%-?[A-Za-z]", source)))
    filters = "".join(f" | replace('{code}', {json.dumps(today.strftime(code))})" for code in format_codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
