"""Hold any number of conversations: their text on disk, and a few numbers for each in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from drafthead.configs.sections.data import DataSettings, SourceSettings
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.rendering import Rendering
from drafthead.data.chat.tool_calls import has_result
from drafthead.data.reader import SEED_PROMPTS, stream_conversations
from drafthead.data.skipped import Skipped
from drafthead.data.splits.text_keys import word_key
from drafthead.files import digest

if TYPE_CHECKING:
    from drafthead.data.splits.pool_file import PoolFile

Indices = NDArray[np.int64]
CHARACTERS_PER_TOKEN = 3
TEMPLATE_TOKENS = 32  # for each message
_COLUMNS = {
    "content_hash": "u8",  # tells duplicates, and shuffles alike in any order of the files
    "tags_hash": "u8",  # of the task and the style
    "task_hash": "u8",
    "uses_tools": "?",
    "source": "i4",  # its index in data.sources
    "opening": "i4",  # the characters before the first answer
    "tokens": "i4",  # a generous guess, without the replies that are yet to be written
    "answers": "i4",
}
_ROW = np.dtype(list(_COLUMNS.items()))


class Pool:
    """The conversations that a run chooses from, by index.

    `rows` holds the numbers of each conversation, by the names in `_COLUMNS`. `texts` holds the keys of the texts
    that it gives the target.
    """

    def __init__(self, file: "PoolFile") -> None:
        self.file = file
        self.rows = file.numbers(_ROW)
        self.texts = file.given_texts()

    @staticmethod
    def of_sources(settings: DataSettings, skipped: Skipped, rendering: Rendering | None = None) -> "Pool":
        """Read the recipe's sources, or the seed prompts if it has none. Unusable rows are counted in `skipped`."""
        sources = [source.changed(columns=source.columns or settings.columns) for source in settings.sources]
        sources = sources or [SourceSettings(path=str(SEED_PROMPTS))]
        streams = [
            stream_conversations(
                source, skipped, settings.max_unusable, rendering=rendering, asks_plain_text=settings.regenerate
            )
            for source in sources
        ]
        return _build(streams, settings)

    @staticmethod
    def of_conversations(conversations: Iterable[Conversation], settings: DataSettings) -> "Pool":
        """Return a pool of conversations that come from no source of the recipe."""
        return _build([conversations], settings)

    @staticmethod
    def open(path: Path) -> "Pool":
        """Return the pool whose file was copied to this path."""
        from drafthead.data.splits.pool_file import PoolFile

        return Pool(PoolFile.open(path))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Conversation]:
        return iter(self.file)

    def __getitem__(self, index: int) -> Conversation:
        return self.read([index])[0]

    def read(self, indices: Iterable[int]) -> list[Conversation]:
        """Return the conversations at these indices."""
        return self.file.read([int(index) for index in indices])

    def most_tokens(self, indices: Indices, settings: DataSettings) -> int:
        """Return a generous guess at the tokens of these conversations, with every reply at its limit."""
        rows = self.rows[indices]
        tokens = rows["tokens"].astype(np.int64)
        if settings.regenerate:
            tokens += rows["answers"].astype(np.int64) * settings.max_new_tokens
        return int(np.minimum(tokens, settings.max_length).sum())

    def fingerprint(self, indices: Indices, settings: DataSettings) -> object:
        """Return a name for the content of these conversations, whatever their order and files, and any weights."""
        weights = [source.weight for source in settings.sources]
        rows = self.rows[indices]
        rows = rows[rows["content_hash"].argsort(kind="stable")]
        columns = ["content_hash", "tags_hash"]
        if any(weights):
            columns.append("source")
        content = digest([sha256(rows[name].tobytes()).hexdigest() for name in columns])
        return [content, weights] if any(weights) else content


def _build(sources: Iterable[Iterable[Conversation]], settings: DataSettings) -> Pool:
    from drafthead.data.splits.pool_file import PoolFile

    def entries() -> Iterator[tuple[Conversation, bytes]]:
        for source_index, conversations in enumerate(sources):
            for conversation in conversations:
                if settings.regenerate:
                    conversation = _without_answers(conversation)
                yield conversation, _packed_numbers(conversation, source_index, settings.seed)

    return Pool(PoolFile.write(entries()))


def _without_answers(conversation: Conversation) -> Conversation:
    """Blank the answers that the target will replace, so that they cannot tell two conversations apart."""
    messages = list(conversation.messages)
    for index in conversation.answer_indices:
        if not has_result(messages, index):
            messages[index] = Message("assistant", "")
    return replace(conversation, messages=tuple(messages))


def _packed_numbers(conversation: Conversation, source_index: int, seed: int) -> bytes:
    content_sizes = [len(message.content) for message in conversation.messages]
    reasoning_size = sum(len(message.reasoning) for message in conversation.messages)
    characters = sum(content_sizes) + reasoning_size + len(conversation.tools)
    numbers = {
        "content_hash": _content_hash(conversation, seed),
        "tags_hash": int(digest([conversation.task, conversation.style]), 16),
        "task_hash": int(digest(conversation.task), 16),
        "uses_tools": conversation.uses_tools,
        "source": source_index,
        "opening": sum(content_sizes[: len(conversation.opening)]),
        "tokens": characters // CHARACTERS_PER_TOKEN + TEMPLATE_TOKENS * len(content_sizes),
        "answers": len(conversation.answer_indices),
    }
    return np.array(tuple(numbers[name] for name in _COLUMNS), _ROW).tobytes()


def _content_hash(conversation: Conversation, seed: int) -> int:
    """Hash a conversation. Run folders are known by these hashes and are split by them, so none may change."""
    first_prompt = next(message.content for message in conversation.messages if message.role == "user")
    # A message that has only a role and a content is hashed as those two.
    messages = [message if any(message[2:]) else message[:2] for message in conversation.messages]
    hashed = [seed, word_key(first_prompt), messages]
    if conversation.tools:
        hashed.append(conversation.tools)
    return int(digest(hashed), 16)
