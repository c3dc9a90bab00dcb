"""A pool gives back what it was given, and keeps it on disk."""

import errno
import io
import tempfile
import tracemalloc
from dataclasses import replace

import psutil
import pytest

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.conversation import Conversation, Message, ToolCall
from drafthead.data.splits.duplicates import TextTable
from drafthead.data.splits.pool import Pool
from drafthead.data.splits.pool_file import PoolFile


def test_conversations_come_back_whole_across_batches(monkeypatch):
    monkeypatch.setattr("drafthead.data.splits.pool_file.BATCH_ROWS", 2)
    call = Message("assistant", "é", "why", (ToolCall("f", "{}", "id"),), context_only=True)
    messages = (
        Message("user", "Q"),
        call,
        Message("tool", "1", tool_call_id="id", name="f"),
        Message("assistant", "A"),
    )
    with_tools = Conversation(messages, task="t", style="structured", tools="[]", origin="caf\udce9.jsonl, line 1")
    conversations = [*map(Conversation.of_prompt, "abc"), with_tools, replace(Conversation.of_prompt("d"), plain=True)]
    pool = Pool.of_conversations(conversations, DataSettings(regenerate=False))
    assert list(pool) == conversations
    assert pool.read([4, 3, 0]) == [conversations[4], with_tools, conversations[0]]
    assert pool[3].origin == with_tools.origin
    for name, column in vars(TextTable.of(conversations)).items():
        assert getattr(pool.texts, name).tolist() == column.tolist()


def test_a_pool_may_be_empty():
    pool = Pool.of_conversations([], DataSettings())
    assert len(pool) == 0
    assert list(pool) == []


def test_reading_a_pool_leaves_its_text_out_of_memory():
    text = "x" * 100_000
    entries = ((Conversation((Message("user", "Q"), Message("assistant", text))), b"") for _ in range(1000))
    file = PoolFile.write(entries)
    before = psutil.Process().memory_info().rss
    for index in range(1000):
        file.read([index])
    assert psutil.Process().memory_info().rss - before < 30_000_000


@pytest.mark.slow
def test_a_pool_takes_a_few_times_the_memory_of_a_long_prompt():
    prompt = Conversation.of_prompt("ab cd " * 400_000)
    Pool.of_conversations([Conversation.of_prompt("loads the libraries")], DataSettings())
    tracemalloc.start()
    Pool.of_conversations([prompt], DataSettings())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * len(prompt.messages[0].content)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("buffer", [64, 2**20], ids=["while writing", "at the end"])
def test_a_full_temporary_folder_is_named(cli, recipe_file, tmp_path, monkeypatch, buffer):
    class FullDisk(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    temporary_file = tempfile.TemporaryFile

    def open_on_full_disk(**options):
        return temporary_file(**options) if options else io.BufferedRandom(FullDisk(), buffer)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", open_on_full_disk)
    done = cli("data", recipe_file, f"output={tmp_path / 'run'}", "--json")
    said = "".join(done.err.split())
    assert done.code == 1
    assert str(tmp_path) in said
    assert "TMPDIR" in said
    assert "features" not in said
