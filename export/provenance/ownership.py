"""Which files of a folder an earlier export wrote, so that replacing it loses nothing of the user's."""

import hashlib
import re
import shutil
from itertools import count
from pathlib import Path

from drafthead.errors import InputError, listed
from drafthead.export.artifact import NXDI_HEADS
from drafthead.export.deploy import kubernetes
from drafthead.export.deploy.launch import CHAT_TEMPLATE, MERGED
from drafthead.export.engines.nxdi.config import EAGLE_TREE, MEDUSA_TREE, NEURON_CONFIG
from drafthead.export.manifest import MANIFEST, Manifest
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS
from drafthead.models.files.hub import Repository
from drafthead.models.files.weights import Weights
from drafthead.models.target import lora as adapter
from drafthead.models.target.files import TEXT_FILES
from drafthead.run_dir import RunFolder

CARD = "README.md"
TENSOR_SUFFIXES = (".safetensors", ".pt")
BLOCK_BYTES, MOST_BLOCKS = 2**20, 64
CLOCK_SLACK = 2  # seconds; some file systems keep no finer times

# For an export whose manifest lists no files.
OWN_FILES = {CARD, CONFIG, WEIGHTS, *kubernetes.MANIFESTS.values()}
NEURON_FILES = {NEURON_CONFIG, NXDI_HEADS, MEDUSA_TREE, EAGLE_TREE}
MODEL_FILES = {CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json", *TEXT_FILES}
MODEL_WEIGHTS = re.compile(rf"{MERGED}/model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def checksum(file: Path) -> str:
    """Return a hash of a small file, or of blocks spread over a large one."""
    size = file.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with file.open("rb") as handle:
        for start in range(0, size, max(BLOCK_BYTES, size // MOST_BLOCKS)):
            handle.seek(start)
            hashed.update(handle.read(BLOCK_BYTES))
    return hashed.hexdigest()[:16]


def checksums(folder: Path) -> dict[str, str]:
    """Return the checksum of each file of a new export, by its relative name."""
    return {name: checksum(folder / name) for name in _entries(folder) if name != MANIFEST}


def foreign_files(folder: Path) -> list[str]:
    """Return what was added to the export in this folder, or changed in it. Without an export, that is everything."""
    entries, manifest = _entries(folder), _manifest(folder)
    if manifest is None:
        return entries
    return [name for name in entries if name != MANIFEST and not _is_as_written(folder, name, manifest)]


def added_files(folder: Path) -> list[str]:
    """Return the foreign files that the export never had."""
    manifest = _manifest(folder)
    return [name for name in foreign_files(folder) if not (manifest and _is_part(folder, name, manifest))]


def require_replaceable(folder: Path) -> None:
    if folder.resolve() == Path.cwd():
        raise InputError("An export is renamed into place, so it cannot be the working directory", "Name a subfolder.")
    if folder.is_file():
        raise InputError(f"{folder} is a file, and it would be lost", "Export to a new folder.")
    if in_the_way := _in_the_way(folder):
        raise InputError(
            f"{folder} holds files that were added or edited by hand, and they would be lost: {listed(in_the_way)}",
            "Move them away, or export to a new folder.",
        )


def save_edits(folder: Path) -> Path | None:
    """Copy an export that is about to be replaced, unless it is known to be unchanged. Return where the copy lies.

    Tensors that show no sign of a change are left out.
    """
    manifest, foreign = _manifest(folder), foreign_files(folder)
    if not foreign and (manifest is None or manifest.files is not None):
        return None

    def unchanged_tensors(parent: str, names: list[str]) -> list[str]:
        tensors = (name for name in names if name.endswith(TENSOR_SUFFIXES))
        return [name for name in tensors if Path(parent, name).relative_to(folder).as_posix() not in foreign]

    # The copy may name local folders, so in a run it lies outside `export`, all of which may be published.
    run = _run_around(folder)
    stem = run.replaced / f"export-{folder.resolve().name}" if run else f"{folder.resolve()}-earlier"
    candidates = (Path(f"{stem}-{number}") for number in count(1))
    copy = next(place for place in candidates if not place.exists())
    shutil.copytree(folder, copy, symlinks=True, ignore=unchanged_tensors)
    return copy


def _in_the_way(folder: Path) -> list[str]:
    """Return the foreign files for which an export is refused. `save_edits` keeps the others.

    A run has `replaced` for edits. Without checksums an edit is only a guess, as copying changes files' times too.
    """
    manifest, in_run = _manifest(folder), _run_around(folder) is not None
    if manifest is None:
        has_damaged_manifest = (folder / MANIFEST).is_file()
        return [] if in_run and has_damaged_manifest else foreign_files(folder)
    return added_files(folder) if in_run or manifest.files is None else foreign_files(folder)


def _run_around(folder: Path) -> RunFolder | None:
    run = RunFolder.holding(folder)
    return run if run.export == folder.resolve().parent and run.recipe.exists() else None


def _manifest(folder: Path) -> Manifest | None:
    try:
        return Manifest.of(Repository(str(folder.resolve())))
    except InputError:
        return None


def _entries(folder: Path) -> list[str]:
    """Return the files, links and empty folders under this one."""
    found = [path for path in folder.rglob("*") if path.is_symlink() or not (path.is_dir() and any(path.iterdir()))]
    return sorted(path.relative_to(folder).as_posix() for path in found if path.name != ".DS_Store")


def _is_part(folder: Path, name: str, manifest: Manifest) -> bool:
    file = folder / name
    if file.is_symlink() or not file.is_file():
        return False
    return _could_be_ours(name, manifest) if manifest.files is None else name in manifest.files


def _is_as_written(folder: Path, name: str, manifest: Manifest) -> bool:
    if not _is_part(folder, name, manifest):
        return False
    file = folder / name
    edited = _looks_edited(file, folder) if manifest.files is None else checksum(file) != manifest.files[name]
    return not edited or _is_damaged(file)


def _looks_edited(file: Path, folder: Path) -> bool:
    """Judge without a checksum. The manifest was written last, and the card ended with a block of code."""
    if file == folder / CARD and not file.read_bytes().endswith(b"```\n"):
        return True
    return file.stat().st_mtime > (folder / MANIFEST).stat().st_mtime + CLOCK_SLACK


def _could_be_ours(name: str, manifest: Manifest) -> bool:
    names = OWN_FILES | (NEURON_FILES if manifest.engine == "nxdi" else set())
    if manifest.record.chat_template:
        names |= {CHAT_TEMPLATE}
    if not manifest.record.adapter:
        return name in names
    names |= {f"{MERGED}/{file}" for file in MODEL_FILES}
    names |= {f"{adapter.FOLDER}/{file}" for file in (adapter.CONFIG, adapter.WEIGHTS, *TEXT_FILES)}
    return name in names or bool(MODEL_WEIGHTS.fullmatch(name))


def _is_damaged(file: Path) -> bool:
    """Return whether the file is empty, or holds tensors that cannot be read. Nothing is lost with it."""
    if file.suffix in TENSOR_SUFFIXES:
        try:
            Weights(Repository(str(file.parent.resolve())), [file.name])
        except InputError:
            return True
    return file.stat().st_size == 0
