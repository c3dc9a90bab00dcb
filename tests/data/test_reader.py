import gzip
import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from drafthead.configs.sections.data import SourceSettings
from drafthead.data.reader import (
    EVALUATION_PROMPTS,
    SEED_PROMPTS,
    read_conversations,
    stream_conversations,
)
from drafthead.data.reader.paths import source_files, source_name
from drafthead.data.reader.unusable import MAX_RECORD
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from support.runs import python
from support.tiny import write_jsonl

A, B = '{"prompt": "a"}', '{"prompt": "b"}'


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prompts(path, skipped=None, max_unusable=0.05, **settings):
    found = stream_conversations(SourceSettings(path=path, **settings), skipped or Skipped(), max_unusable)
    return [conversation.messages[0].content for conversation in found]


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
    assert prompts(name, max_unusable=0) == expected


def test_a_table_of_unknown_columns_is_found_below_its_title(tmp_path):
    (tmp_path / "f.csv").write_text("My data;\nAsk;Kind\nWhy, then?;text\nHow so?;question\n")
    with pytest.raises(InputError, match=r"line 3: no known layout.*prompt: Ask"):
        prompts("f.csv")
    assert prompts("f.csv", columns={"prompt": "Ask"}) == ["Why, then?", "How so?"]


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
    top, good = (b"prompt,answer\n", b"a,x\n") if name == "f.csv" else (b"\n", b"a\n" if name == "f.txt" else b'"a"\n')
    (tmp_path / name).write_bytes(top + content + good * 19)
    skipped = Skipped()
    assert prompts(name, skipped) == ["a"] * 19
    assert (skipped.counts, skipped.places) == ({reason: 1}, {reason: [f"{name}, line 2"]})
    with pytest.raises(InputError, match=f"{name}, line 2: {reason}. Of 20 rows.*data.max_unusable"):
        prompts(name, max_unusable=0.04)


def test_a_hopeless_source_is_not_read_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("drafthead.data.reader.PATIENCE", 1000)
    write_jsonl(tmp_path / "f.jsonl", [{"prompt": [1]}] + [{"n": 1}] * 9000)
    skipped = Skipped()
    with pytest.raises(InputError, match="line 2: no known layout"):
        prompts("f.jsonl", skipped)
    assert skipped.counts.total() < 1100


def test_a_limit_counts_usable_rows_and_reads_no_further(tmp_path):
    (tmp_path / "f.json").write_text(f'[{A}, {{"n": 1}}, {B}, broken')
    assert prompts("f.json", max_unusable=0.5, limit=2) == ["a", "b"]


def test_rows_left_out_of_prompts_to_measure_on_are_reported(tmp_path, caplog):
    write_jsonl(tmp_path / "f.jsonl", ["a"] * 30 + [{"n": 1}])
    assert len(read_conversations("f.jsonl")) == 30
    assert "1 no known layout (first at f.jsonl, line 31)" in caplog.text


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
            prompts(f"{name}.gz")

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
        prompts(f"{name}.gz", max_unusable=max_unusable)


def test_the_empty_rows_of_a_whole_spreadsheet_are_passed_over(tmp_path):
    (tmp_path / "f.csv").write_text("prompt,n\na,1\n" + ",\n" * (2**20 - 3) + "b,2\n")
    assert prompts("f.csv", max_unusable=0) == ["a", "b"]


def test_a_sound_file_may_begin_with_many_bad_rows(tmp_path):
    write_jsonl(tmp_path / "f.jsonl", [{"event": "start"}] * 1200 + [{"prompt": "a"}] * 24_000)
    assert len(prompts("f.jsonl")) == 24_000


@pytest.mark.parametrize(("name", "form"), [("f.json", '[\n"a",\n"{}"\n]'), ("f.csv", 'prompt,n\na,1\n"{}",2')])
def test_a_record_just_within_the_limit_is_read(tmp_path, name, form):
    (tmp_path / name).write_text(form.format("x" * (MAX_RECORD - 9)))
    assert list(map(len, prompts(name))) == [1, MAX_RECORD - 9]


@pytest.mark.parametrize("form", ['{{"data": [{}"end"]}}', '{}"end"'], ids=["wrapped", "lines"])
def test_memory_does_not_grow_with_the_file(tmp_path, form):
    (tmp_path / "f.json").write_text(form.format(f'"{"x" * 2000}",\n' * 10_000))
    found = stream_conversations(SourceSettings(path="f.json"), Skipped())
    counts = []
    assert peak_bytes(lambda: counts.append(sum(1 for _ in found))) < 4_000_000
    assert counts == [10_001]


def test_parquet_has_row_numbers_and_no_fields_that_only_other_rows_have(tmp_path):
    rows = [{"prompt": name, "tools": [{"name": "f", "parameters": {name: 1}}]} for name in "ab"]
    pq.write_table(pa.Table.from_pylist(rows), "f.parquet")
    (tmp_path / "f.parquet.gz").write_bytes(gzip.compress((tmp_path / "f.parquet").read_bytes()))
    found = read_conversations("f.parquet.gz")
    assert found == read_conversations(write_jsonl(tmp_path / "f.jsonl", rows))
    assert found[1].origin == "f.parquet.gz, row 2"


