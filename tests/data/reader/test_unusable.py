"""The limits of what is read, which bound the time and the memory that any file takes."""

import gzip
import tracemalloc

import pytest

from drafthead.configs.sections.data import SourceSettings
from drafthead.data.reader import (
    stream_conversations,
)
from drafthead.data.reader.unusable import MAX_RECORD
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from support.reading import first_messages


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("f.jsonl", b'"a"\n"a"\n"', b"a"),
        ("f.json", b"[", b" "),
        ("f.json", b'["', b"a"),
        ("f.txt", b"", b"\0"),
        ("f.csv", b'prompt,answer\n"', b"a" * 999 + b"\n"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_an_endless_record_is_refused_in_little_memory(tmp_path, name, start, filler):
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start) + gzip.compress(filler * (10**6 // len(filler))) * 2000)

    def refuse():
        with pytest.raises(InputError, match="no record ends within 16,000,000"):
            first_messages(f"{name}.gz")

    assert peak_bytes(refuse) < 12 * MAX_RECORD


ENDLESS = [
    ("f.txt", b"a\n", b"\n"),
    ("f.jsonl", b"", b"{}\n"),
    ("f.jsonl", b'"a"\n"b"\n', b'{"prompt": ""}\n'),
    ("f.jsonl", b'"a"\n"b"\n', b"# a comment\n"),
    ("f.jsonl", b"", b"{}\n" * 99 + b"[broken\n"),
    ("f.jsonl", b"", b'{"other": "' + b"x" * 2000 + b'"}\n'),
    ("f.json", b"[\n", b"{},\n"),
    ("f.json", b'{"data": [\n', b"null,\n"),
    ("f.csv", b"prompt,a,b\n", b",,\n"),
    ("f.csv", b"", b"prompt,a\n"),
]


@pytest.mark.parametrize(("name", "start", "filler"), ENDLESS, ids=lambda value: repr(value)[:12])
@pytest.mark.parametrize("max_unusable", [0.05, 1])
def test_endless_rows_of_no_use_are_refused_before_the_end(tmp_path, monkeypatch, name, start, filler, max_unusable):
    monkeypatch.setattr("drafthead.data.reader.unusable.MAX_GAP_ROWS", 2000)
    monkeypatch.setattr("drafthead.data.reader.unusable.MAX_GAP_CHARACTERS", 500_000)
    # A reader that goes on to the end meets bytes that are no gzip, and says that instead.
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(start + filler * (10**6 // len(filler))) + b"the end")
    with pytest.raises(InputError, match=r"Nothing can be used in over (2,000 rows|500,000 characters) .*f\."):
        first_messages(f"{name}.gz", max_unusable=max_unusable)


@pytest.mark.slow
def test_the_empty_rows_of_a_whole_spreadsheet_are_passed_over(tmp_path):
    (tmp_path / "f.csv").write_text("prompt,n\na,1\n" + ",\n" * (2**20 - 3) + "b,2\n")
    assert first_messages("f.csv", max_unusable=0) == ["a", "b"]


@pytest.mark.parametrize(("name", "form"), [("f.json", '[\n"a",\n"{}"\n]'), ("f.csv", 'prompt,n\na,1\n"{}",2')])
def test_a_record_just_within_the_limit_is_read(tmp_path, name, form):
    (tmp_path / name).write_text(form.format("x" * (MAX_RECORD - 9)))
    assert list(map(len, first_messages(name))) == [1, MAX_RECORD - 9]


@pytest.mark.slow
@pytest.mark.parametrize("form", ['{{"data": [{}"end"]}}', '{}"end"'], ids=["wrapped", "lines"])
def test_memory_does_not_grow_with_the_file(tmp_path, form):
    (tmp_path / "f.json").write_text(form.format(f'"{"x" * 2000}",\n' * 10_000))
    conversations = stream_conversations(SourceSettings(path="f.json"), Skipped())
    counts = []
    assert peak_bytes(lambda: counts.append(sum(1 for _ in conversations))) < 4_000_000
    assert counts == [10_001]
