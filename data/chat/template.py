"""One chat template, as text. What it can do is found by rendering markers, never from a model's name."""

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

MARKER, SECOND, THIRD = "\ue000", "\ue001", "\ue002"  # private use: no template changes them
OPEN, CLOSE = "<think>", "</think>"
REFUSED = "refused by the chat template"
QUESTION, ANSWER = Message("user", "?"), Message("assistant", MARKER)
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS = json.dumps([{"type": "function", "function": {"name": "f", "description": THIRD, "parameters": _PARAMETERS}}])

CALL = Message("assistant", "", tool_calls=(ToolCall("f", f'{{"x": "{MARKER}"}}', "a" * 9),))
RESULT = Message("tool", SECOND, tool_call_id="a" * 9, name="f")


class Closing(NamedTuple):
    """What a template writes behind an answer."""

    last: str  # when it is the last message
    earlier: str  # when the chat goes on, up to the next message's content


class TemplateRefusal(InputError):
    def __init__(self, why: str, reason: str) -> None:
        self.reason = f"{REFUSED}: {reason}"
        super().__init__(f"A prompt was {REFUSED}: {why}", "Correct its roles, the template or template_args.")


class Template:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, source: str, arguments: Mapping[str, Any], tools: str = ""
    ) -> None:
        """`tools` is for a template that cannot render without any."""
        self.tokenizer, self.source, self.arguments, self._tools = tokenizer, source, arguments, tools
        self._parses = True
        self._asked = self._probe([QUESTION], tools, prompt=True)
        self._header = self._probe([QUESTION, ANSWER], tools).partition(MARKER)[0]
        self._tags = OPEN in source or CLOSE in source
        self._field = SECOND in self._probe([QUESTION, ANSWER._replace(reasoning=SECOND)], tools)
        self._may_think = not self._asked.rstrip().endswith(CLOSE)
        # Most templates encode a call's arguments, so take an object, as servers give it. Some paste them.
        if not self._shows(CALL):
            self._parses = False  # so that the next probe gives the arguments as text
            if not self._shows(CALL):  # it prints them in neither form
                self._parses = True
        self._prints_calls = self._shows(CALL)
        usual_id = CALL._replace(tool_calls=(CALL.tool_calls[0]._replace(id="call_1"),))
        takes_any_id = self._probe([QUESTION, usual_id, RESULT._replace(tool_call_id="call_1")], TOOLS)
        self._ids = ANY_ID if takes_any_id else SHORT_ID
        self._field_beside_calls = self._shows(CALL._replace(reasoning=THIRD * 2), THIRD * 2)
        self._lead = self._thought = self._between = ""  # before bare content, before reasoning, and after it
        with suppress(TemplateRefusal):
            self._lead = self.answer([QUESTION, ANSWER], tools, self._asked).partition(MARKER)[0]
            shape = self.answer([QUESTION, ANSWER._replace(reasoning=SECOND)], tools, self._asked)
            if found := re.match(f"(.*){SECOND}(.*){MARKER}", shape, re.DOTALL):
                self._thought, self._between = found[1].strip() or OPEN, found[2].strip()

    def fit(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages as a client would send them. Nothing is added for what the template does not print."""
        found = [self._with_reasoning(message) if message.role == "assistant" else message for message in messages]
        return with_ids(found, self._ids)

    def answer(self, messages: Sequence[Message], tools: str, prompt: str) -> str:
        """The last message as the target would write it behind `prompt`, and what the template puts after it."""
        last, end = messages[-1], prompt.rstrip() if self._tags else ""
        if last.tool_calls and not (self._prints_calls or last.content.strip()):
            return ""
        last = last._replace(reasoning="") if end.endswith(CLOSE) else last
        # Where an answer changes what stands before it, it is rendered behind a bare question instead. Where even
        # that is opened otherwise than a prompt, the answer begins where its content would.
        attempts = [([*messages[:-1], last], tools, prompt), ([QUESTION, last], self._tools, self._asked)]
        attempts *= self._header.startswith(self._asked)
        for shown, given, before in [*attempts, ([QUESTION, last._replace(reasoning="")], self._tools, self._header)]:
            if (whole := self.render(shown, given)).startswith(before):
                text = whole[len(before) :]
                if end.endswith(OPEN) and CLOSE not in text:
                    return f"{last.reasoning}\n{CLOSE}\n\n{text}"
                inline = self._tags and last.reasoning and not self._has_field(last)
                return f"{OPEN}\n{last.reasoning}\n{CLOSE}\n\n{text}" if inline else text
        raise TemplateRefusal(*["an answer does not follow its prompt"] * 2)

    def split(self, reply: str, prompt_end: str) -> tuple[str, str]:
        """The reasoning and the content of a written reply, which may have been cut in either."""
        reasoning, ended, content = reply.partition(self._between) if self._between else (reply, "", "")
        opened = prompt_end.rstrip().endswith(OPEN) or reply.lstrip().startswith(self._thought)
        if ended or (self._between and opened):
            return reasoning.strip().removeprefix(self._thought).strip(), content.lstrip("\n")
        return "", reply.removeprefix(self._lead)

    def closing(self, of_call: bool = False) -> Closing:
        """Return what follows an ordinary answer, or what follows the arguments of a call."""
        answer, following, tools = ANSWER, Message("user", SECOND), self._tools
        if of_call:
            answer = CALL if self._prints_calls else CALL._replace(content=MARKER)
            following, tools = RESULT, TOOLS
        last = self._probe([QUESTION, answer], tools).rpartition(MARKER)[2]
        earlier = self._probe([QUESTION, answer, following], tools).rpartition(MARKER)[2].partition(SECOND)[0]
        return Closing(last, earlier)

    def render(self, messages: Sequence[Message], tools: str = "", prompt: bool = False) -> str:
        try:
            records = [self._record(message) for message in messages]
            options = {**self.arguments, **({"tools": json.loads(tools)} if tools else {})}
            return str(
                self.tokenizer.apply_chat_template(
                    records, chat_template=self.source, add_generation_prompt=prompt, tokenize=False, **options
                )
            )
        except Exception as error:  # a template is a program, and may raise anything
            why = first_line(error)  # a reason only if it quotes no data, so that reasons stay few
            raise TemplateRefusal(why, why if why in self.source else type(error).__name__) from None

    def _record(self, message: Message) -> dict[str, Any]:
        record = message.as_openai()
        record |= {"reasoning": message.reasoning, "thinking": message.reasoning} if message.reasoning else {}
        for call in record.get("tool_calls", ()) if self._parses else ():
            with suppress(ValueError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        return record

    def _with_reasoning(self, message: Message) -> Message:
        knows_reasoning = self._tags or self._has_field(message)
        if knows_reasoning and not message.reasoning and CLOSE in message.content:
            reasoning, _, content = message.content.partition(CLOSE)
            message = message._replace(reasoning=reasoning.strip().removeprefix(OPEN).strip(), content=content.lstrip())
        return message if knows_reasoning and self._may_think else message._replace(reasoning="")

    def _has_field(self, answer: Message) -> bool:
        """Return whether the template prints the reasoning of such an answer. Some do so only beside a call."""
        return self._field or (bool(answer.tool_calls) and self._field_beside_calls)

    def _shows(self, call: Message, marker: str = MARKER) -> bool:
        """Return whether a call is rendered with this marker. An object that Python prints shows it escaped."""
        return any(marker in self._probe([QUESTION, call, *more], TOOLS) for more in ([RESULT], []))

    def _probe(self, messages: Sequence[Message], tools: str, prompt: bool = False) -> str:
        with suppress(TemplateRefusal):
            return self.render(messages, tools, prompt)
        return ""


def dated(source: str, today: datetime | None) -> str:
    """The template with its clock stopped. transformers passes it no function, so a macro hides the real one."""
    if today is None or "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"(?<!\{)%-?[A-Za-z]", source)))
    filters = "".join(f" | replace('{code}', {json.dumps(today.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
