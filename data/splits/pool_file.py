"""The Arrow file behind a pool, read as a memory-mapped `datasets.Dataset`. Importing this loads `datasets`.

A new file has no name, so users' text is gone with the process, however that ends. `Dataset.from_generator` would
leave it in a cache folder.
"""

import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
from datasets import Dataset, Features, List, Value  # type: ignore[import-untyped]
from numpy.typing import NDArray

from drafthead.data.chat.conversation import Conversation, Message, ToolCall
from drafthead.data.splits.duplicates import TextTable
from drafthead.errors import CheckError

# A batch is written once it has this many rows or bytes, which bounds the memory that writing takes.
BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20
# So much is read from the mapped file before its pages are released.
READ_ROWS = 32
COPY_BYTES = 8 << 20

_STRING = Value("string")
_MESSAGE = {
    "role": _STRING,
    "content": _STRING,
    "reasoning": _STRING,
    "tool_calls": List({"name": _STRING, "arguments": _STRING, "id": _STRING}),
    "tool_call_id": _STRING,
    "name": _STRING,
    "context_only": Value("bool"),
}
_CONVERSATION = {
    "messages": List(_MESSAGE),
    "task": _STRING,
    "style": _STRING,
    "tools": _STRING,
    "plain": Value("bool"),
    "origin": Value("binary"),  # a file's name need not be UTF-8
}
_GIVEN_TEXT = {"key": Value("int64"), "characters": Value("int64"), "from_user": Value("bool")}
# Beside each conversation lie the numbers that a pool keeps in memory, so that no start has to compute them again.
_SCHEMA = Features({**_CONVERSATION, "numbers": Value("binary"), "given_texts": List(_GIVEN_TEXT)}).arrow_schema


class PoolFile:
    """Conversations on disk, each with one row of numbers. Threads may share it."""

    def __init__(self, file: IO[bytes], path: Path | None = None) -> None:
        self.path = path  # None if the file has no name
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._batches = []
        for batch in pa.ipc.open_stream(pa.py_buffer(self._mapping)):
            self._batches.append(batch)
            self._release_pages()
        conversations = pa.Table.from_batches(self._batches, _SCHEMA).select(list(_CONVERSATION))
        # Without a fingerprint, `datasets` would make one from a copy of the whole table.
        self._dataset = Dataset(conversations.replace_schema_metadata(), fingerprint="pool")
        self._dataset.set_format("arrow")

    @staticmethod
    def open(path: Path) -> "PoolFile":
        """Open a file that `copy_to` wrote. It stays readable even if it is then deleted."""
        with path.open("rb") as file:
            return PoolFile(file, path)

    @staticmethod
    def write(entries: Iterable[tuple[Conversation, bytes]]) -> "PoolFile":
        """Write conversations, each with the bytes of its numbers, to a temporary file."""
        with naming_temporary_folder():
            file = tempfile.TemporaryFile()  # noqa: SIM115, as closing may fail
        try:
            writer = pa.ipc.new_stream(file, _SCHEMA)
            for batch in _record_batches(entries):
                with naming_temporary_folder():
                    writer.write_batch(batch)
            with naming_temporary_folder():
                writer.close()
                file.flush()
            return PoolFile(file)
        finally:
            with suppress(OSError):  # closing tries again to write what a full disk has refused
                file.close()

    @property
    def num_bytes(self) -> int:
        """The size of the file."""
        return len(self._mapping)

    def read(self, indices: list[int]) -> list[Conversation]:
        """Return the conversations at these indices."""
        conversations = []
        for start in range(0, len(indices), READ_ROWS):
            rows = self._dataset[indices[start : start + READ_ROWS]].to_pylist()
            conversations += [_to_conversation(row) for row in rows]
            self._release_pages()
        return conversations

    def __iter__(self) -> Iterator[Conversation]:
        for batch in self._each_batch():
            yield from map(_to_conversation, batch.select(list(_CONVERSATION)).to_pylist())

    def numbers(self, dtype: np.dtype[np.void]) -> NDArray[np.void]:
        """Return the numbers of all conversations, as an array of the type that they were written from."""
        packed = bytearray()
        for batch in self._each_batch():
            packed += b"".join(batch["numbers"].to_pylist())
        return np.frombuffer(packed, dtype)

    def given_texts(self) -> TextTable:
        """Return the keys and sizes of the texts that the conversations give the target."""
        tables = []
        for batch in self._each_batch():
            texts = batch["given_texts"]
            keys, characters, from_user = (np.array(field) for field in texts.flatten().flatten())
            tables.append(TextTable(np.array(texts.value_parent_indices(), np.int64), keys, characters, from_user))
        return TextTable.concatenate(tables)

    def copy_to(self, path: Path) -> None:
        """Write the file's bytes to this path."""
        with path.open("wb") as copy:
            for start in range(0, len(self._mapping), COPY_BYTES):
                copy.write(self._mapping[start : start + COPY_BYTES])
                self._release_pages()

    def _each_batch(self) -> Iterator[pa.RecordBatch]:
        for batch in self._batches:
            yield batch
            self._release_pages()

    def _release_pages(self) -> None:
        """Hand what was read back to the system's file cache, so that this process does not grow with the file."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


@contextmanager
def naming_temporary_folder() -> Iterator[None]:
    """Turn a failed write of the prompts into an error that names the temporary folder."""
    try:
        yield
    except OSError as error:
        raise CheckError(
            f"The prompts cannot be written to the temporary folder {tempfile.tempdir or ''} ({error.strerror})",
            "Free some space there, or set TMPDIR to a folder on a larger disk.",
        ) from None


def _record_batches(entries: Iterable[tuple[Conversation, bytes]]) -> Iterator[pa.RecordBatch]:
    rows = []
    size = 0
    for conversation, numbers in entries:
        rows.append(_to_row(conversation, numbers))
        size += _approximate_bytes(conversation)
        if len(rows) == BATCH_ROWS or size >= BATCH_BYTES:
            yield pa.RecordBatch.from_pylist(rows, _SCHEMA)
            rows = []
            size = 0
    if rows:
        yield pa.RecordBatch.from_pylist(rows, _SCHEMA)


def _approximate_bytes(conversation: Conversation) -> int:
    size = len(conversation.tools)
    for message in conversation.messages:
        size += len(message.content) + len(message.reasoning)
        size += sum(len(call.arguments) for call in message.tool_calls)
    return size


def _to_row(conversation: Conversation, numbers: bytes) -> dict[str, Any]:
    """Arrow takes a named tuple for a struct with the same fields in the same order."""
    return {
        "messages": conversation.messages,
        "task": conversation.task,
        "style": conversation.style,
        "tools": conversation.tools,
        "plain": conversation.plain,
        "origin": os.fsencode(conversation.origin),
        "numbers": numbers,
        "given_texts": conversation.given_texts,
    }


def _to_conversation(row: dict[str, Any]) -> Conversation:
    messages = []
    for fields in row["messages"]:
        fields["tool_calls"] = tuple(ToolCall(**call) for call in fields["tool_calls"])
        messages.append(Message(**fields))
    return Conversation(
        tuple(messages),
        task=row["task"],
        style=row["style"],
        tools=row["tools"],
        plain=row["plain"],
        origin=os.fsdecode(row["origin"]),
    )
