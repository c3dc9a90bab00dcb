"""Turn conversations into training documents, one turn at a time, with new replies or with the answers that they have.

A turn's prompt holds the replies to the turns before it. So each conversation is walked by a Python generator that
yields a request, and is sent the reply before it renders the next. `written_turns` runs many such walks together.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.long_text import all_tokens, first_tokens
from drafthead.data.chat.template import REFUSED, TemplateRefusal
from drafthead.data.chat.tokenization import Chat
from drafthead.data.chat.tool_calls import has_result
from drafthead.data.chat.transcript import Transcript
from drafthead.data.regenerate.journaled import JournaledGenerator
from drafthead.data.regenerate.local import LocalGenerator, OnProgress, Reply, Request
from drafthead.data.skipped import Skipped
from drafthead.models.batch import Document, Features

# A drafter learns from one token of a reply to the next, so it takes two.
SHORTEST_REPLY = 2

# Why a conversation, or the rest of one, is left out. These texts are stored in each shard's counts.
TOO_LONG = "prompt fills data.max_length"
TOO_SHORT = "reply of one token"
NO_ANSWER = "no answer, and data.regenerate is false"
ONLY_CONTEXT = "every answer is marked as context"
SERVER_REFUSED = "refused by the server"


class ReplyGenerator(Protocol):
    """Whatever answers prompts: the loaded target, or a server."""

    def write(self, requests: Sequence[Request], advance: OnProgress) -> list[Reply]:
        """Return one reply for each request, in order. An empty one means that the prompt was refused."""
        ...


class WrittenTurn(NamedTuple):
    """A new reply, with the turn that it answers."""

    dialogue_index: int
    number: int  # of the turn in its conversation, from 1
    request: Request
    reply: Reply


@dataclass
class Dialogue:
    """A conversation while it is answered turn by turn, with the documents that it has given so far."""

    conversation: Conversation
    measured: bool = False  # it gets a new reply even to a turn that a tool's result follows
    documents: list[Document] = field(default_factory=list)
    features: list[Features | None] = field(default_factory=list)  # of each document, if writing it gave them
    answers: dict[int, Message] = field(default_factory=dict)  # the new or logged one of each turn so far, by index
    cut_replies: int = 0
    logged_tokens: int = 0  # the supervised tokens that come from the source, and not from a generator
    lost_to_length: float = 0.0  # the share of its turns that data.max_length left no room for
    stop_reason: str | None = None  # why its later turns were left out
    done: bool = False  # no turn is left to answer

    @property
    def num_tokens(self) -> int:
        """The tokens in all its documents."""
        return sum(len(document) for document in self.documents)

    @property
    def messages(self) -> list[Message]:
        """The conversation as it has been answered, up to its last turn that could be used."""
        messages = self.conversation.messages[: max(self.answers, default=0) + 1]
        return [self.answers.get(index, message) for index, message in enumerate(messages)]

    def add(self, prompt: list[int] | Tensor, reply: Reply) -> None:
        """Add a reply, behind exactly the ids that the target saw.

        It joins the previous turn's document if that is still how its prompt begins. Otherwise the template has
        rewritten the history, or a reply encodes differently as text, and it starts a new document.
        """
        if not reply.finished:
            self.cut_replies += 1
        if len(reply.tokens) < SHORTEST_REPLY:
            return
        tokens = torch.from_numpy(np.concatenate([np.asarray(prompt, dtype=np.int64), reply.tokens]))
        supervised = torch.zeros(len(tokens), dtype=torch.bool)
        supervised[len(prompt) :] = True
        if self._continues_last_document(tokens[: len(prompt)]):
            previous = self.documents.pop()
            self.features.pop()
            supervised[: len(previous)] = previous.supervised
        self.documents.append(Document(tokens, supervised))
        self.features.append(reply.features)

    def add_logged_answer(self, prompt: Tensor, tokens: list[int], max_length: int) -> None:
        """Add an answer as the source gives it, as far as it fits. Set `stop_reason` if none of it does."""
        room = max_length - len(prompt)
        if room < SHORTEST_REPLY:
            self.stop_reason = TOO_LONG
            return
        self.add(prompt, Reply(tokens[:room], finished=len(tokens) <= room, features=None))
        if len(tokens) >= SHORTEST_REPLY:
            self.logged_tokens += min(len(tokens), room)

    def add_plain_text(self, chat: Chat, max_length: int) -> None:
        """Add a text that has no roles. It is supervised whole, in as many documents as it takes."""
        tokens = chain(all_tokens(chat.encode, self.conversation.messages[0].content), chat.eos)
        while part := list(islice(tokens, max_length - len(chat.bos))):
            document = Document.of_reply(chat.bos, part)
            if len(document) > SHORTEST_REPLY:
                self.documents.append(document)
                self.features.append(None)
                self.logged_tokens += len(part)

    def _continues_last_document(self, prompt: Tensor) -> bool:
        if not self.documents:
            return False
        previous = self.documents[-1].tokens
        return len(previous) < len(prompt) and torch.equal(previous, prompt[: len(previous)])


def answer_conversations(
    conversations: Sequence[Conversation],
    chat: Chat,
    generator: ReplyGenerator | None,
    settings: DataSettings,
    advance: OnProgress,
    *,
    measured: bool = False,
) -> list[Dialogue]:
    """Return the conversations' documents, with a new reply to each turn, or without a generator their own answers.

    A turn that a tool's result answers stays in the history as logged, and is supervised so. If `measured`, the
    generator's own reply to that turn is supervised in its place.
    """
    dialogues = [Dialogue(conversation, measured) for conversation in conversations]
    for turn in written_turns(dialogues, chat, generator, settings, advance):
        dialogues[turn.dialogue_index].add(turn.request.prompt, turn.reply)
    return dialogues


def written_turns(
    dialogues: Sequence[Dialogue],
    chat: Chat,
    generator: ReplyGenerator | None,
    settings: DataSettings,
    advance: OnProgress,
) -> Iterator[WrittenTurn]:
    """Yield each new reply as it is written. The caller may add it to its dialogue; logged answers are added here."""
    walks: dict[int, _Walk] = {}
    pending: dict[int, _PendingTurn] = {}
    for index, dialogue in enumerate(dialogues):
        walk = _walk(dialogue, chat, settings, advance, regenerate=generator is not None)
        if first_turn := next(walk):
            walks[index] = walk
            pending[index] = first_turn
    if generator is None:
        return

    waiting = {index: turn.request for index, turn in pending.items()}
    for index, reply in _stream(generator, waiting, advance):
        turn = pending.pop(index)
        yield WrittenTurn(dialogue_index=index, number=turn.number, request=turn.request, reply=reply)
        if next_turn := walks[index].send(reply):
            pending[index] = next_turn
            waiting[index] = next_turn.request
        else:
            del walks[index]


def count_unusable(dialogues: Sequence[Dialogue]) -> Skipped:
    """Count by reason the conversations that gave nothing to train on, and those that ended early."""
    skipped = Skipped()
    for dialogue in dialogues:
        if not dialogue.documents:
            skipped.add(dialogue.stop_reason or TOO_SHORT, dialogue.conversation.origin)
        elif dialogue.stop_reason:
            skipped.add(f"later turns only: {dialogue.stop_reason}", dialogue.conversation.origin)
    return skipped


def is_fault(reason: str) -> bool:
    """Return whether a reason for skipping a conversation is a defect, and not its length or the source's choice."""
    return reason in (NO_ANSWER, SERVER_REFUSED) or reason.startswith(REFUSED)