def test_folders_and_globs_are_read_in_order_without_what_is_not_data(tmp_path):
    for name in ("b/train-1.txt", "a_train.txt", "c-test.txt", "README.txt", ".hidden.txt", ".git/x.txt", "notes.md"):
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text(name)
    (tmp_path / "d/b/loop").symlink_to(tmp_path / "d")
    assert [*prompts("d"), "c-test.txt"] == prompts("d/*") == ["a_train.txt", "b/train-1.txt", "c-test.txt"]
    assert prompts("d", split="train") == ["a_train.txt", "b/train-1.txt"]
    assert prompts("d/*.txt") == ["a_train.txt", "c-test.txt"]
    assert source_name(SourceSettings(path=str(tmp_path / "d"))) == "d"
    with pytest.raises(InputError, match="no data file with `dev`"):
        prompts("d", split="dev")


def test_every_file_of_a_folder_is_read_or_named(tmp_path, caplog):
    read = ["__part.jsonl", "license.jsonl", "notice.2026.jsonl", "requirements.jsonl", "state.csv", "state.json"]
    others = ["README.txt", "requirements.txt", "dataset_infos.json", "app.log", ".hidden.jsonl", "~$state.xlsx"]
    (tmp_path / "d").mkdir()
    for name in read + others:
        (tmp_path / "d" / name).write_text(f"prompt\n{name}" if name.endswith("csv") else json.dumps({"prompt": name}))
    assert prompts("d") == read
    assert [name for name in read + others if f"d/{name}" in caplog.text] == others


def test_files_that_are_taken_for_another_split_are_named(tmp_path, caplog):
    for name in ("train", "test", "extra"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert prompts(".") == ["train"]
    assert "extra.txt, test.txt" in caplog.text


def test_saved_datasets():
    content = [{"type": "text", "text": "c"}]
    mixed = datasets.Features(
        {"messages": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})}
    )
    rows = [{"messages": [{"role": "user", "content": said}]} for said in ("a", "b", content)]
    splits = {"test": datasets.Dataset.from_list([{"prompt": "t"}]), "train": datasets.Dataset.from_list(rows, mixed)}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    assert prompts("saved") == prompts("saved/train") == ["a", "b", "c"]
    assert prompts("saved", split="test") == ["t"]
    with pytest.raises(InputError, match=r"no split `dev`.*test, train"):
        prompts("saved", split="dev")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_dataset_gets_its_settings(tmp_path, monkeypatch, streaming):
    (tmp_path / "repository").mkdir()
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"repository/{split}.jsonl", [{"prompt": split}])
    asked, load = [], datasets.load_dataset

    def from_folder(path, name, revision, **options):
        asked.append((path, name, revision, options["streaming"]))
        return load("repository", cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    source = SourceSettings(path="owner/name", config="en", revision="v1", streaming=streaming)
    (found,) = stream_conversations(source, Skipped())
    assert (found.messages[0].content, found.origin) == ("train", "owner/name, row 1")
    assert asked == [("owner/name", "en", "v1", streaming)]
    assert (source_files(source), source_name(source)) == ([], "owner/name")
    assert prompts("owner/name", split="test", streaming=streaming) == ["test"]
    with pytest.raises(InputError, match=r"did not give it.*dev"):
        prompts("owner/name", split="dev", streaming=streaming)


@pytest.mark.parametrize("path", ["typo", "dta/f.jsonl.gz", "data/typo", "./a/b", "a/b/c", "data/*.csv"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, path):
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match=r"no such file\. Check the path"):
        source_files(SourceSettings(path=path))


def test_reading_prompts_loads_no_large_library():
    script = "import sys, json, drafthead.data.reader as r; r.read_conversations(r.SEED_PROMPTS)\n"
    loaded = json.loads(python("-c", script + "print(json.dumps(list(sys.modules)))").stdout)
    assert {"torch", "datasets", "pyarrow"}.isdisjoint(loaded)


def test_the_shipped_sets_share_no_prompt():
    seeds, evaluation = (
        {found.key for found in read_conversations(path)} for path in (SEED_PROMPTS, EVALUATION_PROMPTS)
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
    assert prompts(name) == expected


def test_a_split_behind_a_long_one_is_not_passed_over(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"test": [{"prompt": "t" * 999}] * 600, "train": [{"prompt": "a"}]}))
    assert prompts("a.json", split="train") == ["a"]
    for split in (None, "valid"):
        with pytest.raises(InputError, match="one of: test, train"):
            prompts("a.json", split=split)


def test_columns_leave_another_sources_chat_alone(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"source": "a", "target": "b"}, {"source": "flan", "messages": ["c", "d"]}])
    assert prompts("a.jsonl", columns={"prompt": "source", "response": "target"}) == ["a", "c"]
