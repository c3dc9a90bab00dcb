"""Turn conversations into documents, with the target's answers or with their own."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from drafthead.configs.schema import DataSettings
from drafthead.data.chat import Chat, TemplateRefusal
from drafthead.data.conversation import Conversation, Message
from drafthead.data.generation import Reply, Request, Writer
from drafthead.models.batch import Document
from drafthead.models.features import Features

# A drafter learns from one token of a reply to the next, so it takes two.
SHORTEST_REPLY = 2


@dataclass
class Dialogue:
    """A conversation while it is answered, turn by turn."""

    conversation: Conversation
    messages: list[Message]
    documents: list[Document] = field(default_factory=list)
    features: list[Features | None] = field(default_factory=list)  # where writing has left them
    cut_replies: int = 0
    stopped: str | None = None  # why its later turns were left out

    def add(self, prompt: list[int], reply: Reply) -> None:
        """Each reply follows exactly the ids that the target saw.

        It joins the previous turn's document if that is still how its prompt begins. Otherwise the template
        has rewritten the history, or a reply encodes differently as text, and it starts a new document.
        """
        self.cut_replies += not reply.finished
        if len(reply.tokens) < SHORTEST_REPLY:
            return
        document = Document.of_reply(prompt, reply.tokens)
        earlier = self.documents[-1] if self.documents else None
        if earlier and len(earlier) < len(prompt) and torch.equal(earlier.tokens, document.tokens[: len(earlier)]):
            document.supervised[: len(earlier)] = self.documents.pop().supervised
            self.features.pop()
        self.documents.append(document)
        self.features.append(reply.features)


def answer(
    conversations: Sequence[Conversation],
    chat: Chat,
    writer: Writer | None,
    settings: DataSettings,
    advance: Callable[[float], None],
) -> list[Dialogue]:
    """The writer answers every turn anew, each behind its own earlier answers. Without one, the data's stay."""
    dialogues = [Dialogue(conversation, list(conversation.messages)) for conversation in conversations]
    for turn in range(max(len(conversation.answer_indices) for conversation in conversations)):
        waiting: list[tuple[Dialogue, int, Request]] = []
        for dialogue in dialogues:
            for index in dialogue.conversation.answer_indices[turn : turn + 1]:
                if request := _take_turn(dialogue, index, chat, settings, rewrite=writer is not None):
                    waiting.append((dialogue, index, request))
                else:
                    advance(1)
        replies = writer.write([request for *_, request in waiting], advance) if writer else []
        for (dialogue, index, request), reply in zip(waiting, replies, strict=True):
            dialogue.add(request.prompt, reply)
            dialogue.messages[index] = Message("assistant", chat.text(reply.tokens))
    return dialogues


def unusable(dialogues: Sequence[Dialogue]) -> Counter[str]:
    """The conversations that gave nothing to train on, by reason."""
    return Counter(dialogue.stopped or "reply of one token" for dialogue in dialogues if not dialogue.documents)


def _take_turn(dialogue: Dialogue, index: int, chat: Chat, settings: DataSettings, rewrite: bool) -> Request | None:
    """Return what to ask of the target; or keep the given answer, or stop the dialogue, and return nothing."""
    if dialogue.stopped:
        return None
    history, given = dialogue.messages[:index], dialogue.messages[index].content
    try:
        prompt = chat.prompt(history)
        room = settings.max_length - len(prompt)
        if room < SHORTEST_REPLY:
            dialogue.stopped = "prompt fills data.max_length"
        elif rewrite:
            return Request(prompt, min(room, settings.max_new_tokens))
        elif not given.strip():
            dialogue.stopped = "no answer, and data.regenerate is false"
        else:
            tokens = chat.answer(history, given)
            dialogue.add(prompt, Reply(tokens[:room], finished=len(tokens) <= room, features=None))
    except TemplateRefusal as refusal:
        dialogue.stopped = refusal.reason
    return None
