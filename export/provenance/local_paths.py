"""An export may be published, so it names a local folder by its last part alone."""

import json
import re
from pathlib import Path
from typing import Any

from drafthead.files import read_text, write_json

# With two slashes, the result cannot be mistaken for a model on the Hub.
PLACEHOLDER = "path/to/"
PATH_KEY = re.compile(r".*(path|file|dir)")
ABSOLUTE_PATH = re.compile(r"(/[^/\n]+){2,}/?")
# These hold tokens or templates, which must stay as they are whatever they look like.
TEXT_KEY = re.compile(r".*(template|template_args|_token|_tokens|added_tokens_decoder)")


def is_folder(model: str) -> bool:
    """Return whether this names a folder, and not a model on the Hub."""
    return model.startswith(("/", ".", "~")) or model.count("/") > 1


def public_name(model: str) -> str:
    """Return a Hub id as it is, and of a folder its own name."""
    return Path(model).name if is_folder(model) else model


def public_place(model: str) -> str:
    """Return a Hub id as it is, and a placeholder for a folder."""
    return PLACEHOLDER + Path(model).name if is_folder(model) else model


def without_paths(value: Any, key: str = "") -> Any:
    """Return JSON data with a placeholder for each local path in it."""
    if TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {name: without_paths(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item, key) for item in value]
    if isinstance(value, str) and (PATH_KEY.fullmatch(key) or ABSOLUTE_PATH.fullmatch(value)):
        return public_place(value)
    return value


def remove_paths_from_configs(folder: Path) -> None:
    """Clean the configs under this folder. transformers and peft note in them where a model was loaded from."""
    for file in sorted(folder.rglob("*config.json")):
        stored = json.loads(read_text(file))
        if (cleaned := without_paths(stored)) != stored:
            write_json(file, cleaned)
