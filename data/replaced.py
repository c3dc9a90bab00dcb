"""`replaced/`, where a run puts what is in its way. Nothing that lies there is ever deleted or overwritten."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from drafthead.configs.loader import is_saved_recipe
from drafthead.data.shards import DataFolder, is_cache
from drafthead.files import digest
from drafthead.run_dir import RunFolder


def set_training_aside(run: RunFolder) -> None:
    """Move all that a training left, so that none of it passes for the next one's.

    The latest finished training lies directly in `replaced`. Every other gets a numbered folder there.
    """
    if run.drafter.exists():
        _move_training(RunFolder(run.replaced), _unused(run.replaced, "training-{}"))
        _move_training(run, run.replaced)
    else:
        _move_training(run, _unused(run.replaced, "training-{}"))


def keep_users_recipe(run: RunFolder) -> None:
    """Copy a recipe that the user has put in the place of the saved one, which is about to be written there."""
    if not run.recipe.is_file() or is_saved_recipe(run.recipe):
        return
    if all(kept.read_bytes() != run.recipe.read_bytes() for kept in run.replaced.glob("recipe-*.yaml")):
        run.replaced.mkdir(exist_ok=True)
        shutil.copy(run.recipe, _unused(run.replaced, "recipe-{}.yaml"))


def set_data_aside(run: RunFolder, settings: dict[str, Any]) -> None:
    """Move the data that was made with these settings, as its replies may have taken days. Its cache is deleted."""
    aside = place_of_data(run, settings)
    for path in DataFolder(run.data).files():
        if is_cache(path):
            path.unlink()
            continue
        aside.mkdir(parents=True, exist_ok=True)
        place = aside / path.name
        shutil.move(path, _unused(aside, f"{path.name}.{{}}") if _is_taken(place) else place)


def bring_data_back(run: RunFolder, settings: dict[str, Any]) -> None:
    """Bring back the data that was once made with these settings, if there is any."""
    aside = place_of_data(run, settings)
    for path in DataFolder(aside).files():
        if not _is_taken(run.data / path.name):
            shutil.move(path, run.data / path.name)
    with suppress(OSError):  # it is not there, or it holds other files too
        aside.rmdir()


def place_of_data(run: RunFolder, settings: dict[str, Any]) -> Path:
    """Return the folder to which data with these settings is set aside."""
    return run.replaced / f"data-{digest(settings)}"


def _move_training(run: RunFolder, folder: Path) -> None:
    for path in (run.drafter, run.checkpoints, run.metrics, run.eval, run.export):
        if _is_taken(path):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.move(path, folder / path.name)


def _unused(folder: Path, pattern: str) -> Path:
    """Return the first free path of this pattern, with numbers from 1."""
    paths = (folder / pattern.format(number) for number in count(1))
    return next(path for path in paths if not _is_taken(path))


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()
