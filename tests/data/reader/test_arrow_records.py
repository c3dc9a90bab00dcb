"""Parquet files and hub datasets."""

import gzip

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from drafthead.configs.sections.data import SourceSettings
from drafthead.data.reader import (
    read_conversations,
    stream_conversations,
)
from drafthead.data.reader.paths import source_files, source_name
from drafthead.data.skipped import Skipped
from drafthead.errors import InputError
from support.reading import first_messages
from support.tiny import write_jsonl


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_parquet_has_row_numbers_and_no_fields_that_only_other_rows_have(tmp_path):
    rows = [{"prompt": name, "tools": [{"name": "f", "parameters": {name: 1}}]} for name in "ab"]
    pq.write_table(pa.Table.from_pylist(rows), "f.parquet")
    (tmp_path / "f.parquet.gz").write_bytes(gzip.compress((tmp_path / "f.parquet").read_bytes()))
    conversations = read_conversations("f.parquet.gz")
    assert conversations == read_conversations(write_jsonl(tmp_path / "f.jsonl", rows))
    assert conversations[1].origin == "f.parquet.gz, row 2"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_dataset_gets_its_settings(tmp_path, monkeypatch, streaming):
    (tmp_path / "repository").mkdir()
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"repository/{split}.jsonl", [{"prompt": split}])
    asked = []
    load = datasets.load_dataset

    def from_folder(path, name, revision, **options):
        asked.append((path, name, revision, options["streaming"]))
        return load("repository", cache_dir=tmp_path / "cache", **options)

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    source = SourceSettings(path="owner/name", config="en", revision="v1", streaming=streaming)
    (conversation,) = stream_conversations(source, Skipped())
    assert (conversation.messages[0].content, conversation.origin) == ("train", "owner/name, row 1")
    assert asked == [("owner/name", "en", "v1", streaming)]
    assert (source_files(source), source_name(source)) == ([], "owner/name")
    assert first_messages("owner/name", split="test", streaming=streaming) == ["test"]
    with pytest.raises(InputError, match=r"did not give it.*dev"):
        first_messages("owner/name", split="dev", streaming=streaming)


def test_parquet_may_have_columns_of_types_that_datasets_refuses():
    labels = pa.array([[("origin", 1)]], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"prompt": ["a"], "labels": labels, "id": pa.array([bytes(16)], pa.uuid())}), "f.parquet")
    assert first_messages("f.parquet") == ["a"]
