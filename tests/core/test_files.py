import pytest

from drafthead.errors import InputError
from drafthead.files import read_text, read_versioned, remove, staged, staged_beside_others, write_text
from support.runs import contents


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "file").write_bytes("café\r\n中\r\n".encode(encoding))
    assert read_text(tmp_path / "file") == "café\n中\n"


def test_a_failed_write_leaves_the_old_folder_and_a_good_one_replaces_it_whole(tmp_path):
    write_text(tmp_path / "out" / "old", "old")
    with pytest.raises(RuntimeError), staged(tmp_path / "out") as partial:
        write_text(partial / "new", "half")
        raise RuntimeError
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "old"}
    with staged(tmp_path / "out") as partial:
        write_text(partial / "new", "whole")
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "new"}


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 2}', "Upgrade"), ("{}", "not written by drafthead"), ('{"format_ver', "damaged")],
)
def test_a_stored_file_that_cannot_be_read_says_why(tmp_path, text, message):
    write_text(tmp_path / "file.json", text)
    with pytest.raises(InputError, match=message):
        read_versioned(tmp_path / "file.json")


def test_a_folder_that_is_staged_beside_other_files_keeps_them(tmp_path):
    folder = tmp_path / "out"
    for name in ("own", "stale", "notes.txt", "part/own", "part/mine", ".git/objects/a"):
        write_text(folder / name, "old")
    (folder / ".git/objects/a").chmod(0o444)
    (folder / "link").symlink_to("nowhere")
    with staged_beside_others(folder, {"own", "stale", "part/own"}) as partial:
        write_text(partial / "own", "new")
    held = {path.relative_to(folder).as_posix(): text for path, text in contents(folder).items()}
    assert held == {"own": b"new", "notes.txt": b"old", "part/mine": b"old", ".git/objects/a": b"old"}
    assert (folder / "link").is_symlink()


def test_removing_a_link_spares_the_folder_that_it_points_to(tmp_path):
    write_text(tmp_path / "folder/file", "mine")
    (tmp_path / "link").symlink_to(tmp_path / "folder")
    remove(tmp_path / "link")
    assert [path.name for path in tmp_path.rglob("*")] == ["folder", "file"]
