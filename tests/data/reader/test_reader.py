"""Text files as people write them, and the account of their unusable rows."""

import gzip
import json

import pytest

from drafthead.data.reader import (
    EVALUATION_PROMPTS,
    SEED_PROMPTS,
    read_conversations,
)
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from support.reading import first_messages
from support.runs import python
from support.tiny import write_jsonl

A = '{"prompt": "a"}'
B = '{"prompt": "b"}'


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("f.json", '{\n"tags": ["x"],\n"prompt": "a"\n}', ["a"]),
        ("f.json", '[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]', ["a"]),
        ("f.json", '[{"role": "user", "prompt": "a"}, {"role": "judge", "prompt": "b"}]', ["a", "b"]),
        ("f.json", '["a", "b",]', ["a", "b"]),
        ("f.json", '{"version": 1, "prompts": ["a", "b"]}', ["a", "b"]),
        ("f.json", f'{{"tags": ["x"], "mine": [{A}, {B}], "n": 2}}', ["a", "b"]),
        ("f.json", f'{{"test": [{A}], "train": [{B}]}}', ["b"]),
        ("f.json", '{"conversations": [{"messages": [{"role": "user", "content": "a"}]}, "b"]}', ["a", "b"]),
        ("f.jsonl", f'// note\n{A}\n \n{{"prompt": null}}\n{{}}\n\ufeff{B},', ["a", "b"]),
        ("f", f"```json\n[\n{A},\n{B}\n]\n```", ["a", "b"]),
        ("f.txt", f"{A}\n{B}", ["a", "b"]),
        ("f.TXT", '"a" \n\n# b, c\n', ['"a"', "# b, c"]),
        ("f.csv", 'Prompt\na, b\n"c\n\nd"\n"e" f', ["a, b", "c\n\nd", '"e" f']),
        ("f.csv", "sep=;\nExported;today\n;\nid; PROMPT ;\n1; a, b;\n;;\nid;PROMPT;\n2;c", ["a, b", "c"]),
        ("f.csv", '\n"prompt","answer"\n"a","x"', ["a"]),
        ("f.tsv", 'prompt\tanswer\n"a\tx\nb\tx\n"c" d\tx', ['"a', "b", '"c" d']),
    ],
)
def test_files_as_people_write_them(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert first_messages(name, max_unusable=0) == expected


def test_a_table_of_unknown_columns_is_found_below_its_title(tmp_path):
    (tmp_path / "f.csv").write_text("My data;\nAsk;Kind\nWhy, then?;text\nHow so?;question\n")
    with pytest.raises(InputError, match=r"line 3: no known layout.*prompt: Ask"):
        first_messages("f.csv")
    assert first_messages("f.csv", columns={"prompt": "Ask"}) == ["Why, then?", "How so?"]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("f.jsonl", b'{"prompt": "cut\n', "not valid JSON"),
        ("f.jsonl", b'{"prompt":\n', "not valid JSON"),
        ("f.jsonl", b'{"prompt": "caf\xe9"}\n', "not UTF-8 text"),
        ("f.jsonl", b'{"prompt": " ", "output": "x"}\n', "blank prompt"),
        ("f.jsonl", b'{"body": "x"}\n', "no known layout"),
        ("f.jsonl", b'{"turns": "x"}\n', "content that is not text"),
        ("f.jsonl", b'[{"role": "judge", "content": "x"}]\n', "message without a known role"),
        ("f.jsonl", b'{"prompt": "x", "tools": [1]}\n', "unreadable tool or call"),
        ("f.jsonl", b"[" * 100_000 + b"\n", "too long or too deeply nested"),
        ("f.csv", b"x,y,z\n", "cells that do not fit the header"),
        ("f.csv", b'"open,y\n', "cells that do not fit the header"),
        ("f.txt", b"caf\xe9\n", "not UTF-8 text"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_row_costs_only_itself_until_there_are_too_many(tmp_path, name, content, reason):
    first_line = b"prompt,answer\n" if name == "f.csv" else b"\n"
    good_row = {"f.csv": b"a,x\n", "f.txt": b"a\n", "f.jsonl": b'"a"\n'}[name]
    (tmp_path / name).write_bytes(first_line + content + good_row * 19)
    skipped = Skipped()
    assert first_messages(name, skipped) == ["a"] * 19
    assert (skipped.counts, skipped.places) == ({reason: 1}, {reason: [f"{name}, line 2"]})
    with pytest.raises(InputError, match=f"{name}, line 2: {reason}. Of 20 rows.*data.max_unusable"):
        first_messages(name, max_unusable=0.04)


def test_a_hopeless_source_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("drafthead.data.reader.PATIENCE", 1000)
    write_jsonl(tmp_path / "f.jsonl", [{"prompt": [1]}] + [{"n": 1}] * 9000)
    skipped = Skipped()
    with pytest.raises(InputError, match="line 2: no known layout"):
        first_messages("f.jsonl", skipped)
    assert skipped.counts.total() < 1100


def test_a_limit_counts_usable_rows_and_reads_no_further(tmp_path):
    (tmp_path / "f.json").write_text(f'[{A}, {{"n": 1}}, {B}, broken')
    assert first_messages("f.json", max_unusable=0.5, limit=2) == ["a", "b"]


def test_rows_left_out_of_prompts_to_measure_on_are_reported(tmp_path, caplog):
    write_jsonl(tmp_path / "f.jsonl", ["a"] * 30 + [{"n": 1}])
    assert len(read_conversations("f.jsonl")) == 30
    assert "no known layout: 1 (first at f.jsonl, line 31)" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", " is empty"),
        (b"[]", " is empty"),
        (b'{"messages": [{"role": "judge", "text": "a"}]}', ", line 1: message without a known role"),
        (b'[\n{"prompt": "a"},\n{"prompt": b}\n]', ", line 3: not valid JSON"),
        (b'[\n{"prompt": "a"},\n', ", line 3: not valid JSON"),
        (b"[" * 100_000, ", line 1: not valid JSON"),
        (gzip.compress(b'"a"\n' * 99, mtime=0)[:-9], " is damaged"),
        (b"PAR1 cut", " is damaged"),
        (b"PK\x03\x04", " is in a format that is not read"),
        (b"version https://git-lfs.github.com/spec/v1\n", " is only a Git LFS pointer"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_gets_its_name(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(InputError, match=f"bad{message}"):
        read_conversations("bad")


def test_a_sound_file_may_begin_with_many_bad_rows(tmp_path):
    write_jsonl(tmp_path / "f.jsonl", [{"event": "start"}] * 1200 + [{"prompt": "a"}] * 24_000)
    assert len(first_messages("f.jsonl")) == 24_000


def test_reading_prompts_loads_no_large_library():
    script = "import sys, json, drafthead.data.reader as r; r.read_conversations(r.SEED_PROMPTS)\n"
    loaded = json.loads(python("-c", script + "print(json.dumps(list(sys.modules)))").stdout)
    assert {"torch", "datasets", "pyarrow"}.isdisjoint(loaded)


def test_the_shipped_sets_share_no_prompt():
    seeds, evaluation = (
        {conversation.key for conversation in read_conversations(path)} for path in (SEED_PROMPTS, EVALUATION_PROMPTS)
    )
    assert seeds
    assert evaluation
    assert seeds.isdisjoint(evaluation)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "a.csv",
            ",prompt,type\nq1,Write a poem,instruction\nq2,Name a cat,question\n",
            ["Write a poem", "Name a cat"],
        ),
        ("a.tsv", 'prompt\tresponse\n"Hi\tok\nsecond\tfine\nhe is 6"\tyes\n', ['"Hi', "second", 'he is 6"']),
        ("a.csv", "turns\n\"['a', 'b']\"\n", ["a"]),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}, "response": {"0": "c", "1": "d"}}', ["a", "b"]),
        ("a.json", '{"prompt": ["a", "b"], "response": ["c", "d"]}', ["a", "b"]),
        ("a.jsonl", '{"instruction": "Sort", "input": [3, 1]}', ["Sort\n\n[3, 1]"]),
        ("a.jsonl", '{"question": "Who?", "context": ["Ann.", "Bo."]}', ["Who?\n\nAnn.\n\nBo."]),
    ],
)
def test_files_that_could_be_misread_in_silence(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    assert first_messages(name) == expected


def test_a_split_behind_a_long_one_is_not_passed_over(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"test": [{"prompt": "t" * 999}] * 600, "train": [{"prompt": "a"}]}))
    assert first_messages("a.json", split="train") == ["a"]
    for split in (None, "valid"):
        with pytest.raises(InputError, match="one of: test, train"):
            first_messages("a.json", split=split)


def test_columns_leave_another_sources_chat_alone(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"source": "a", "target": "b"}, {"source": "flan", "messages": ["c", "d"]}])
    assert first_messages("a.jsonl", columns={"prompt": "source", "response": "target"}) == ["a", "c"]
