"""The sources are read once for all ranks and later starts, and a kept copy is never stale."""

import json
import os
import tempfile
from unittest.mock import patch

import pytest

from drafthead.configs.sections.data import DataSettings
from drafthead.data.splits.pool import Pool
from drafthead.data.splits.source_cache import POOL_NAME, RECORD_NAME, pool_sources
from support.runs import contents, on_two_ranks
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
        pooled = pool_sources(settings, folder)
    pooled.keep_in(folder)
    return pooled, of_sources.called


def prompts_of(pooled):
    return [conversation.messages[0].content for conversation in pooled.pool]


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
    pooled, _ = start(settings_for(source), folder)
    assert prompts_of(pooled) == ["z", "b"]


def test_a_new_file_in_a_folder_is_noticed(source, folder):
    start(settings_for(source), folder)
    write_jsonl(source.with_name("two.jsonl"), ["e"])
    pooled, _ = start(settings_for(source), folder)
    assert prompts_of(pooled) == ["a", "b", "e"]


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
        pool_sources(settings_for(source), folder).keep_in(folder)
    source.write_text(original)
    pooled, _ = start(settings_for(source), folder)
    assert prompts_of(pooled) == ["a", "b"]


@pytest.mark.parametrize("name", [POOL_NAME, RECORD_NAME])
@pytest.mark.parametrize("damage", ["cut", "deleted"])
def test_a_damaged_copy_is_rebuilt(source, folder, name, damage):
    start(settings_for(source), folder)
    whole = contents(folder)
    (folder / name).unlink()
    if damage == "cut":
        (folder / name).write_bytes(whole[folder / name][:-20])
    pooled, _ = start(settings_for(source), folder)
    assert prompts_of(pooled) == ["a", "b"]
    assert contents(folder) == whole


def test_a_source_with_a_limit_is_not_kept_and_leaves_no_older_copy(source, folder):
    start(settings_for(source), folder)
    start(settings_for(source, sources=[{"path": str(source), "limit": 1}]), folder)
    assert contents(folder) == {}


def test_pooling_alone_leaves_no_file(source, folder, tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    pooled = pool_sources(settings_for(source), folder)
    assert prompts_of(pooled) == ["a", "b"]
    assert not folder.parent.exists()
    assert contents(temporary) == {}


def test_one_rank_reads_for_both_and_bad_input_stops_both(source, tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    on_two_ranks("support.pooling", tmp_path, source, tmp_path / "typo.jsonl", TMPDIR=str(temporary))
    for rank, reads in enumerate([1, 0]):
        pooled, error = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert pooled == {"reads": reads, "prompts": ["a", "b"], "skipped": {"no known layout": 1}}
        assert error.endswith("typo.jsonl: no such file")
    assert not list(temporary.rglob(POOL_NAME))
