"""The text that drafters are scored on: the target answers every turn once, and the answers can be kept."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError

from drafthead.configs.schema import GenerationSettings, Natural
from drafthead.data.chat import Chat
from drafthead.data.conversation import OPEN_ENDED, STRUCTURED, Conversation, Message
from drafthead.data.generation import Request, Writer
from drafthead.errors import InputError
from drafthead.files import digest, read_versioned, write_text
from drafthead.models.features import Features
from drafthead.models.target import Target

FORMAT_VERSION = 1
FILE_NAME = "replies.json"
_STRUCTURE = re.compile(r"\A\s*[\[{<]|```|^\s*\|.*\|\s*$", re.MULTILINE)  # data, code or a table
SYMBOL_SHARE = 0.2  # so that worked arithmetic counts too


@dataclass(frozen=True)
class Turn:
    conversation: int  # its index among the prompts
    number: int  # from 1
    task: str
    style: str
    question: str
    request: Request
    reply: list[int]


class ReplyStore(BaseModel):
    """Token ids, each reply under a digest of all that it depends on."""

    format_version: int = FORMAT_VERSION
    replies: dict[str, list[Natural]] = {}

    @staticmethod
    def load(folders: Iterable[Path]) -> "ReplyStore":
        """A file that is missing or unreadable is passed over: the target can answer again."""
        store = ReplyStore()
        for folder in dict.fromkeys(folders):
            try:
                store.replies |= ReplyStore.model_validate(read_versioned(folder / FILE_NAME, FORMAT_VERSION)).replies
            except (InputError, ValidationError):
                continue
        return store

    def save(self, folder: Path) -> None:
        write_text(folder / FILE_NAME, self.model_dump_json() + "\n")


class Answers:
    def __init__(
        self, target: Target, settings: GenerationSettings, max_new_tokens: int, taps: Sequence[int], store: ReplyStore
    ) -> None:
        self.target, self.max_new_tokens, self.taps, self.store = target, max_new_tokens, taps, store
        self.chat, self.writer = Chat(target, settings), Writer(target, settings, taps=taps)
        model = [target.identity.model, target.identity.fingerprint, target.merged, str(target.model.dtype)]
        self._conditions = digest([model, sorted(target.stop_tokens), settings.model_dump()])

    def turns(
        self, conversations: Sequence[tuple[int, Conversation]], most: int | None, advance: Callable[[float], None]
    ) -> Iterator[tuple[Turn, Features]]:
        """Each turn follows the target's own earlier answers. A conversation ends where the target has no room left."""
        for start in range(0, len(conversations), self.writer.batch_size):  # bounds the features held at once
            going = dict(conversations[start : start + self.writer.batch_size])
            messages = {index: list(found.messages) for index, found in going.items()}
            for turn in range(max(len(found.answer_indices[:most]) for found in going.values())):
                places = {i: place for i, found in going.items() for place in found.answer_indices[turn : turn + 1]}
                asked = {
                    i: request_for(messages[i][:place], self.chat, self.max_new_tokens) for i, place in places.items()
                }
                asked = {index: request for index, request in asked.items() if request.max_new_tokens > 1}
                going = {index: going[index] for index in asked}
                for index, (reply, features) in zip(asked, self._write(list(asked.values()), advance), strict=True):
                    found, place, text = going[index], places[index], self.chat.text(reply)
                    messages[index][place] = Message("assistant", text)
                    style, question = found.style or style_of(text), messages[index][place - 1].content
                    yield Turn(index, turn + 1, found.task, style, question, asked[index], reply), features

    def _write(self, requests: list[Request], advance: Callable[[float], None]) -> Iterator[tuple[list[int], Features]]:
        keys = [digest([self._conditions, request.prompt, request.max_new_tokens]) for request in requests]
        missing = {key: request for key, request in zip(keys, requests, strict=True) if not self._is_stored(key)}
        written = dict(zip(missing, self.writer.write(list(missing.values()), advance), strict=True))
        for key, request in zip(keys, requests, strict=True):
            if (fresh := written.pop(key, None)) and fresh.features:
                self.store.replies[key] = fresh.tokens
                yield fresh.tokens, fresh.features
            else:
                advance(1)
                reply = self.store.replies[key]
                yield reply, self.target.features(torch.tensor(request.prompt + reply), self.taps)

    def _is_stored(self, key: str) -> bool:
        reply = self.store.replies.get(key, [])
        return 0 < len(reply) <= self.max_new_tokens and max(reply) < self.target.identity.vocab_size


def request_for(history: Sequence[Message], chat: Chat, max_new_tokens: int) -> Request:
    tokens = chat.prompt(history)
    return Request(tokens, min(max_new_tokens, chat.max_positions - len(tokens)))


def style_of(reply: str) -> str:
    """For a prompt that is not tagged."""
    marks = "".join(reply.split())
    symbols = sum(mark.isascii() and not mark.isalpha() for mark in marks)
    return STRUCTURED if _STRUCTURE.search(reply) or symbols > SYMBOL_SHARE * len(marks) else OPEN_ENDED


def coloured(chat: Chat, emissions: Iterable[list[int]]) -> Iterator[tuple[str, bool]]:
    """The text of a reply, given round by round, in pieces: each with whether it was drafted."""
    reply: list[int] = []
    shown = 0
    for emitted in emissions:
        for tokens, drafted in [(emitted[:-1], True), (emitted[-1:], False)]:
            reply += tokens
            text = chat.text(reply).rstrip("\ufffd")  # a character may span several tokens
            if len(text) > shown:
                yield text[shown:], drafted
                shown = len(text)
