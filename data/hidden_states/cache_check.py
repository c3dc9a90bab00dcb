"""Find damaged files in the feature cache. It holds nothing that cannot be computed again, so they are dropped."""

from pathlib import Path

from pydantic import ValidationError

from drafthead.data.hidden_states.speeds import Speeds
from drafthead.data.shards import DataFolder, Shard
from drafthead.errors import InputError, listed
from drafthead.files import read_versioned
from drafthead.models.files.tensors import is_intact, open_tensors
from drafthead.progress import Progress


def drop_damaged_cache(folder: DataFolder, progress: Progress) -> None:
    """Delete each damaged file, so that the data stage finds it missing and rebuilds it."""
    damaged = [folder.speeds] if folder.speeds.exists() and not _holds_speeds(folder.speeds) else []
    for shard in (shard for part in folder.PARTS for shard in folder.shards(part)):
        if shard.features_file.exists() and not _has_sound_features(shard):
            damaged.append(shard.features_file)
    for path in damaged:
        path.unlink()
    if damaged:
        names = listed(list(map(str, damaged)), most=1)
        progress.note(f"Dropped damaged files of the cache, which are rebuilt as needed: {names}.")


def _has_sound_features(shard: Shard) -> bool:
    if not is_intact(shard.features_file):
        return False
    rows = shard.feature_rows()
    with open_tensors(shard.features_file) as file:
        names = file.keys()
        return "final" in names and all(file.get_slice(name).get_shape()[:1] == [rows] for name in names)


def _holds_speeds(path: Path) -> bool:
    try:
        Speeds.model_validate(read_versioned(path))
    except (InputError, ValidationError):
        return False
    return True
