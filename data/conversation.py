"""A conversation as text, whatever layout it was read from."""

import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from drafthead.files import digest

STYLES = STRUCTURED, OPEN_ENDED = "structured", "open-ended"


class Message(NamedTuple):
    role: str  # system, user or assistant
    content: str  # empty for an answer that is yet to be written


@dataclass(frozen=True)
class Conversation:
    """Every user message is followed, at last, by an assistant message."""

    messages: tuple[Message, ...]
    task: str = "all"
    style: str | None = None  # one of STYLES, if the record says so

    @staticmethod
    def of_prompt(prompt: str, task: str = "all") -> "Conversation":
        return Conversation((Message("user", encodable(prompt)), Message("assistant", "")), task)

    @property
    def answer_indices(self) -> list[int]:
        """The assistant messages that answer the user. A greeting that opens the chat is only context."""
        roles = [message.role for message in self.messages]
        return [i for i, role in enumerate(roles) if role == "assistant" and "user" in roles[:i]]

    @property
    def opening(self) -> tuple[Message, ...]:
        """All that comes before the first answer."""
        return self.messages[: self.answer_indices[0]]

    @property
    def prompt_keys(self) -> list[int]:
        """A number for each user message, the same whatever its case, spacing and punctuation."""
        return [_key(message.content) for message in self.messages if message.role == "user"]

    @property
    def key(self) -> int:
        return self.prompt_keys[0]


def encodable(text: str) -> str:
    """JSON and command lines can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _key(text: str) -> int:
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    return int(digest(words or text), 16) >> 1  # fits a signed 64-bit tensor
