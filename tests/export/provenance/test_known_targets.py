"""An export finds its local target again on the machine that made it."""

import json
import shutil

import pytest

from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter


@pytest.fixture
def other_machine(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))


def test_a_moved_export_finds_its_target_here_and_asks_for_it_elsewhere(
    cli, deep_run, deep_folder, tmp_path, other_machine
):
    inside = deep_run("eagle3") / "export/vllm"
    moved = shutil.copytree(inside, tmp_path / "moved")
    generate = ["generate", moved, "ban ken", "--max-new-tokens", 4]
    assert open_drafter(moved).record.target.model == str(deep_folder)
    assert cli(*generate).code == 0
    other_machine()
    refused = cli(*generate)
    assert refused.code == 2
    assert "--target" in refused.err
    assert cli(*generate, "--target", deep_folder).code == 0
    assert cli("check", moved, "--engine", "vllm").code == 0
    assert open_drafter(moved, str(deep_folder)).record.target.model == str(deep_folder)
    assert open_drafter(inside).record.target.model == str(deep_folder)  # its run knows


def test_targets_of_one_name_are_not_confused(deep_run, deep_folder, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    copies = [shutil.copytree(deep_folder, tmp_path / owner / "model") for owner in ("a", "b")]
    exports = [export_drafter(drafter, "vllm", copy.parent / "out", target=str(copy)) for copy in copies]
    assert [open_drafter(export.folder).record.target.model for export in exports] == list(map(str, copies))


def test_an_export_is_written_without_a_writable_home(deep_run, tmp_path, other_machine):
    (tmp_path / "another-user").write_text("no folder can be made here")
    other_machine()
    export = export_drafter(open_drafter(deep_run("eagle3")), "vllm", tmp_path / "out")
    assert json.loads((export.folder / "drafthead.json").read_text())["target_key"] is None


def test_a_user_without_a_home_gets_no_folder_named_tilde(deep_run, tmp_path, monkeypatch):
    drafter = open_drafter(deep_run("eagle3"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda user: {}[user])  # as in a container with an arbitrary user id
    export_drafter(drafter, "vllm", "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
