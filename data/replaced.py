"""`replaced/`, where a run puts what is in its way. Nothing that lies there is ever deleted or overwritten."""

import shutil
from contextlib import suppress
from pathlib import Path

from drafthead.configs.loader import is_saved_recipe
from drafthead.data.shards import DataFolder, Settings, is_cache
from drafthead.files import digest
from drafthead.run_dir import RunFolder


def set_training_aside(run: RunFolder) -> None:
    """Move all that a training left, so that none of it passes for the next one's.

    The latest finished training lies directly in `replaced`. Every other gets a numbered folder there.
    """
    numbered_folder = _first_free_path(run.replaced, prefix="training-")
    if run.drafter.exists():
        _move_training(RunFolder(run.replaced), numbered_folder)
        _move_training(run, run.replaced)
    else:
        _move_training(run, numbered_folder)


def set_results_aside(run: RunFolder) -> RunFolder:
    """Move the drafter of a training that goes on, with its evaluation and exports, and return where they now lie.

    This must come before the run saves its new recipe.
    """
    earlier = RunFolder(_first_free_path(run.replaced, prefix="training-"))
    earlier.root.mkdir(parents=True)
    data = DataFolder(run.data)
    for path in (run.recipe, run.metrics, data.held_out, data.validation):  # what `eval` and `export` read of a run
        if path.exists():
            copy = earlier.root / path.relative_to(run.root)
            copy.parent.mkdir(exist_ok=True)
            shutil.copy(path, copy)
    for path in (run.export, run.eval, run.drafter):  # the drafter last, as it marks the training as finished
        if _is_taken(path):
            shutil.move(path, earlier.root / path.name)
    return earlier


def keep_users_recipe(run: RunFolder) -> None:
    """Copy a recipe that the user has put in the place of the saved one, which is about to be written there."""
    if not run.recipe.is_file() or is_saved_recipe(run.recipe):
        return
    content = run.recipe.read_bytes()
    if any(copy.read_bytes() == content for copy in run.replaced.glob("recipe-*.yaml")):
        return
    run.replaced.mkdir(exist_ok=True)
    shutil.copy(run.recipe, _first_free_path(run.replaced, prefix="recipe-", suffix=".yaml"))


def set_data_aside(run: RunFolder, settings: Settings) -> None:
    """Move the data that was made with these settings, as its replies may have taken days. Its cache is deleted."""
    folder = replaced_data_dir(run, settings)
    for path in DataFolder(run.data).files():
        if is_cache(path):
            path.unlink()
            continue
        folder.mkdir(parents=True, exist_ok=True)
        destination = folder / path.name
        if _is_taken(destination):
            destination = _first_free_path(folder, prefix=f"{path.name}.")
        shutil.move(path, destination)


def bring_data_back(run: RunFolder, settings: Settings) -> None:
    """Bring back the data that was once made with these settings, if there is any."""
    folder = replaced_data_dir(run, settings)
    for path in DataFolder(folder).files():
        destination = run.data / path.name
        if not _is_taken(destination):
            shutil.move(path, destination)
    with suppress(OSError):  # the folder is not there, or it holds other files too
        folder.rmdir()


def replaced_data_dir(run: RunFolder, settings: Settings) -> Path:
    """Return the folder to which data with these settings is set aside."""
    return run.replaced / f"data-{digest(settings)}"


def _move_training(run: RunFolder, destination: Path) -> None:
    for path in (run.drafter, run.checkpoints, run.metrics, run.eval, run.export):
        if _is_taken(path):
            destination.mkdir(parents=True, exist_ok=True)
            shutil.move(path, destination / path.name)


def _first_free_path(folder: Path, prefix: str, suffix: str = "") -> Path:
    """Return the free path in the folder that has the lowest number, from 1, between this prefix and suffix."""
    number = 1
    while _is_taken(path := folder / f"{prefix}{number}{suffix}"):
        number += 1
    return path


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()  # a broken link does not "exist"
