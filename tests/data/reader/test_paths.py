"""Which files a folder, a glob or a saved dataset stands for."""

import json

import datasets
import pytest

from drafthead.configs.sections.data import SourceSettings
from drafthead.data.reader.paths import source_files, source_name
from drafthead.errors import InputError
from support.reading import first_messages


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_folders_and_globs_are_read_in_order_without_what_is_not_data(tmp_path):
    for name in ("b/train-1.txt", "a_train.txt", "c-test.txt", "README.txt", ".hidden.txt", ".git/x.txt", "notes.md"):
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text(name)
    (tmp_path / "d/b/loop").symlink_to(tmp_path / "d")
    assert (
        [*first_messages("d"), "c-test.txt"] == first_messages("d/*") == ["a_train.txt", "b/train-1.txt", "c-test.txt"]
    )
    assert first_messages("d", split="train") == ["a_train.txt", "b/train-1.txt"]
    assert first_messages("d/*.txt") == ["a_train.txt", "c-test.txt"]
    assert source_name(SourceSettings(path=str(tmp_path / "d"))) == "d"
    with pytest.raises(InputError, match="no data file with `dev`"):
        first_messages("d", split="dev")


def test_every_file_of_a_folder_is_read_or_named(tmp_path, caplog):
    read = ["__part.jsonl", "license.jsonl", "notice.2026.jsonl", "requirements.jsonl", "state.csv", "state.json"]
    others = ["README.txt", "requirements.txt", "dataset_infos.json", "app.log", ".hidden.jsonl", "~$state.xlsx"]
    (tmp_path / "d").mkdir()
    for name in read + others:
        (tmp_path / "d" / name).write_text(f"prompt\n{name}" if name.endswith("csv") else json.dumps({"prompt": name}))
    assert first_messages("d") == read
    assert [name for name in read + others if f"d/{name}" in caplog.text] == others


def test_files_that_are_taken_for_another_split_are_named(tmp_path, caplog):
    for name in ("train", "test", "extra"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert first_messages(".") == ["train"]
    assert "extra.txt, test.txt" in caplog.text


def test_saved_datasets():
    content = [{"type": "text", "text": "c"}]
    mixed = datasets.Features(
        {"messages": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})}
    )
    rows = [{"messages": [{"role": "user", "content": said}]} for said in ("a", "b", content)]
    splits = {"test": datasets.Dataset.from_list([{"prompt": "t"}]), "train": datasets.Dataset.from_list(rows, mixed)}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "test": 1})
    assert first_messages("saved") == first_messages("saved/train") == ["a", "b", "c"]
    assert first_messages("saved", split="test") == ["t"]
    with pytest.raises(InputError, match=r"no split `dev`.*test, train"):
        first_messages("saved", split="dev")


@pytest.mark.parametrize("path", ["typo", "dta/f.jsonl.gz", "data/typo", "./a/b", "a/b/c", "data/*.csv"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, path):
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match=r"no such file\. Check the path"):
        source_files(SourceSettings(path=path))


def test_a_damaged_saved_dataset_gets_its_name(tmp_path):
    datasets.Dataset.from_list([{"prompt": "a"}]).save_to_disk("saved")
    (tmp_path / "saved/state.json").write_text("{")
    with pytest.raises(InputError, match="saved is damaged"):
        first_messages("saved")
