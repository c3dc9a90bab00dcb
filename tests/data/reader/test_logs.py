"""What applications log and spreadsheets save: metadata beside a prompt, tables in text files, and rotated files."""

import bz2
import gzip
import json
import lzma
from functools import partial

import pyarrow as pa
import pytest

from drafthead.data.reader import read_conversations
from drafthead.errors import InputError
from support.reading import first_messages
from support.tiny import write_jsonl

PACKERS = {
    "gz": gzip.compress,
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
    "xz": lzma.compress,
    "bz2": bz2.compress,
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(path):
    return [[message.content for message in conversation.messages] for conversation in read_conversations(path)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "context": {"email": "a@b.c", "roles": ["admin"]}}, ["Q", ""]),
        ({"query": "Q", "context": '{"user_id": 7}'}, ["Q", ""]),
        ({"prompt": "Q", "response": "A", "context": [128006, 882]}, ["Q", "A"]),
        ({"prompt": "Q", "response": "A", "context": [128006.0, "882", None]}, ["Q", "A"]),
        ({"prompt": "Q", "input": "n/a", "output": "6.4E+01"}, ["Q", ""]),
        ({"prompt": "Q", "input": "1,812", "output": "64"}, ["Q", ""]),
        ({"prompt": "Q", "input": 812, "output": None, "response": "A"}, ["Q", "A"]),
        ({"instruction": "Double it", "input": "4", "output": "8"}, ["Double it\n\n4", "8"]),
        ({"prompt": "2+2?", "output": "4"}, ["2+2?", "4"]),
        ({"question": "Q", "context": {"title": ["T"]}}, ['Q\n\n{"title": ["T"]}', ""]),
        ({"question": "Q", "context": [{"title": "T"}]}, ['Q\n\n[{"title": "T"}]', ""]),
    ],
)
def test_metadata_is_no_text_and_passages_are(record, expected, tmp_path):
    assert texts(write_jsonl(tmp_path / "f.jsonl", [record])) == [expected]


def test_a_count_does_not_stand_in_for_a_blank_prompt(tmp_path):
    (tmp_path / "f.csv").write_text("time,prompt,input,output\nTotal,,1602,76\n")
    with pytest.raises(InputError, match="line 2: blank prompt"):
        texts("f.csv")


def test_what_is_taken_for_metadata_is_named_and_can_be_joined(tmp_path, caplog):
    write_jsonl(tmp_path / "f.jsonl", [{"prompt": "Q", "context": {"a": 1}}])
    assert first_messages("f.jsonl", columns={"input": "context"}) == ['Q\n\n{"a": 1}']
    assert not caplog.text
    assert first_messages("f.jsonl") == ["Q"]
    assert "`columns: {input: context}`" in caplog.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt\tresponse\r\n"a\nb"\tx\r\nc, d\ty\r\n', [["a\nb", "x"], ["c, d", "y"]]),
        ("My prompts\n\nid;Prompt\n1;a\n2;b\n", [["a", ""], ["b", ""]]),
        ("Prompt\na, b\n", [["a, b", ""]]),
        ("Hi, you\nprompt\nWhy, then?\n", [["Hi, you", ""], ["prompt", ""], ["Why, then?", ""]]),
        ("a\tb\nc\nd\n", [["a\tb", ""], ["c", ""], ["d", ""]]),
        ("a\t\nb\t\n", [["a", ""], ["b", ""]]),
    ],
)
def test_a_text_file_holds_a_table_or_lines(text, expected, tmp_path):
    (tmp_path / "f.txt").write_text(text, encoding="utf-16", newline="")
    assert texts("f.txt") == expected


def test_a_table_of_unknown_columns_is_not_read_as_lines(tmp_path):
    (tmp_path / "f.txt").write_text("Frage\tAntwort\nWarum?\tDarum.\n")
    with pytest.raises(InputError, match=r"no known layout.*prompt: Frage"):
        first_messages("f.txt")


@pytest.mark.parametrize("header", ["system_prompt,user_prompt", "System Prompt,User Prompt", "system,userMessage"])
def test_a_system_prompt_stands_beside_a_users_prompt(header, tmp_path):
    (tmp_path / "f.csv").write_text(f"{header}\nS,Q\n")
    assert texts("f.csv") == [["S", "Q", ""]]


@pytest.mark.parametrize(("name", "guess"), [("system_prompt", "{prompt: ask}"), ("sys", "{prompt: ask, system: sys}")])
def test_a_system_prompt_is_never_suggested_as_the_answer(name, guess, tmp_path):
    (tmp_path / "f.csv").write_text(f"{name},ask\nBe brief and kind,Why?\n")
    with pytest.raises(InputError, match=guess):
        first_messages("f.csv")


ROWS = [{"chat_id": chat, "role": role, "text": "x"} for chat in (1, 2) for role in ("user", "assistant")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("f.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("f.json", json.dumps(ROWS)),
        ("f.csv", "role,content\nuser,Q\nassistant,A\n"),
        ("f.txt", "Speaker\tText\nCustomer\tQ\nAgent\tA\n"),
    ],
    ids=lambda value: value[:7],
)
def test_a_message_on_each_row_is_named_as_the_cause(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"one message of a conversation on each row.*Group the rows"):
        texts(name)


def test_rotated_and_compressed_logs_are_all_read(tmp_path, caplog):
    (tmp_path / "a.jsonl.1").write_text('{"prompt": "1"}')
    (tmp_path / "b.csv-2026-01-31").write_text("prompt\ndated\n")
    for suffix, pack in PACKERS.items():  # each was appended to, and so has two frames
        (tmp_path / f"c.txt.2.{suffix}").write_bytes(pack(f"{suffix}\n".encode()) + pack(b"more\n"))
    assert first_messages(".") == ["1", "dated", "bz2", "more", "gz", "more", "xz", "more", "zst", "more"]
    assert not caplog.text


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_cut_archive_is_called_damaged(suffix, tmp_path):
    (tmp_path / f"f.txt.{suffix}").write_bytes(PACKERS[suffix](b"a prompt\n" * 99)[:-9])
    with pytest.raises(InputError, match=f"f.txt.{suffix} is damaged"):
        first_messages(f"f.txt.{suffix}")


def test_a_log_that_repeats_its_requests_messages_keeps_the_tools(tmp_path):
    messages = [{"role": "user", "content": "Q"}]
    request = {"messages": messages, "tools": [{"type": "function", "function": {"name": "look"}}]}
    path = write_jsonl(tmp_path / "log.jsonl", [{"messages": messages, "proxy_server_request": {"body": request}}])
    assert '"look"' in read_conversations(path)[0].tools


@pytest.mark.parametrize("field", ["preamble", "chat_history"])
def test_a_conversation_beside_the_prompt_is_not_dropped_in_silence(tmp_path, field):
    with pytest.raises(InputError, match=f"`{field}` cannot be applied"):
        texts(write_jsonl(tmp_path / "log.jsonl", [{"prompt": "Q", field: "Earlier"}]))
    assert texts(write_jsonl(tmp_path / "log.jsonl", [{"prompt": "Q", field: []}])) == [["Q", ""]]