def _stream(generator: ReplyGenerator, waiting: dict[int, Request], advance: OnProgress) -> Iterator[tuple[int, Reply]]:
    """Do what `LocalGenerator.stream` does. Any other generator takes all waiting requests at once, in rounds."""
    if isinstance(generator, LocalGenerator | JournaledGenerator):
        yield from generator.stream(waiting, advance)
        return
    while keys := sorted(waiting):
        requests = [waiting.pop(key) for key in keys]
        yield from zip(keys, generator.write(requests, advance), strict=True)


class _PendingTurn(NamedTuple):
    number: int
    request: Request


# It yields each turn that needs a new reply, and must be sent that reply. When no turn is left, it yields None.
_Walk = Generator[_PendingTurn | None, Reply, None]


def _walk(dialogue: Dialogue, chat: Chat, settings: DataSettings, advance: OnProgress, regenerate: bool) -> _Walk:
    conversation = dialogue.conversation
    answer_indices = conversation.answer_indices
    num_written = 0
    if conversation.plain and not regenerate:
        dialogue.add_plain_text(chat, settings.max_length)
    elif not regenerate and all(conversation.messages[index].context_only for index in answer_indices):
        dialogue.stop_reason = ONLY_CONTEXT
    else:
        num_written = yield from _walk_turns(dialogue, chat, settings, regenerate)
    advance(len(answer_indices) - num_written)  # the generator reports the turns that it writes
    dialogue.done = True
    yield None


