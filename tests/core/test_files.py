import pytest

from drafthead.errors import InputError
from drafthead.files import read_text, read_versioned, staged, write_text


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
        read_versioned(tmp_path / "file.json", 1)
