"""The text that drafters are scored on: the target answers every turn once, and the answers can be kept."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError

from drafthead.configs.sections.base import Natural
from drafthead.configs.sections.data import DataSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import OPEN_ENDED, STRUCTURED, Conversation, Message
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.local import LocalGenerator, Reply, Request
from drafthead.data.regenerate.turns import Dialogue, is_fault, unusable, written_turns
from drafthead.errors import InputError
from drafthead.files import digest, read_versioned, write_text
from drafthead.models.batch import Features
from drafthead.models.target.model import Target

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
        self.chat, self.writer = Chat(target, settings), LocalGenerator(target, settings, taps=taps)
        model = [target.identity.model, target.identity.fingerprint, target.merged, str(target.model.dtype)]
        self._conditions = digest([model, sorted(target.stop_tokens), settings.model_dump()])

    def turns(
        self, conversations: Sequence[tuple[int, Conversation]], most: int | None, advance: Callable[[float], None]
    ) -> Iterator[tuple[Turn, Features]]:
        """Each turn follows the target's own earlier answers, or the logged one where a tool's result answers that.

        A conversation ends where the target has no room left, or where its template refuses it.
        """
        limits = DataSettings().changed(max_length=self.chat.max_positions, max_new_tokens=self.max_new_tokens)
        dialogues = [
            Dialogue(replace(found, messages=found.messages[: found.answer_indices[:most][-1] + 1]), measured=True)
            for _, found in conversations
        ]
        size, answered = self.writer.batch_size, False
        for start in range(0, len(dialogues), size):  # bounds the features held at once
            batch = dialogues[start : start + size]
            for i, number, request, reply in written_turns(batch, self.chat, self, limits, advance):
                (index, found), answered = conversations[start + i], True
                style = found.style or style_of(self.chat.message(request, reply.tokens).content)
                question = found.messages[found.answer_indices[number - 1] - 1].content
                features = reply.features or self.target.features(
                    torch.tensor(request.prompt + reply.tokens), self.taps
                )
                yield Turn(index, number, found.task, style, question, request, reply.tokens), features
        if not answered and any(map(is_fault, (skipped := unusable(dialogues)).counts)):
            raise InputError(
                f"No prompt can be asked ({skipped})", "Correct their roles, the template or template_args."
            )

    def write(self, requests: Sequence[Request], advance: Callable[[float], None]) -> list[Reply]:
        """A stored reply comes without features."""
        keys = [digest([self._conditions, request.prompt, request.max_new_tokens]) for request in requests]
        missing = {key: request for key, request in zip(keys, requests, strict=True) if not self._is_stored(key)}
        written = dict(zip(missing, self.writer.write(list(missing.values()), advance), strict=True))
        self.store.replies |= {key: reply.tokens for key, reply in written.items()}
        advance(len(keys) - len(written))
        stored, stops = self.store.replies, self.target.stop_tokens
        return [written.get(key) or Reply(stored[key], stored[key][-1] in stops, None) for key in keys]

    def _is_stored(self, key: str) -> bool:
        reply = self.store.replies.get(key, [])
        return 0 < len(reply) <= self.max_new_tokens and max(reply) < self.target.identity.vocab_size


def request_for(history: Sequence[Message], chat: Chat, max_new_tokens: int) -> Request:
    return chat.request(history, "", max_new_tokens, chat.max_positions)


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
