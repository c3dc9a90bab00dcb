"""The sources are read once for all ranks and later starts, and a kept copy is never stale."""

import errno
import json
import os
import shutil
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.rendering import Rendering
from drafthead.data.replaced import set_data_aside
from drafthead.data.shards import SOURCE_CACHE_FILE, SOURCE_RECORD_FILE, DataFolder
from drafthead.data.splits import source_cache
from drafthead.data.splits.pool import Pool
from drafthead.data.splits.source_cache import parse_sources
from drafthead.run_dir import RunFolder
from support.runs import contents, on_two_ranks
from support.templates import SIMPLE, chat_of
from support.tiny import write_jsonl

RECORDS = [{"prompt": "a", "other": "c"}, {"prompt": "b", "other": "d"}, {"unknown": 1}]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "sources").mkdir()
    return write_jsonl(tmp_path / "sources/one.jsonl", RECORDS)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run/data"


def settings_for(source, **keys):
    return DataSettings(**{"sources": [str(source.parent)], "max_unusable": 0.5} | keys)


def start(settings, folder):
    """Pool the sources and keep them, as a run does. Return the pool, and whether the sources were read for it."""
    with patch.object(Pool, "of_sources", wraps=Pool.of_sources) as of_sources:
        parsed = parse_sources(settings, folder)
    folder.mkdir(parents=True, exist_ok=True)
    parsed.keep_in(folder)
    return parsed, of_sources.called


def prompts_of(parsed):
    return [conversation.messages[0].content for conversation in parsed.pool]


def test_a_later_start_gets_the_same_pool_without_reading(source, folder):
    first, _ = start(settings_for(source), folder)
    second, was_read = start(settings_for(source), folder)
    assert not was_read
    assert prompts_of(second) == ["a", "b"]
    assert second.pool.rows.tolist() == first.pool.rows.tolist()
    assert second.unreadable == first.unreadable
    assert second.unreadable.places == {"no known layout": [f"{source}, line 3"]}


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(source, folder):
    start(settings_for(source), folder)
    before = source.stat()
    source.write_text(source.read_text().replace('"a"', '"z"'))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    parsed, _ = start(settings_for(source), folder)
    assert prompts_of(parsed) == ["z", "b"]


def test_other_template_args_and_other_templates_admit_other_rows(source, folder):
    write_jsonl(source, [{"prompt": "a"}, {"prompt": "b", "reasoning_effort": "low"}])

    def load():
        return chat_of("{{ reasoning_effort }}" + SIMPLE).tokenizer

    first = parse_sources(settings_for(source), folder, Rendering({}, load))
    first.keep_in(folder)
    assert prompts_of(first) == ["a"]
    assert prompts_of(parse_sources(settings_for(source), folder, Rendering({"reasoning_effort": "low"}, load))) == [
        "a",
        "b",
    ]
    plain = Rendering({}, lambda: chat_of(SIMPLE).tokenizer)
    assert prompts_of(parse_sources(settings_for(source), folder, plain)) == ["a", "b"]


def test_a_new_file_in_a_folder_is_noticed(source, folder):
    start(settings_for(source), folder)
    write_jsonl(source.with_name("two.jsonl"), ["e"])
    parsed, _ = start(settings_for(source), folder)
    assert prompts_of(parsed) == ["a", "b", "e"]


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"regenerate": False}, {"columns": {"prompt": "other"}}, {"max_unusable": 0.4}], ids=str
)
def test_other_settings_read_the_sources_again(source, folder, change):
    start(settings_for(source), folder)
    _, was_read = start(settings_for(source, **change), folder)
    assert was_read


def test_a_source_that_is_edited_while_it_is_read_is_not_kept(source, folder):
    original = source.read_text()
    of_sources = Pool.of_sources

    def edit_and_read(*arguments):
        write_jsonl(source, ["edited"])
        return of_sources(*arguments)

    with patch.object(Pool, "of_sources", edit_and_read):
        start(settings_for(source), folder)
    source.write_text(original)
    parsed, _ = start(settings_for(source), folder)
    assert prompts_of(parsed) == ["a", "b"]


