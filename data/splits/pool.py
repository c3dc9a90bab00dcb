"""Any number of conversations: their text in a temporary file, and a few numbers for each in memory."""

import pickle
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from typing import IO

import numpy as np
from numpy.typing import NDArray

from drafthead.configs.sections.data import DataSettings, SourceSettings
from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.chat.tool_calls import has_result
from drafthead.data.reader import SEED_PROMPTS, stream_conversations
from drafthead.data.skipped import Skipped
from drafthead.data.splits.duplicates import Texts
from drafthead.data.splits.text_keys import word_key
from drafthead.errors import CheckError
from drafthead.files import digest

Indices = NDArray[np.int64]
_COLUMNS = {
    "offset": "i8",
    "rank": "u8",  # a hash of its content, which tells duplicates and shuffles alike in any order of the files
    "tags": "u8",  # a hash of its task and style
    "task": "u8",  # a hash of its task alone
    "uses_tools": "?",
    "source": "i4",
    "opening": "i4",  # the characters before its first answer
    "tokens": "i4",  # a generous guess, without the replies that are yet to be written
    "answers": "i4",
}
_ROW = np.dtype(list(_COLUMNS.items()))
CHARACTERS_PER_TOKEN, TEMPLATE_TOKENS = 3, 32


class Pool:
    """`rows` holds the numbers of each conversation, and `texts` the keys of what it gives the target."""

    def __init__(self, sources: Iterable[Iterable[Conversation]], settings: DataSettings) -> None:
        with _in_temporary_folder():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115, as it lives with the pool
        weakref.finalize(self, _discard, self._file)
        self._reading, rows = threading.Lock(), bytearray()

        def stored() -> Iterator[Conversation]:
            for source, conversations in enumerate(sources):
                for found in map(_unanswered, conversations) if settings.regenerate else conversations:
                    rows.extend(_row(found, self._file.tell(), source, settings.seed))
                    with _in_temporary_folder():
                        self._file.write(zlib.compress(pickle.dumps(found), 1))
                    yield found

        self.texts = Texts.of(stored())
        with _in_temporary_folder():
            self._file.flush()
        self.rows = np.frombuffer(rows, _ROW)
        self._ends = np.append(self.rows["offset"][1:], self._file.tell())

    @staticmethod
    def of_conversations(conversations: Iterable[Conversation], settings: DataSettings) -> "Pool":
        """Return a pool of conversations that come from no source of the recipe."""
        return Pool([conversations], settings)

    @staticmethod
    def of_sources(settings: DataSettings, skipped: Skipped) -> "Pool":
        """Read the recipe's sources, or the seed prompts if it has none."""
        sources = [source.changed(columns=source.columns or settings.columns) for source in settings.sources]
        sources = sources or [SourceSettings(path=str(SEED_PROMPTS))]
        return Pool([stream_conversations(source, skipped, settings.max_unusable) for source in sources], settings)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Conversation]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Conversation:
        with self._reading:
            start = self._file.seek(self.rows["offset"][index])
            packed = self._file.read(self._ends[index] - start)
        # Only this process has seen the file, which has no name.
        conversation: Conversation = pickle.loads(zlib.decompress(packed))
        return conversation

    def read(self, indices: Iterable[int]) -> list[Conversation]:
        return [self[index] for index in indices]

    def most_tokens(self, indices: Indices, settings: DataSettings) -> int:
        """Return a generous guess at the tokens of these conversations, with every reply at its limit."""
        rows = self.rows[indices]
        replies = rows["answers"].astype(np.int64) * settings.max_new_tokens * settings.regenerate
        return int(np.minimum(rows["tokens"] + replies, settings.max_length).sum())

    def fingerprint(self, indices: Indices, settings: DataSettings) -> object:
        """Name the content of these conversations, in whatever order and files it came, and the weights of a mix."""
        weights = [source.weight for source in settings.sources]
        columns = ("rank", "tags", "source") if any(weights) else ("rank", "tags")
        ordered = self.rows[indices[self.rows["rank"][indices].argsort(kind="stable")]]
        content = digest([sha256(ordered[name].tobytes()).hexdigest() for name in columns])
        return [content, weights] if any(weights) else content


@contextmanager
def _in_temporary_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckError(
            f"The prompts cannot be written to the temporary folder {tempfile.tempdir or ''} ({error.strerror})",
            "Free some space there, or set TMPDIR to a folder on a larger disk.",
        ) from None


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing tries again to write what a full disk has refused
        file.close()


def _unanswered(conversation: Conversation) -> Conversation:
    """Without the answers that the target will replace, so that they cannot tell two conversations apart."""
    messages = list(conversation.messages)
    for index in conversation.answer_indices:
        if not has_result(messages, index):
            messages[index] = Message("assistant", "")
    return replace(conversation, messages=tuple(messages))


def _row(conversation: Conversation, offset: int, source: int, seed: int) -> bytes:
    sizes = [len(message.content) for message in conversation.messages]
    reasoning = sum(len(message.reasoning) for message in conversation.messages)
    characters = sum(sizes) + reasoning + len(conversation.tools)
    values = {
        "offset": offset,
        "rank": _rank(conversation, seed),
        "tags": int(digest([conversation.task, conversation.style]), 16),
        "task": int(digest(conversation.task), 16),
        "uses_tools": conversation.uses_tools,
        "source": source,
        "opening": sum(sizes[: len(conversation.opening)]),
        "tokens": characters // CHARACTERS_PER_TOKEN + TEMPLATE_TOKENS * len(sizes),
        "answers": len(conversation.answer_indices),
    }
    return np.array(tuple(values[name] for name in _COLUMNS), _ROW).tobytes()


def _rank(conversation: Conversation, seed: int) -> int:
    """Stored data is known by these numbers, so they cannot change."""
    first_prompt = next(message.content for message in conversation.messages if message.role == "user")
    messages = [message if any(message[2:]) else message[:2] for message in conversation.messages]
    tools = [conversation.tools] if conversation.tools else []
    return int(digest([seed, word_key(first_prompt), messages, *tools]), 16)
