"""Tell what a source's path stands for: files, a saved dataset, or a dataset on the Hugging Face Hub."""

import glob
import re
from pathlib import Path

from drafthead.configs.loader import is_saved_recipe
from drafthead.configs.sections.data import SourceSettings
from drafthead.errors import InputError, first_line
from drafthead.files import unreadable_file_error, user_path

DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv", ".txt")

# Each file of a folder or a glob, with the reason why it is not read, or None if it is read.
_Listing = dict[Path, str | None]
_NO_DATA_SUFFIX = "no data file's suffix"
_DESCRIPTION = "it describes the data"
_HIDDEN = "hidden or temporary"
_RUN_FOLDER = "a run's own folder"
_OTHER_SPLIT = "not of the train split"

_DESCRIPTION_NAME = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|requirements)(\.(txt|md|rst|cff))?|dataset_(infos?|dict)\.json", re.I
)
# What a log's rotation adds to its name, as in `app.jsonl.2.gz` and `app.jsonl-2026-01-31.zst`.
_ROTATION = re.compile(r"([._-]\d[\d_.t:-]*)?(\.(gz|gzip|zst|zstd|xz|bz2))?$")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def format_suffix(path: Path) -> str:
    """Return the lowercase suffix that tells a file's format, such as ".csv" for `a.CSV.1.gz`."""
    return Path(_ROTATION.sub("", path.name.lower())).suffix


def source_name(source: SourceSettings) -> str:
    """Return a name for the source that may be published: its hub id, or its file name without the folders."""
    return source.path if _is_hub_id(source.path) else user_path(source.path).absolute().name


def source_files(source: SourceSettings) -> list[Path]:
    """Return the source's files in the order in which they are read. A hub dataset has none."""
    files, _ = list_source(source)
    return files


def list_source(source: SourceSettings) -> tuple[list[Path], dict[Path, str]]:
    """Return the files that are read, and the other files of a folder or a glob, each with the reason why not."""
    path = user_path(source.path)
    if _is_hub_id(source.path):
        return [], {}
    listing: _Listing
    if path.is_dir():
        listing = _list_folder(path, source)
        if not source.split:
            listing |= dict.fromkeys(_files_outside_train_split(path, listing), _OTHER_SPLIT)
    elif path.exists():
        listing = {path: None}
    else:
        listing = _list_glob(path, source)
    files = [file for file, reason in listing.items() if reason is None]
    if not files:
        cause = f"{source.path} holds no data file"
        if words := _required_words(source):
            cause += f" with {' and '.join(f'`{word}`' for word in words)} in its path"
        raise InputError(cause, f"Name a file, or a folder with files that end in {', '.join(DATA_SUFFIXES)}.")
    return files, {file: reason for file, reason in listing.items() if reason is not None}


def chosen_split(source: SourceSettings, splits: list[str]) -> str:
    """Return which of a dataset's splits is read: the source's `split`, or else the only one, or else `train`."""
    default = splits[0] if len(splits) == 1 else "train"
    split = source.split or default
    if split not in splits:
        raise InputError(f"{source.path} has no split `{split}`", f"Set its `split` to one of: {', '.join(splits)}.")
    return split


def _is_hub_id(name: str) -> bool:
    """Return whether a name is OWNER/NAME. A data file's suffix, or a folder OWNER here, marks a mistyped path."""
    path = Path(name)
    return bool(_HUB_ID.fullmatch(name)) and format_suffix(path) not in DATA_SUFFIXES and not path.parent.exists()


def _list_glob(pattern: Path, source: SourceSettings) -> _Listing:
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207, as the pattern has a root
    if not matches:
        raise InputError(f"{source.path}: no such file", f"Check the path, as seen from {Path.cwd()}.")
    names_a_suffix = pattern.suffix.isascii() and pattern.suffix[1:].isalnum()  # as *.log, which asks for such files
    listing: _Listing = {}
    for match in matches:
        if match.is_dir():
            listing |= _list_folder(match, source)
        else:
            listing[match] = _reason_not_read(match, is_asked_for=names_a_suffix)
    return listing


def _list_folder(folder: Path, source: SourceSettings, relative_path: str = "") -> _Listing:
    """List the files at any depth that the source's `split` and `config` choose."""
    try:
        if _is_saved_dataset(folder):
            return dict.fromkeys(_saved_dataset_files(folder, source))
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}", "Name a folder that you may read.") from None
    listing: _Listing = {}
    for entry in entries:
        entry_path = f"{relative_path}/{entry.name}"
        if not entry.is_dir():
            if all(_has_word(entry_path, word) for word in _required_words(source)):
                listing[entry] = _reason_not_read(entry)
        elif entry.name.startswith((".", "__")):
            listing[entry] = _HIDDEN
        elif is_saved_recipe(entry / "recipe.yaml"):
            listing[entry] = _RUN_FOLDER
        elif not folder.resolve().is_relative_to(entry.resolve()):  # a link may lead back up
            listing |= _list_folder(entry, source, entry_path)
    return listing


def _is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote this folder, for a DatasetDict or for a Dataset."""
    if (folder / "dataset_dict.json").exists():
        return True
    return (folder / "state.json").exists() and (folder / "dataset_info.json").exists()


def _saved_dataset_files(folder: Path, source: SourceSettings) -> list[Path]:
    """Return the Arrow files of a saved dataset's chosen split, in the order of their rows."""
    import datasets  # type: ignore[import-untyped]

    try:
        dataset = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
    except Exception as error:  # JSON, Arrow and `datasets` each raise types of their own
        raise unreadable_file_error(folder, first_line(error)) from None
    if isinstance(dataset, datasets.DatasetDict):
        split = chosen_split(source, list(dataset))
        dataset = dataset[split]
        folder = folder / split
    return [folder / Path(shard["filename"]).name for shard in dataset.cache_files]


def _files_outside_train_split(folder: Path, listing: _Listing) -> list[Path]:
    """Return the data files that are not train files, if the folder has train files and test or validation files."""
    names = {file: str(file.relative_to(folder)) for file, reason in listing.items() if reason is None}
    has_train = any(_has_word(name, "train") for name in names.values())
    has_test = any(_has_word(name, "test", "val", "valid", "validation") for name in names.values())
    if not (has_train and has_test):
        return []
    return [file for file, name in names.items() if not _has_word(name, "train")]


def _reason_not_read(file: Path, is_asked_for: bool = False) -> str | None:
    is_office_lock = file.name.startswith("~$")
    if is_office_lock or (file.name.startswith(".") and not is_asked_for):
        return _HIDDEN
    if _DESCRIPTION_NAME.fullmatch(file.name):
        return _DESCRIPTION
    if is_asked_for or format_suffix(file) in DATA_SUFFIXES:
        return None
    return _NO_DATA_SUFFIX


def _required_words(source: SourceSettings) -> list[str]:
    return [word for word in (source.config, source.split) if word]


def _has_word(path: str, *words: str) -> bool:
    """Return whether a path holds one of these words, in any case, with no letter directly before or behind it."""
    return any(re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", path, re.I) for word in words)
