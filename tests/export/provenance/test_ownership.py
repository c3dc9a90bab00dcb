"""Exporting again loses nothing that the earlier export did not write."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from drafthead.configs.sections.export import ExportSettings
from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter, refresh_export
from drafthead.export.opening import open_drafter
from support.runs import contents, edit_json


def add(name):
    def change(folder):
        (folder / name).parent.mkdir(exist_ok=True)
        with (folder / name).open("a") as file:
            file.write("# mine\n")

    return change


def train_further(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"fc.weight": tensors["fc.weight"] * 2}, folder / "model.safetensors")


def link_target(folder):
    (folder / "target").symlink_to(folder.parent)


CHANGES = {
    "target/model.safetensors": add("target/model.safetensors"),
    "adapter/adapter_config.json": add("adapter/adapter_config.json"),
    "chat_template.jinja": add("chat_template.jinja"),
    "README.md": add("README.md"),
    "kubernetes-baseline.yaml": add("kubernetes-baseline.yaml"),
    "model.safetensors": train_further,
    "target": link_target,
}
EDITED = ["README.md", "kubernetes-baseline.yaml", "model.safetensors"]
ADDED = [name for name in CHANGES if name not in EDITED]


@pytest.fixture
def earlier(deep_run, tmp_path):
    return shutil.copytree(deep_run("eagle3") / "export/vllm", tmp_path / "out")


def without_checksums(folder):
    """Make the export like one from before they were kept, written an hour ago."""
    edit_json(folder / "drafthead.json", files=...)
    then = folder.stat().st_mtime - 3600
    for path in folder.iterdir():
        os.utime(path, (then, then))


@pytest.mark.parametrize(
    ("name", "checksums"), [*((name, True) for name in CHANGES), *((name, False) for name in ADDED)]
)
def test_what_the_user_added_or_edited_is_named_and_kept(deep_run, earlier, name, checksums):
    if not checksums:
        without_checksums(earlier)
    CHANGES[name](earlier)
    before = contents(earlier)
    with pytest.raises(InputError, match=f"would be lost: {name}"):
        export_drafter(open_drafter(deep_run("eagle3")), "vllm", earlier)
    assert contents(earlier) == before


def test_an_untouched_or_damaged_export_is_replaced(deep_run, earlier, tmp_path):
    weights = earlier / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-20])
    export_drafter(open_drafter(deep_run("eagle3")), "nxdi", earlier)
    export_drafter(open_drafter(deep_run("eagle3")), "vllm", earlier)
    assert not (earlier / "neuron_config.json").exists()
    assert list(tmp_path.iterdir()) == [earlier]


def test_an_edit_that_cannot_be_told_is_saved(deep_run, earlier, tmp_path):
    card = (earlier / "README.md").read_text().replace("# EAGLE-3", "# My")
    (earlier / "README.md").write_text(card)
    without_checksums(earlier)
    export = export_drafter(open_drafter(deep_run("eagle3")), "vllm", earlier)
    assert (tmp_path / "out-earlier-1/README.md").read_text() == card
    assert any("out-earlier-1" in caution for caution in export.cautions)


@pytest.mark.parametrize("name", EDITED)
def test_without_checksums_a_newer_file_is_saved_and_not_refused(deep_run, earlier, tmp_path, name):
    """A plain copy of a large export has such files too."""
    without_checksums(earlier)
    CHANGES[name](earlier)
    mine = (earlier / name).read_bytes()
    export_drafter(open_drafter(deep_run("eagle3")), "vllm", earlier)
    assert (tmp_path / "out-earlier-1" / name).read_bytes() == mine != (earlier / name).read_bytes()


@pytest.fixture
def run(deep_run, tmp_path):
    return shutil.copytree(deep_run("eagle3"), tmp_path / "run")


@pytest.mark.slow
def test_a_run_goes_on_when_an_edited_export_is_outdated(cli, run):
    add("README.md")(run / "export/vllm")
    mine = (run / "export/vllm/README.md").read_text()
    result = cli("run", run / "recipe.yaml", f"output={run}", "export.vllm.depth=2")
    assert result.code == 0
    assert "replaced/export-vllm-1" in result.out
    assert (run / "replaced/export-vllm-1/README.md").read_text() == mine
    assert "a chain of 2 tokens per round" in (run / "export/vllm/README.md").read_text()


def test_a_run_refuses_an_added_file_and_saves_an_export_whose_manifest_is_damaged(run):
    folder = run / "export/vllm"
    add("target/mine.txt")(folder)
    with pytest.raises(InputError, match=r"would be lost: target/mine\.txt"):
        export_drafter(open_drafter(run), "vllm", folder)
    (folder / "drafthead.json").write_text('{"format_ver')
    before = set(contents(folder).values())
    export_drafter(open_drafter(run), "vllm", folder)
    assert set(contents(run / "replaced").values()) == before


def test_what_is_saved_of_a_runs_export_lies_outside_the_exports(run):
    without_checksums(run / "export/vllm")
    export_drafter(open_drafter(run), "vllm", run / "export/vllm")
    assert {path.name for path in (run / "export").iterdir()} == {"vllm", "nxdi"}
    assert (run / "replaced/export-vllm-1/README.md").exists()


def test_an_older_export_that_the_user_changed_is_kept_and_said_to_name_folders(run):
    folder = run / "export/vllm"
    settings = ExportSettings(vllm={"depth": 3})
    without_checksums(folder)
    (folder / "model.safetensors").touch()  # as after a copy
    assert refresh_export(open_drafter(run), "vllm", folder, settings, None) is None
    add("LICENSE")(folder)
    assert "local folders" in refresh_export(open_drafter(run), "vllm", folder, settings, None).cautions[-1]
