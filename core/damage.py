"""What to tell the user about a damaged file. No cure costs more than the work that this one file held."""

import re
from pathlib import Path

MANIFEST_COPY = "manifest.copy.json"
GET_IT_AGAIN = "Copy, download or export it again."
_DATA_MANIFEST = "manifest.json"
_SHARD_FILE = re.compile(r"(?P<shard>(?:train|validation)-\d{5,})\.(?:json|safetensors)")
_CACHE_FILE = re.compile(r".*\.features\.safetensors|target\.(json|safetensors)|speeds\.json")
_RESTORE = "Restore it from a copy"


def cure_for(path: Path) -> str:
    """Return the cure for a damaged file that drafthead wrote, which depends on the file's place in a run folder."""
    folder = path.parent
    if folder.name == "data" and (folder / _DATA_MANIFEST).exists():
        return _cure_for_data_file(path)
    if folder.parent.name == "checkpoints" and folder.name.startswith("step-"):
        return f"{_RESTORE}, or move {folder} out of the run and run again. Training goes on from an earlier step."
    if folder.name == "checkpoints":
        return f"{_RESTORE}, or delete this file and run again with --force, which trains anew on the same replies."
    if folder.name == "drafter" and any(folder.parent.glob("checkpoints/step-*")):
        return f"{_RESTORE}, or move {folder} out of the run and run again. It is rebuilt from its checkpoint."
    return GET_IT_AGAIN


def _cure_for_data_file(path: Path) -> str:
    if _CACHE_FILE.fullmatch(path.name):
        return "Run again: it is rebuilt, and every reply is kept."
    if match := _SHARD_FILE.fullmatch(path.name):
        shard_index = path.with_name(f"{match['shard']}.json")
        return f"{_RESTORE}, or delete {shard_index} and run again. Only that shard is written anew."
    if path.name != _DATA_MANIFEST:
        return f"{_RESTORE}, or delete this one file and run again."
    manifest_copy = path.with_name(MANIFEST_COPY)
    if manifest_copy.exists():
        return f"Copy {manifest_copy} over it, and run again. Every reply is kept."
    return f"{_RESTORE}: it alone says what the replies beside it were made from. Or pass output=ANOTHER_FOLDER."
