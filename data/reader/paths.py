"""What a source's path stands for: files, a saved dataset, or a dataset on the Hugging Face Hub."""

import glob
import json
import re
from pathlib import Path

from drafthead.configs.loader import is_saved_recipe
from drafthead.configs.sections.data import SourceSettings
from drafthead.errors import InputError
from drafthead.files import read_text, unreadable, user_path

FORMATS = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
_ABOUT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|requirements)(\.(txt|md|rst|cff))?|dataset_(infos?|dict)\.json", re.I
)
NO_DATA_SUFFIX, DESCRIPTION, HIDDEN = "no data file's suffix", "it describes the data", "hidden or temporary"
OWN_RUN, OTHER_SPLIT = "a run's own folder", "not of the train split"
_TRAINED, _MEASURED = (
    re.compile(f"(?<![a-z])({own})(?![a-z])", re.I) for own in ("train", "test|val|valid|validation")
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def source_name(source: SourceSettings) -> str:
    """For what may be published: a hub id, or the name of a file or folder without its path."""
    return source.path if _is_on_hub(source.path) else user_path(source.path).absolute().name


def source_files(source: SourceSettings) -> list[Path]:
    """Return the files in the order in which they are read. A hub dataset has none."""
    return list_source(source)[0]


def list_source(source: SourceSettings) -> tuple[list[Path], dict[Path, str]]:
    """Return the files that are read, and those of a folder or a glob that are not, each with the reason."""
    path = user_path(source.path)
    if _is_on_hub(source.path):
        return [], {}
    reasons: dict[Path, str] = {}  # empty for a file that is read
    if path.is_dir():
        reasons = _in_folder(path, source)
        names = {file: str(file.relative_to(path)) for file, reason in reasons.items() if not reason}
        others = [file for file, name in names.items() if not _TRAINED.search(name)]
        if not source.split and len(others) < len(names) and any(map(_MEASURED.search, names.values())):
            reasons |= dict.fromkeys(others, OTHER_SPLIT)
    elif path.exists():
        reasons = {path: ""}
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207, as the pattern has a root
        named = path.suffix.isascii() and path.suffix[1:].isalnum()  # as in *.log, which asks for those
        for match in matches:
            reasons |= _in_folder(match, source) if match.is_dir() else {match: _why_not_read(match, named)}
    else:
        raise InputError(f"{source.path}: no such file", f"Check the path, as seen from {Path.cwd()}.")
    files = [file for file, reason in reasons.items() if not reason]
    if not files:
        wanted = " and ".join(f"`{word}`" for word in (source.config, source.split) if word)
        raise InputError(
            f"{source.path} holds no data file" + (wanted and f" with {wanted} in its path"),
            f"Name a file, or a folder with files that end in {', '.join(FORMATS)}.",
        )
    return files, {file: reason for file, reason in reasons.items() if reason}


def chosen_split(source: SourceSettings, splits: list[str]) -> str:
    split = source.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"{source.path} has no split `{split}`", f"Set its `split` to one of: {', '.join(splits)}.")
    return split


def _is_on_hub(name: str) -> bool:
    """A data file's suffix, or a first part that is a folder here, marks a mistyped path."""
    path = Path(name)
    return bool(_HUB_ID.fullmatch(name)) and format_of(path) not in FORMATS and not path.parent.exists()


def _why_not_read(file: Path, named: bool = False) -> str:
    if file.name.startswith("~$") or (file.name.startswith(".") and not named):
        return HIDDEN
    if _ABOUT_DATA.fullmatch(file.name):
        return DESCRIPTION
    return "" if named or format_of(file) in FORMATS else NO_DATA_SUFFIX


def _in_folder(folder: Path, source: SourceSettings, below: str = "") -> dict[Path, str]:
    """Return the files that the source's `split` and `config` choose, each with any reason not to read it."""
    try:  # the two layouts of `save_to_disk`
        if (index := folder / "dataset_dict.json").exists():
            folder /= chosen_split(source, json.loads(read_text(index))["splits"])
        if (index := folder / "state.json").exists() and (folder / "dataset_info.json").exists():
            return {folder / shard["filename"]: "" for shard in json.loads(read_text(index))["_data_files"]}
        entries = sorted(folder.iterdir())
    except (ValueError, LookupError, TypeError, RecursionError):
        raise unreadable(index, "it is not as `datasets` writes it") from None
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}", "Name a folder that you may read.") from None
    wanted = [rf"(?<![a-z]){re.escape(word)}(?![a-z])" for word in (source.config, source.split) if word]
    reasons = {}
    for entry in entries:
        name = f"{below}/{entry.name}"
        if not entry.is_dir():
            if all(re.search(word, name, re.I) for word in wanted):
                reasons[entry] = _why_not_read(entry)
        elif entry.name.startswith((".", "__")):
            reasons[entry] = HIDDEN
        elif is_saved_recipe(entry / "recipe.yaml"):
            reasons[entry] = OWN_RUN
        elif not folder.resolve().is_relative_to(entry.resolve()):  # a link may lead back up
            reasons |= _in_folder(entry, source, name)
    return reasons
