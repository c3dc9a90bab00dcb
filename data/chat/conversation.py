"""A conversation as text, whatever layout it was read from."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from drafthead.data.splits.text_keys import context_key, text_key, word_key
from drafthead.files import digest

STRUCTURED = "structured"
OPEN_ENDED = "open-ended"
STYLES = (STRUCTURED, OPEN_ENDED)


class ToolCall(NamedTuple):
    """An assistant's call of a tool."""

    name: str
    arguments: str  # JSON in one spelling; or the text as it was, if that is no JSON
    id: str = ""

    def as_openai(self) -> dict[str, Any]:
        """Return the call in the shape of OpenAI's chat API."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Message(NamedTuple):
    """One message of a conversation. Stored hashes depend on the order of these fields."""

    role: str  # system, user, assistant or tool
    content: str  # empty for an answer that is yet to be written
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # of the call that a tool's result answers
    name: str = ""  # of that tool, or of the speaker
    context_only: bool = False  # an answer that its record says not to learn from

    def as_openai(self) -> dict[str, Any]:
        """Return the message in the shape of OpenAI's chat API, without the optional fields that are empty."""
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.as_openai() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        return {"role": self.role, "content": self.content} | {key: value for key, value in optional.items() if value}


class GivenText(NamedTuple):
    """The hash and the size of a text that the target is given and does not write."""

    key: int
    characters: int
    from_user: bool


@dataclass(frozen=True)
class Conversation:
    """A conversation that has at least one user message, and ends with an assistant message."""

    messages: tuple[Message, ...]
    task: str = "all"
    style: str | None = None  # one of STYLES, if the record says so
    tools: str = ""  # their definitions: a JSON list in OpenAI's shape
    plain: bool = False  # one text with no roles, held as a user message that awaits its answer
    origin: str = field(default="", compare=False)  # its file and line

    @staticmethod
    def of_prompt(prompt: str, task: str = "all") -> "Conversation":
        """Return a conversation of one user message that awaits its answer."""
        return Conversation((Message("user", encodable(prompt)), Message("assistant", "")), task)

    @property
    def answer_indices(self) -> list[int]:
        """The indices of the assistant messages that answer the user. A greeting before that is only context."""
        roles = [message.role for message in self.messages]
        return [index for index in range(roles.index("user"), len(roles)) if roles[index] == "assistant"]

    @property
    def opening(self) -> tuple[Message, ...]:
        """The messages before the first answer."""
        return self.messages[: self.answer_indices[0]]

    @property
    def uses_tools(self) -> bool:
        """Whether the conversation defines or calls a tool."""
        return bool(self.tools) or any(message.tool_calls for message in self.messages)

    @property
    def given_texts(self) -> list[GivenText]:
        """The texts that the target is given and does not write: the tools, and each message that is no answer."""
        answer_indices = set(self.answer_indices)
        texts = []
        if self.tools:
            texts.append(GivenText(context_key(self.tools), len(self.tools), from_user=False))
        for index, message in enumerate(self.messages):
            if message.role == "user":
                texts.append(GivenText(text_key(message.content), len(message.content), from_user=True))
            elif message.content and index not in answer_indices:
                texts.append(GivenText(context_key(message.content), len(message.content), from_user=False))
        return texts

    @property
    def key(self) -> int:
        """A hash of all that the target is given, which is the same whatever the case and spacing."""
        return int(digest([text.key for text in self.given_texts]), 16)

    @property
    def prompt_keys(self) -> list[int]:
        """A hash of the words of each user message, as shards store it."""
        return [word_key(message.content) for message in self.messages if message.role == "user"]

    def as_prompt_record(self) -> dict[str, Any]:
        """Return all but the last answer as a JSON record, which the reader turns back into this conversation."""
        record: dict[str, Any] = {"task": self.task}
        if self.style:
            record["style"] = self.style
        if self.plain:
            record["text"] = self.messages[0].content
            return record
        messages = list(self.messages[:-1])
        if messages[-1].role == "assistant":  # which would be read as the last answer
            messages.append(Message("assistant", ""))
        record["messages"] = [_as_weighted_record(message) for message in messages]
        if self.tools:
            record["tools"] = json.loads(self.tools)
        return record


def encodable(text: str) -> str:
    """Return the text with "?" for any half of a surrogate pair. JSON can hold one, but no tokenizer takes it."""
    return text.encode(errors="replace").decode()


def _as_weighted_record(message: Message) -> dict[str, Any]:
    record = message.as_openai()
    if message.context_only:
        record["weight"] = 0
    return record
