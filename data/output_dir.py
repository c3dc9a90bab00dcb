"""Make the output folder this run's own, without losing anything that is in it."""

from pathlib import Path

from drafthead.configs.loader import is_saved_recipe, save_recipe
from drafthead.configs.sections.data import SourceSettings
from drafthead.damage import MANIFEST_COPY
from drafthead.data.context import RunContext
from drafthead.data.hidden_states.cache_check import drop_damaged_cache
from drafthead.data.reader.paths import source_files
from drafthead.data.replaced import bring_data_back, keep_users_recipe, set_data_aside, set_training_aside
from drafthead.data.shards import DataFolder, Settings, is_cache
from drafthead.errors import InputError
from drafthead.files import read_text, read_versioned, remove, write_text
from drafthead.models import ranks
from drafthead.models.drafters.checkpoint import finished_settings
from drafthead.progress import Progress
from drafthead.run_dir import TRAINING_RECORD, RunFolder

KEEP_OR_FORCE = "Pass output=ANOTHER_FOLDER to leave them, or --force to move them to `replaced` and train anew."


def claim_folder(plan: RunContext, force: bool, progress: Progress) -> DataFolder:
    """Set aside data that was made otherwise. If something was trained on it, that takes `force`."""
    run = RunFolder(plan.recipe.output)
    folder = DataFolder(run.data)
    stored, trained = folder.settings(), trained_with(run)
    if stored is None:
        _refuse_foreign_files(run, folder)
    # The training's own record counts, as its data may have been deleted. Its other keys are not this stage's.
    outdated = must_replace(run, trained, (trained or {}) | plan.settings, force)
    stale = folder.files() if stored != plan.settings else []
    named = [*plan.recipe.data.sources, *(SourceSettings(path=path) for path in [plan.recipe.eval.prompts] if path)]
    for name in {path.resolve() for source in named for path in source_files(source)} & set(map(Path.resolve, stale)):
        raise InputError(f"{name} belongs to the data that this run would replace", "Copy it elsewhere first.")
    ranks.wait()
    if ranks.is_first():
        keep_users_recipe(run)
        if outdated:
            set_training_aside(run)
        if outdated or trained is None:  # otherwise it still describes the drafter
            save_recipe(plan.recipe, run.recipe)
        if stored and stale:
            progress.note(f"Preparing the data anew, for another {_changed_keys(stored, plan.settings)}.")
        _exchange(run, folder, stored, plan.settings)
        drop_damaged_cache(folder, progress)
        if plan.target.distrusts_cache():
            for path in filter(is_cache, folder.files()):
                remove(path)
    ranks.wait()
    return folder


def trained_with(run: RunFolder) -> Settings | None:
    """Those of the drafter, or else of the checkpoints. None if there is neither, and empty if they are unknown."""
    if finished := finished_settings(run.drafter):
        return finished
    if not any(run.checkpoints.glob("step-*")):
        return None
    record = run.checkpoints / TRAINING_RECORD
    return read_versioned(record).get("settings", {}) if record.exists() else {}


def must_replace(run: RunFolder, trained: Settings | None, wanted: Settings, force: bool) -> bool:
    """Whether what was trained is in the way of these settings. Without `force`, that is refused."""
    if trained is None or not (changed := _changed_keys(trained, wanted)):
        return False
    if force:
        return True
    if not trained:
        raise InputError(f"{run.checkpoints} holds checkpoints of an unknown training", KEEP_OR_FORCE)
    raise InputError(f"{run.root} holds a drafter or checkpoints that were made with another {changed}", KEEP_OR_FORCE)


def _changed_keys(stored: Settings, wanted: Settings) -> str:
    return ", ".join(sorted(key for key in {*stored, *wanted} if stored.get(key) != wanted.get(key)))


def _exchange(run: RunFolder, folder: DataFolder, stored: Settings | None, wanted: Settings) -> None:
    """Set aside the data of other settings, and bring back any that was made with the wanted ones."""
    for path in folder.leftovers():
        remove(path)
    if stored != wanted:
        if stored:
            set_data_aside(run, stored)
        folder.begin(wanted)
    # Nothing else says what the replies were made from, and they are of no use without that.
    write_text(folder.root / MANIFEST_COPY, read_text(folder.manifest))
    bring_data_back(run, wanted)


def _refuse_foreign_files(run: RunFolder, folder: DataFolder) -> None:
    """The saved recipe is written first, so a folder without one is not a run."""
    foreign = folder.files() if is_saved_recipe(run.recipe) else [path for path in run.parts() if _holds_any(path)]
    if foreign and (copy := folder.root / MANIFEST_COPY).exists() and foreign == folder.files():
        raise InputError(f"{folder.manifest} is missing", f"Copy {copy} to that name, and run again.")
    if foreign:
        raise InputError(
            f"The run would overwrite {foreign[0]}, which drafthead did not write or cannot account for",
            "Pass output=ANOTHER_FOLDER, or move it away.",
        )


def _holds_any(path: Path) -> bool:
    return path.is_file() or any(path.glob("[!.]*"))
