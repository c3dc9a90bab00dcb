"""A W&B artifact in the place of a drafter's folder, named as `wandb:ENTITY/PROJECT/NAME:ALIAS`."""

import os
import re
from pathlib import Path

from filelock import FileLock

from drafthead.configs.recipe_yaml import redacted
from drafthead.configs.wandb_mode import require_online
from drafthead.errors import InputError, first_line
from drafthead.files import user_path

PREFIX = "wandb:"
_QUALIFIED_NAME = re.compile(r"([\w-][\w.-]*)/([^/:.][^/:]*)/([\w.-]+):([^/:]+)")


def is_reference(place: str | Path) -> bool:
    """Return whether a drafter is named as a W&B artifact, and not as a folder or a Hub id."""
    return str(place).startswith(PREFIX) and not user_path(place).exists()


def downloaded(place: str | Path) -> str:
    """Return the folder of the artifact that `place` names, after downloading what it lacks. Any other place stays."""
    if not is_reference(place):
        return str(place)
    name = str(place).removeprefix(PREFIX)
    if not _QUALIFIED_NAME.fullmatch(name):
        raise InputError(
            f"`{redacted(str(place))}` does not name a W&B artifact",
            f"Write {PREFIX}ENTITY/PROJECT/NAME:ALIAS, where the alias may be `latest` or a version such as `v0`.",
        )
    require_online(f"Opening {place}", other_cure="name a folder that holds the artifact's files")
    import wandb

    try:
        artifact = wandb.Api().artifact(name)
        collection = artifact.name.partition(":")[0]
        folder = _download_root() / artifact.entity / artifact.project / f"{collection}:{artifact.version}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):  # every rank asks, and so may other runs
            artifact.download(str(folder), skip_cache=True)
    except Exception as error:  # W&B, its service and its HTTP client each raise types of their own.
        raise InputError(
            f"W&B did not give the artifact {name} ({first_line(error)})",
            "Check its name, your connection, and that your login may read its project.",
        ) from None
    return str(folder)


def artifact_in(folder: Path) -> str | None:
    """Return the name and version of the artifact that was downloaded to this folder, or None for any other folder."""
    if not folder.is_relative_to(_download_root()):
        return None
    name = folder.relative_to(_download_root()).as_posix()
    return name if _QUALIFIED_NAME.fullmatch(name) else None


def _download_root() -> Path:
    """Return the folder for all downloads. W&B's own default would litter the working folder."""
    from wandb import env

    parent = os.environ.get(env.ARTIFACT_DIR) or env.get_cache_dir()
    return user_path(parent).resolve() / "drafthead"
