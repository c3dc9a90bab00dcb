"""A conversation as text, whatever layout it was read from."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drafthead.data.splits.text_keys import context_key, text_key, word_key
from drafthead.files import digest

STYLES = STRUCTURED, OPEN_ENDED = "structured", "open-ended"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON in one spelling; or the text as it was, if that is no JSON
    id: str = ""


class Message(NamedTuple):
    role: str  # system, user, assistant or tool
    content: str  # empty for an answer that is yet to be written
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # of the call that a tool's result answers
    name: str = ""  # of that tool
    context_only: bool = False  # an answer that its record says not to learn from

    def as_openai(self) -> dict[str, Any]:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extra = {"reasoning_content": self.reasoning, "tool_calls": calls}
        extra |= {"tool_call_id": self.tool_call_id, "name": self.name}
        return {"role": self.role, "content": self.content} | {key: value for key, value in extra.items() if value}


class GivenText(NamedTuple):
    key: int
    characters: int
    from_user: bool


@dataclass(frozen=True)
class Conversation:
    """It has a user message, and ends with an assistant message."""

    messages: tuple[Message, ...]
    task: str = "all"
    style: str | None = None  # one of STYLES, if the record says so
    tools: str = ""  # their definitions: a JSON list in OpenAI's shape
    plain: bool = False  # one text with no roles, held as a user message that awaits its answer
    origin: str = field(default="", compare=False)  # its file and line

    @staticmethod
    def of_prompt(prompt: str, task: str = "all") -> "Conversation":
        return Conversation((Message("user", encodable(prompt)), Message("assistant", "")), task)

    @property
    def answer_indices(self) -> list[int]:
        """The assistant messages that answer the user. A greeting that opens the chat is only context."""
        roles = [message.role for message in self.messages]
        return [i for i in range(roles.index("user"), len(roles)) if roles[i] == "assistant"]

    @property
    def opening(self) -> tuple[Message, ...]:
        """All that comes before the first answer."""
        return self.messages[: self.answer_indices[0]]

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message.tool_calls for message in self.messages)

    @property
    def given_texts(self) -> list[GivenText]:
        """All that the target is given and does not write: the tools, and each message that is no answer."""
        answers = set(self.answer_indices)
        texts = [(self.tools, False)]
        texts += [(said.content, said.role == "user") for i, said in enumerate(self.messages) if i not in answers]
        return [
            GivenText(text_key(text) if from_user else context_key(text), len(text), from_user)
            for text, from_user in texts
            if text or from_user
        ]

    @property
    def key(self) -> int:
        """A number for all that it gives the target, the same whatever the case and spacing."""
        return int(digest([text.key for text in self.given_texts]), 16)

    @property
    def prompt_keys(self) -> list[int]:
        """A number for the words of each user message, as shards store it."""
        return [word_key(message.content) for message in self.messages if message.role == "user"]

    def as_prompt_record(self) -> dict[str, Any]:
        """All but the last answer, in a layout that reads back the same."""
        tags = {"task": self.task} | ({"style": self.style} if self.style else {})
        if self.plain:
            return tags | {"text": self.messages[0].content}
        messages = [found.as_openai() | ({"weight": 0} if found.context_only else {}) for found in self.messages[:-1]]
        if self.messages[-2].role == "assistant":  # or that one would be taken for the last answer
            messages.append(Message("assistant", "").as_openai())
        return tags | {"messages": messages} | ({"tools": json.loads(self.tools)} if self.tools else {})


def encodable(text: str) -> str:
    """JSON and command lines can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
