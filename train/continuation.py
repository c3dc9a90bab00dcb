"""Make a training longer. It goes on from its latest checkpoint, and the drafter that it had finished is kept."""

import shutil
from collections.abc import Sequence

from drafthead.configs.sections.train import TrainSettings
from drafthead.data.output_dir import KEEP_OR_FORCE
from drafthead.data.replaced import set_results_aside
from drafthead.data.shards import Settings
from drafthead.errors import InputError
from drafthead.eval import references
from drafthead.progress import Progress
from drafthead.run_dir import RunFolder
from drafthead.train.checkpoints import Checkpoints
from drafthead.train.sampler import plan_steps
from drafthead.train.schedule import Extension, Schedule

EPOCHS = "train.epochs"
MAX_STEPS = "train.max_steps"


def may_be_longer(stored: Settings, wanted: Settings) -> bool:
    """Return whether only the training's length differs, and may have grown. Steps and epochs compare only on data."""
    changed_keys = {key for key in {*stored, *wanted} if stored.get(key) != wanted.get(key)}
    if not changed_keys or not changed_keys <= {EPOCHS, MAX_STEPS}:
        return False
    if bool(stored[MAX_STEPS]) != bool(wanted[MAX_STEPS]):
        return True
    key = MAX_STEPS if wanted[MAX_STEPS] else EPOCHS
    return bool(wanted[key] > stored[key])


def require_checkpoint(run: RunFolder, checkpoints: Checkpoints) -> None:
    """Refuse to lengthen a training whose optimizer is gone."""
    if not (checkpoints.saved() and checkpoints.manifest()):
        raise InputError(
            f"The training in {run.root} cannot go on, as its checkpoints are gone",
            f"To start from its weights, pass drafter.init={run.root} output=ANOTHER_FOLDER. Or train anew: --force.",
        )


def extension_for(
    run: RunFolder, checkpoints: Checkpoints, settings: TrainSettings, lengths: Sequence[int]
) -> Extension:
    """Return the point from which the training goes on with these settings. Refuse them if they add no step."""
    stored = checkpoints.manifest()["settings"]
    stored_steps = len(plan_steps(lengths, settings.changed(epochs=stored[EPOCHS], max_steps=stored[MAX_STEPS])))
    wanted_steps = len(plan_steps(lengths, settings))
    if wanted_steps <= stored_steps:
        raise InputError(
            f"{run.root} holds a training of {stored_steps} steps, and train.epochs and train.max_steps now give "
            f"{wanted_steps}",
            f"Only more steps continue it. {KEEP_OR_FORCE}",
        )
    step = checkpoints.latest_position().step
    return Extension(step, Schedule(settings, stored_steps, checkpoints.extensions()).fraction_done(step))


def extend(run: RunFolder, checkpoints: Checkpoints, settings: Settings, at: Extension, progress: Progress) -> None:
    """Give the training its new settings, having set aside what it had finished. A kill in between loses nothing."""
    if run.drafter.exists():
        earlier = set_results_aside(run)
        progress.note(f"The earlier drafter is kept in {earlier.root}.")
        if (replies := earlier.eval / references.FILE_NAME).is_file():  # the next evaluation needs the same
            run.eval.mkdir()
            shutil.copy(replies, run.eval)
    checkpoints.extend(settings, at)
