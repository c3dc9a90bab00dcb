"""Tell the files that an earlier export wrote from the user's, so that replacing it loses nothing.

A file is "foreign" if the user added it or edited it. An export's manifest has a checksum of each of its files.
The first release wrote no checksums, so its exports are judged by the names and times of their files.
"""

import hashlib
import re
import shutil
from pathlib import Path

from drafthead.errors import InputError, join_names
from drafthead.export.manifest import MANIFEST, Manifest
from drafthead.models.files.hub import Repository
from drafthead.models.files.weights import Weights
from drafthead.models.target.files import TEXT_FILES
from drafthead.run_dir import RunFolder

CARD = "README.md"
_TENSOR_SUFFIXES = (".safetensors", ".pt")
_CHECKSUM_BLOCK_BYTES = 2**20
_CHECKSUM_BLOCKS = 64


def checksum(file: Path) -> str:
    """Return a hash of a small file, or of blocks spread over a large one."""
    size = file.stat().st_size
    stride = max(_CHECKSUM_BLOCK_BYTES, size // _CHECKSUM_BLOCKS)
    hasher = hashlib.sha256(str(size).encode())
    with file.open("rb") as handle:
        for start in range(0, size, stride):
            handle.seek(start)
            hasher.update(handle.read(_CHECKSUM_BLOCK_BYTES))
    return hasher.hexdigest()[:16]


def checksums(folder: Path) -> dict[str, str]:
    """Return the checksum of each file of a new export, by its relative name."""
    return {name: checksum(folder / name) for name in _entries(folder) if name != MANIFEST}


def foreign_files(folder: Path) -> list[str]:
    """Return the files that were added to the export in a folder, or edited. Without an export, that is all of them."""
    manifest = _readable_manifest(folder)
    if manifest is None:
        return _entries(folder)
    return [name for name in _entries(folder) if name != MANIFEST and _is_foreign(folder, name, manifest)]


def added_files(folder: Path) -> list[str]:
    """Return the files that were added to the export in a folder. Without an export, that is all of them."""
    manifest = _readable_manifest(folder)
    if manifest is None:
        return _entries(folder)
    return [name for name in _entries(folder) if name != MANIFEST and not _was_exported(folder, name, manifest)]


def require_replaceable(folder: Path) -> None:
    """Refuse to export to a folder if something of the user's would be lost."""
    if folder.resolve() == Path.cwd():
        raise InputError("An export is renamed into place, so it cannot be the working directory", "Name a subfolder.")
    if folder.is_file():
        raise InputError(f"{folder} is a file, and it would be lost", "Export to a new folder.")
    if blocking := _blocking_files(folder):
        raise InputError(
            f"{folder} holds files that were added or edited by hand, and they would be lost: {join_names(blocking)}",
            "Move them away, or export to a new folder.",
        )


def save_edits(folder: Path) -> Path | None:
    """Copy an export that is about to be replaced, unless it is known to be unchanged. Return where the copy lies.

    Tensors that show no sign of a change are left out.
    """
    manifest = _readable_manifest(folder)
    foreign = foreign_files(folder)
    may_hide_edits = manifest is not None and manifest.files is None
    if not foreign and not may_hide_edits:
        return None

    def unchanged_tensor_files(parent: str, names: list[str]) -> list[str]:
        tensor_files = [name for name in names if name.endswith(_TENSOR_SUFFIXES)]
        return [name for name in tensor_files if Path(parent, name).relative_to(folder).as_posix() not in foreign]

    backup = _new_backup_folder(folder)
    shutil.copytree(folder, backup, symlinks=True, ignore=unchanged_tensor_files)
    return backup


def _blocking_files(folder: Path) -> list[str]:
    """Return the foreign files for which an export is refused. `save_edits` keeps a copy of the others."""
    manifest = _readable_manifest(folder)
    is_in_run = _surrounding_run(folder) is not None  # and a run has a place for copies
    if manifest is None:
        has_damaged_manifest = (folder / MANIFEST).is_file()
        return [] if is_in_run and has_damaged_manifest else foreign_files(folder)
    # Without checksums an edit is only a guess, as copying changes files' times too.
    if is_in_run or manifest.files is None:
        return added_files(folder)
    return foreign_files(folder)


def _new_backup_folder(folder: Path) -> Path:
    """Return the first unused place for a copy of an export."""
    # The copy may name local folders, so in a run it lies outside `export`, all of which may be published.
    run = _surrounding_run(folder)
    stem = run.replaced / f"export-{folder.resolve().name}" if run else f"{folder.resolve()}-earlier"
    number = 1
    while Path(f"{stem}-{number}").exists():
        number += 1
    return Path(f"{stem}-{number}")


def _surrounding_run(folder: Path) -> RunFolder | None:
    """Return the run whose `export` folder holds this one, if any."""
    run = RunFolder.containing(folder)
    if run.export == folder.resolve().parent and run.recipe.exists():
        return run
    return None


def _readable_manifest(folder: Path) -> Manifest | None:
    try:
        return Manifest.read(Repository(str(folder.resolve())))
    except InputError:
        return None


def _entries(folder: Path) -> list[str]:
    """Return the relative names of the files, links and empty folders under a folder."""
    names = []
    for path in folder.rglob("*"):
        has_children = not path.is_symlink() and path.is_dir() and any(path.iterdir())
        if not has_children and path.name != ".DS_Store":
            names.append(path.relative_to(folder).as_posix())
    return sorted(names)


def _was_exported(folder: Path, name: str, manifest: Manifest) -> bool:
    """Return whether the export wrote a file of this name, whatever the file holds now."""
    file = folder / name
    if file.is_symlink() or not file.is_file():
        return False
    if manifest.files is None:
        return _first_release_could_write(name, manifest)
    return name in manifest.files


def _is_foreign(folder: Path, name: str, manifest: Manifest) -> bool:
    if not _was_exported(folder, name, manifest):
        return True
    file = folder / name
    has_changed = _looks_edited(file, folder) if manifest.files is None else checksum(file) != manifest.files[name]
    return has_changed and not _is_damaged(file)


def _is_damaged(file: Path) -> bool:
    """Return whether a file is empty, or holds tensors that cannot be read. Nothing is lost with such a file."""
    if file.suffix in _TENSOR_SUFFIXES:
        try:
            Weights(Repository(str(file.parent.resolve())), [file.name])
        except InputError:
            return True
    return file.stat().st_size == 0


# Exports of the first release. Their names are spelled out, as they stay what they were if today's change.

_FIRST_RELEASE_FILES = {
    CARD,
    "config.json",
    "model.safetensors",
    "kubernetes-baseline.yaml",
    "kubernetes-speculative.yaml",
}
_FIRST_RELEASE_FILES_BY_ENGINE = {
    "nxdi": {"neuron_config.json", "medusa_heads.pt", "medusa_tree.json", "token_tree.json"}
}
_MERGED_TARGET_FILES = {"config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"}
_MERGED_TARGET_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_ADAPTER_FILES = {"adapter_config.json", "adapter_model.safetensors"}
_CLOCK_SLACK_SECONDS = 2  # some file systems keep no finer times


def _first_release_could_write(name: str, manifest: Manifest) -> bool:
    if name in _FIRST_RELEASE_FILES or name in _FIRST_RELEASE_FILES_BY_ENGINE.get(manifest.engine, ()):
        return True
    if name == "chat_template.jinja":
        return bool(manifest.record.chat_template)
    if not manifest.record.adapter:
        return False
    subfolder, _, file = name.partition("/")
    if subfolder == "target":
        return file in _MERGED_TARGET_FILES or file in TEXT_FILES or bool(_MERGED_TARGET_WEIGHTS.fullmatch(file))
    if subfolder == "adapter":
        return file in _ADAPTER_FILES or file in TEXT_FILES
    return False


def _looks_edited(file: Path, folder: Path) -> bool:
    """Judge a file without a checksum. The manifest was written last, and the card ended with a block of code."""
    if file == folder / CARD and not file.read_bytes().endswith(b"```\n"):
        return True
    return file.stat().st_mtime > (folder / MANIFEST).stat().st_mtime + _CLOCK_SLACK_SECONDS