def _walk_turns(
    dialogue: Dialogue, chat: Chat, settings: DataSettings, regenerate: bool
) -> Generator[_PendingTurn, Reply, int]:
    """Go through the turns until one sets the dialogue's `stop_reason`. Return how many got a new reply."""
    conversation = dialogue.conversation
    answer_indices = conversation.answer_indices
    transcript = Transcript(chat, conversation, settings.max_length)
    num_written = 0
    for number, index in enumerate(answer_indices, 1):
        answer = logged_answer = conversation.messages[index]
        is_blank = not logged_answer.content.strip() and not logged_answer.tool_calls
        # A tool's result belongs to the logged call, so that call must stay in the history.
        stays_in_history = not is_blank and has_result(conversation.messages, index)
        try:
            if regenerate and (dialogue.measured or not stays_in_history):
                if conversation.plain and chat.is_base:
                    request = _continuation_request(conversation.messages[0].content, chat, settings)
                else:
                    request = transcript.request(index, settings.max_new_tokens)
                if request.max_new_tokens < SHORTEST_REPLY:
                    dialogue.stop_reason = TOO_LONG
                else:
                    reply = yield _PendingTurn(number, replace(request, measured=dialogue.measured))
                    num_written += 1
                    if not reply.tokens:
                        dialogue.stop_reason = SERVER_REFUSED
                    if not stays_in_history:
                        answer = chat.reply_as_message(request, reply.tokens)
                        transcript.replace(index, answer)
            elif logged_answer.context_only:
                continue
            elif is_blank:
                dialogue.stop_reason = NO_ANSWER
            else:
                prompt, answer_tokens = transcript.tokenize_logged_turn(index)
                dialogue.add_logged_answer(prompt, answer_tokens, settings.max_length)
        except TemplateRefusal as refusal:
            dialogue.stop_reason = refusal.reason
        if dialogue.stop_reason == TOO_LONG:
            dialogue.lost_to_length = 1 - (number - 1) / len(answer_indices)
        if dialogue.stop_reason:
            break
        dialogue.answers[index] = answer
    return num_written


def _continuation_request(text: str, chat: Chat, settings: DataSettings) -> Request:
    """Return the request with which a base model continues a text. The prompt may take at least half the length."""
    max_prompt_tokens = max(settings.max_length - settings.max_new_tokens, settings.max_length // 2)
    prompt = chat.bos + first_tokens(chat.encode, text, max_prompt_tokens - len(chat.bos))
    return Request(prompt, min(settings.max_new_tokens, settings.max_length - len(prompt)))