@pytest.mark.parametrize("name", [SOURCE_CACHE_FILE, SOURCE_RECORD_FILE])
@pytest.mark.parametrize("damage", ["cut", "deleted"])
def test_a_damaged_copy_is_rebuilt(source, folder, name, damage):
    start(settings_for(source), folder)
    whole = contents(folder)
    (folder / name).unlink()
    if damage == "cut":
        (folder / name).write_bytes(whole[folder / name][:-20])
    parsed, _ = start(settings_for(source), folder)
    assert prompts_of(parsed) == ["a", "b"]
    assert contents(folder) == whole


def test_a_source_with_a_limit_is_not_kept_and_leaves_no_older_copy(source, folder):
    start(settings_for(source), folder)
    start(settings_for(source, sources=[{"path": str(source), "limit": 1}]), folder)
    assert contents(folder) == {}


def test_large_sources_are_neither_hashed_nor_kept(source, folder, monkeypatch):
    start(settings_for(source), folder)
    monkeypatch.setattr(source_cache, "MAX_BYTES", source.stat().st_size - 1)
    parsed, _ = start(settings_for(source), folder)
    assert parsed.key is None
    assert contents(folder) == {}


def test_a_pool_that_is_far_larger_than_its_sources_is_not_kept(source, folder, monkeypatch):
    monkeypatch.setattr(source_cache, "MAX_BYTES", source.stat().st_size)
    start(settings_for(source), folder)
    assert contents(folder) == {}


@pytest.mark.parametrize(("room_in_copies", "is_kept"), [(99, False), (101, True)])
def test_the_copy_takes_at_most_a_hundredth_of_the_free_disk(source, folder, monkeypatch, room_in_copies, is_kept):
    num_bytes = parse_sources(settings_for(source), folder).pool.file.num_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=room_in_copies * num_bytes))
    start(settings_for(source), folder)
    assert (folder / SOURCE_CACHE_FILE).exists() == is_kept


@pytest.mark.parametrize(("step", "code"), [("remove", errno.EROFS), ("write_text", errno.ENOSPC)])
def test_a_disk_that_refuses_the_copy_stops_nothing_and_keeps_none_of_it(source, folder, step, code):
    with patch.object(source_cache, step, side_effect=OSError(code, os.strerror(code))):
        start(settings_for(source), folder)
    assert contents(folder) == {}


def test_a_copy_that_a_kill_cut_short_counts_as_a_leftover(folder):
    folder.mkdir(parents=True)
    partial = folder / f".{SOURCE_CACHE_FILE}.partial"
    partial.write_bytes(b"prompts")
    assert DataFolder(folder).leftovers() == [partial]


def test_the_copy_is_not_set_aside_with_the_data(source, folder):
    start(settings_for(source), folder)
    DataFolder(folder).held_out.touch()
    run = RunFolder(folder.parent)
    set_data_aside(run, settings={})
    assert [path.name for path in contents(run.replaced)] == ["held_out.jsonl"]


def test_pooling_alone_leaves_no_file(source, folder, tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    parsed = parse_sources(settings_for(source), folder)
    assert prompts_of(parsed) == ["a", "b"]
    assert not folder.parent.exists()
    assert contents(temporary) == {}


@pytest.mark.slow
def test_one_rank_reads_for_both_and_bad_input_stops_both(source, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    on_two_ranks("support.pooling", tmp_path, source, tmp_path / "typo.jsonl", TMPDIR=str(temporary))
    for rank, reads in enumerate([1, 0]):
        parsed, error = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert parsed == {"reads": reads, "prompts": ["a", "b"], "skipped": {"no known layout": 1}}
        assert error.endswith("typo.jsonl: no such file")
    assert not list(temporary.rglob(SOURCE_CACHE_FILE))
