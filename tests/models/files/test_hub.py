"""A Hub repository's files are found in the cache, with no network."""

from unittest.mock import patch

import pytest
from huggingface_hub import constants

from drafthead.errors import InputError
from drafthead.models.files import hub
from drafthead.models.files.hub import Repository

NAME = "owner/model"
COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def cached_config(tmp_path, monkeypatch):
    """Go offline with a cache that holds a model's config, and records that it has no adapter. Return the config."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "models--owner--model"
    config = folder / "snapshots" / COMMIT / "config.json"
    files = {config: "{}", folder / "refs/main": COMMIT, folder / ".no_exist" / COMMIT / "adapter_config.json": ""}
    for path, text in files.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    return config


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_offline_a_cached_file_is_found_and_any_other_is_missing(cached_config, revision):
    repository = Repository.at(NAME, revision)
    assert repository.find("config.json") == cached_config
    assert repository.find("adapter_config.json") is None
    assert repository.find("tokenizer.json") is None


@pytest.mark.parametrize(("revision", "asks_hub"), [(COMMIT, False), ("main", True), (None, True)])
def test_only_a_commit_is_trusted_still_to_lack_a_file(revision, asks_hub):
    with patch.object(hub, "hf_hub_download", wraps=hub.hf_hub_download) as download:
        assert Repository.at(NAME, revision).find("adapter_config.json") is None
    assert download.called == asks_hub


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_name_that_no_repository_can_have_is_explained(revision):
    with pytest.raises(InputError, match=r"my model: no such folder.*Check the name"):
        Repository.at("my model", revision).find("config.json")
