"""Keep local paths out of what may be published. A folder is named there by its last part alone."""

import json
import re
from pathlib import Path
from typing import Any

from drafthead.files import read_text, write_json

# With two slashes, the result cannot be mistaken for a model on the Hub.
PLACEHOLDER = "path/to/"
_PATH_KEY = re.compile(r".*(path|file|dir)")
_ABSOLUTE_PATH = re.compile(r"(/[^/\n]+){2,}/?")
# These keys hold tokens or templates, which must stay as they are whatever they look like.
_TEXT_KEY = re.compile(r".*(template|template_args|_token|_tokens|added_tokens_decoder)")


def is_folder(model: str) -> bool:
    """Return whether a model's name is that of a folder, and not an id on the Hub. The folder need not exist."""
    return model.startswith(("/", ".", "~")) or model.count("/") > 1


def public_name(model: str) -> str:
    """Return a Hub id as it is, and the last part of a folder's path."""
    return Path(model).name if is_folder(model) else model


def public_place(model: str) -> str:
    """Return a Hub id as it is, and `path/to/NAME` for a folder."""
    return PLACEHOLDER + Path(model).name if is_folder(model) else model


def without_paths(value: Any, key: str = "") -> Any:
    """Return JSON data with a placeholder for each local path in it. `key` is the one that the data stands under."""
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {name: without_paths(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item, key) for item in value]
    if isinstance(value, str) and (_PATH_KEY.fullmatch(key) or _ABSOLUTE_PATH.fullmatch(value)):
        return public_place(value)
    return value


def remove_paths_from_configs(folder: Path) -> None:
    """Rewrite the configs under a folder without local paths. transformers and peft note where a model came from."""
    for file in sorted(folder.rglob("*config.json")):
        config = json.loads(read_text(file))
        cleaned = without_paths(config)
        if cleaned != config:
            write_json(file, cleaned)
