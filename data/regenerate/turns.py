"""Turn conversations into documents, with the target's answers or with their own."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.long_text import all_tokens, first_tokens
from drafthead.data.chat.template import REFUSED, TemplateRefusal
from drafthead.data.chat.tokenization import Chat
from drafthead.data.chat.tool_calls import has_result
from drafthead.data.chat.transcript import Transcript
from drafthead.data.regenerate.local import LocalGenerator, Reply, Request
from drafthead.data.skipped import Skipped
from drafthead.models.batch import Document, Features

# A drafter learns from one token of a reply to the next, so it takes two.
SHORTEST_REPLY = 2
TOO_LONG, TOO_SHORT = "prompt fills data.max_length", "reply of one token"
NO_ANSWER, ONLY_CONTEXT = "no answer, and data.regenerate is false", "every answer is marked as context"
SERVER_REFUSED = "refused by the server"


class ReplyGenerator(Protocol):
    def write(self, requests: Sequence[Request], advance: Callable[[float], None]) -> list[Reply]: ...


@dataclass
class Dialogue:
    """A conversation while it is answered, turn by turn."""

    conversation: Conversation
    measured: bool = False  # the writer answers even a turn that a tool's result follows
    documents: list[Document] = field(default_factory=list)
    features: list[Features | None] = field(default_factory=list)  # where writing has left them
    cut_replies: int = 0
    logged_tokens: int = 0  # supervised tokens that the source gave, and no writer wrote
    lost_to_length: float = 0.0  # the share of its turns that data.max_length left no room for
    stopped: str | None = None  # why its later turns were left out
    done: bool = False  # no turn is left to answer

    def add(self, prompt: list[int] | Tensor, reply: Reply) -> None:
        """Each reply follows exactly the ids that the target saw.

        It joins the previous turn's document if that is still how its prompt begins. Otherwise the template
        has rewritten the history, or a reply encodes differently as text, and it starts a new document.
        """
        self.cut_replies += not reply.finished
        if len(reply.tokens) < SHORTEST_REPLY:
            return
        tokens = torch.from_numpy(np.concatenate([np.asarray(prompt, dtype=np.int64), reply.tokens]))
        document = Document(tokens, torch.zeros(len(tokens), dtype=torch.bool))
        document.supervised[len(prompt) :] = True
        earlier = self.documents[-1] if self.documents else None
        if earlier and len(earlier) < len(prompt) and torch.equal(earlier.tokens, document.tokens[: len(earlier)]):
            document.supervised[: len(earlier)] = self.documents.pop().supervised
            self.features.pop()
        self.documents.append(document)
        self.features.append(reply.features)

    def keep(self, prompt: Tensor, tokens: list[int], max_length: int) -> str | None:
        """Add an answer as it is given, or say why not."""
        if (room := max_length - len(prompt)) < SHORTEST_REPLY:
            return TOO_LONG
        self.add(prompt, Reply(tokens[:room], finished=len(tokens) <= room, features=None))
        if len(tokens) >= SHORTEST_REPLY:
            self.logged_tokens += min(len(tokens), room)
        return None

    def add_text(self, chat: Chat, max_length: int) -> None:
        """A text with no roles is supervised whole, in as many documents as it takes."""
        tokens = chain(all_tokens(chat.encode, self.conversation.messages[0].content), chat.eos)
        parts = iter(lambda: list(islice(tokens, max_length - len(chat.bos))), [])
        pieces = (Document.of_reply(chat.bos, part) for part in parts)
        self.documents = [piece for piece in pieces if len(piece) > SHORTEST_REPLY]
        self.features = [None] * len(self.documents)
        self.logged_tokens = sum(int(document.supervised.sum()) for document in self.documents)


def answer(
    conversations: Sequence[Conversation],
    chat: Chat,
    writer: ReplyGenerator | None,
    settings: DataSettings,
    advance: Callable[[float], None],
    *,
    measured: bool = False,
) -> list[Dialogue]:
    """The writer answers anew, each turn behind its own earlier answers. Without one, the data's answers stay.

    A turn that a tool's result answers stays in the history as logged, and is supervised so. If `measured`, the
    writer's own reply to that turn is supervised in its place.
    """
    dialogues = [Dialogue(conversation, measured) for conversation in conversations]
    for i, _, request, reply in written_turns(dialogues, chat, writer, settings, advance):
        dialogues[i].add(request.prompt, reply)
    return dialogues


def written_turns(
    dialogues: Sequence[Dialogue],
    chat: Chat,
    writer: ReplyGenerator | None,
    settings: DataSettings,
    advance: Callable[[float], None],
) -> Iterator[tuple[int, int, Request, Reply]]:
    """Yield each reply of the writer, with its dialogue's index, its turn's number and its request."""
    walks = {i: _walk(dialogue, chat, settings, advance, writer is not None) for i, dialogue in enumerate(dialogues)}
    asked = {i: turn for i, walk in walks.items() if (turn := next(walk))}
    if writer is None:
        return
    waiting = {i: request for i, (_, request) in asked.items()}
    stream = writer.stream if isinstance(writer, LocalGenerator) else partial(_in_rounds, writer)
    for i, reply in stream(waiting, advance):
        yield i, *asked.pop(i), reply
        if turn := walks[i].send(reply):
            asked[i], waiting[i] = turn, turn[1]
        else:
            del walks[i]  # it holds the reply, and so its features


def _in_rounds(
    author: ReplyGenerator, waiting: dict[int, Request], advance: Callable[[float], None]
) -> Iterator[tuple[int, Reply]]:
    """As `Writer.stream`, for an author that takes all waiting requests at once."""
    while keys := sorted(waiting):
        yield from zip(keys, author.write([waiting.pop(key) for key in keys], advance), strict=True)


def unusable(dialogues: Sequence[Dialogue]) -> Skipped:
    """The conversations that gave nothing to train on, and those that ended early."""
    skipped = Skipped()
    for dialogue in dialogues:
        if not dialogue.documents:
            skipped.add(dialogue.stopped or TOO_SHORT, dialogue.conversation.origin)
        elif dialogue.stopped:
            skipped.add(f"later turns only: {dialogue.stopped}", dialogue.conversation.origin)
    return skipped


def is_fault(reason: str) -> bool:
    """Whether a reason of `unusable` blames the data, and not its length or its own choice."""
    return reason in (NO_ANSWER, SERVER_REFUSED) or reason.startswith(REFUSED)


def _walk(
    dialogue: Dialogue,
    chat: Chat,
    settings: DataSettings,
    advance: Callable[[float], None],
    rewrite: bool,
) -> Generator[tuple[int, Request] | None, Reply, None]:
    """Keep the answers that stay, and yield a request for each other, to be sent its reply. Last, yield nothing."""
    found, max_length, most = dialogue.conversation, settings.max_length, settings.max_new_tokens
    messages, indices, written = found.messages, found.answer_indices, 0
    transcript = Transcript(chat, found, max_length)
    as_text = found.plain and not rewrite
    if as_text:
        dialogue.add_text(chat, max_length)
    elif not rewrite and all(messages[index].context_only for index in indices):
        dialogue.stopped = ONLY_CONTEXT
    for number, index in enumerate([] if as_text else indices, 1):
        given = messages[index]
        blank = not (given.content.strip() or given.tool_calls)
        logged = not blank and has_result(messages, index)
        try:
            if rewrite and (dialogue.measured or not logged):
                if found.plain and chat.is_base:
                    longest = max(max_length - most, max_length // 2)
                    prompt = chat.bos + first_tokens(chat.encode, messages[0].content, longest - len(chat.bos))
                    request = Request(prompt, min(most, max_length - len(prompt)))
                else:
                    request = transcript.request(index, most)
                if request.max_new_tokens < SHORTEST_REPLY:
                    dialogue.stopped = TOO_LONG
                else:
                    reply, written = (yield number, request), written + 1
                    dialogue.stopped = None if reply.tokens else SERVER_REFUSED
                    if not logged:
                        transcript.replace(index, chat.message(request, reply.tokens))
            elif not given.context_only:
                dialogue.stopped = NO_ANSWER if blank else dialogue.keep(*transcript.given(index), max_length)
        except TemplateRefusal as refusal:
            dialogue.stopped = refusal.reason
        if dialogue.stopped == TOO_LONG:
            dialogue.lost_to_length = 1 - (number - 1) / len(indices)
        if dialogue.stopped:
            break
    advance(len(indices) - written)
    dialogue.done = True
    yield None
