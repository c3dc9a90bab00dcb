"""Make the output folder ready for this run, without losing anything that is in it.

Data that was made with other settings moves to `replaced/`. So does a training, but only with `force`. Files that
drafthead did not write stop the run.
"""

from datetime import datetime
from pathlib import Path

from drafthead.configs.loader import is_saved_recipe, save_recipe
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.data import SourceSettings
from drafthead.damage import MANIFEST_COPY
from drafthead.data.context import RunContext
from drafthead.data.hidden_states import shared_cache
from drafthead.data.hidden_states.cache import drop_damaged_cache
from drafthead.data.origin import Origin
from drafthead.data.reader.paths import source_files
from drafthead.data.regenerate import store
from drafthead.data.regenerate.adoption import adopt_replies
from drafthead.data.replaced import bring_data_back, keep_users_recipe, set_data_aside, set_training_aside
from drafthead.data.shards import DataFolder, Settings, is_cache
from drafthead.errors import InputError
from drafthead.files import read_text, read_versioned, remove, require_writable, write_text
from drafthead.models import ranks
from drafthead.models.drafters.checkpoint import finished_settings
from drafthead.progress import Progress
from drafthead.run_dir import TRAINING_RECORD, RunFolder

KEEP_OR_FORCE = "Pass output=ANOTHER_FOLDER to leave them, or --force to move them to `replaced` and train anew."


def prepare_output_dir(context: RunContext, force: bool, progress: Progress) -> DataFolder:
    """Return the run's data folder, which then holds only data with this run's settings. All ranks must call this."""
    run = RunFolder(context.recipe.output)
    folder = DataFolder(run.data)
    stored = folder.settings()
    trained = trained_settings(run)
    if stored is None:
        _refuse_foreign_files(run, folder)
    # The training's own record counts, as its data may have been deleted. This stage compares only the keys of data.
    other_settings = {key: value for key, value in (trained or {}).items() if key not in context.settings}
    replaces_training = must_replace(run, trained, wanted=context.settings | other_settings, force=force)
    stale_files = folder.files() if stored != context.settings else []
    _refuse_replacing_inputs(context.recipe, stale_files)

    ranks.wait()  # all ranks look before the first changes anything
    if ranks.is_first():
        _keep_replies(context, folder)
        keep_users_recipe(run)
        if replaces_training:
            set_training_aside(run)
        if replaces_training or trained is None:  # otherwise the saved recipe still describes the drafter
            save_recipe(context.recipe, run.recipe)
        if stored and stale_files:
            progress.note(f"Preparing the data anew, for another {_changed_keys(stored, context.settings)}.")
        _switch_data(run, stored=stored, wanted=context.settings, day=context.day)
        context.reply_store().keep_day(context.day)
        drop_damaged_cache(folder, progress)
        # An engine's numbers are not quite those of the loaded target, and a drafter is to learn one kind.
        if context.target.distrusts_cache() or Origin.read(folder).served_cache != context.origin.served_cache:
            _drop_cache(folder)
        context.origin.write(folder)
    ranks.wait()
    return folder


def trained_settings(run: RunFolder) -> Settings | None:
    """Return the settings of the run's drafter, or else of its checkpoints.

    The result is None if the run has neither, and empty if the checkpoints have lost their record.
    """
    if settings := finished_settings(run.drafter):
        return settings
    if not any(run.checkpoints.glob("step-*")):
        return None
    record = run.checkpoints / TRAINING_RECORD
    return read_versioned(record).get("settings", {}) if record.exists() else {}


def must_replace(run: RunFolder, trained: Settings | None, wanted: Settings, force: bool) -> bool:
    """Return whether the run holds a training with other settings than the wanted ones. Without `force`, raise then."""
    if trained is None:
        return False
    changed_keys = _changed_keys(trained, wanted)
    if not changed_keys:
        return False
    if force:
        return True
    if not trained:
        raise InputError(f"{run.checkpoints} holds checkpoints of an unknown training", KEEP_OR_FORCE)
    raise InputError(
        f"{run.root} holds a drafter or checkpoints that were made with another {changed_keys}", KEEP_OR_FORCE
    )


def _changed_keys(stored: Settings, wanted: Settings) -> str:
    """Return the keys whose values differ, joined for a message."""
    keys = sorted({*stored, *wanted})
    return ", ".join(key for key in keys if stored.get(key) != wanted.get(key))


def _keep_replies(context: RunContext, folder: DataFolder) -> None:
    """Make sure that the store has the replies of the run's own data, and those of a run whose data is shared."""
    adopt_replies(context, folder)
    if context.shared_folder:
        require_writable(context.shared_folder)
        adopt_replies(context, DataFolder(context.shared_folder))
        context.reply_store().copy_other_folders()


def _switch_data(run: RunFolder, stored: Settings | None, wanted: Settings, day: datetime) -> None:
    """Set aside the data of other settings, and bring back any that was made with the wanted ones."""
    folder = DataFolder(run.data)
    for path in folder.leftovers():
        remove(path)
    if stored != wanted:
        if stored:
            set_data_aside(run, stored)
        folder.begin(wanted, day)
    # Nothing but the manifest says what the replies were made from, and they are of no use without that.
    write_text(folder.root / MANIFEST_COPY, read_text(folder.manifest))
    bring_data_back(run, wanted)


def _drop_cache(folder: DataFolder) -> None:
    for path in folder.files():
        if is_cache(path):
            remove(path)


def _refuse_replacing_inputs(recipe: Recipe, stale_files: list[Path]) -> None:
    """Refuse a recipe that reads one of the files that are about to be set aside."""
    sources = list(recipe.data.sources)
    if recipe.eval.prompts:
        sources.append(SourceSettings(path=recipe.eval.prompts))
    stale_paths = {path.resolve() for path in stale_files}
    for source in sources:
        for path in map(Path.resolve, source_files(source)):
            if path in stale_paths:
                raise InputError(f"{path} belongs to the data that this run would replace", "Copy it elsewhere first.")


def _refuse_foreign_files(run: RunFolder, folder: DataFolder) -> None:
    """Refuse an output folder that has no manifest, but has files where the run would write its own."""
    is_run = is_saved_recipe(run.recipe)  # the recipe is saved first, so a folder without it is not a run
    foreign = folder.files() if is_run else [path for path in run.parts() if _is_occupied(path)]
    if _holds_only_shared_data(run.data):
        foreign = [path for path in foreign if path != run.data]
    if not foreign:
        return
    manifest_copy = folder.root / MANIFEST_COPY
    if manifest_copy.exists() and foreign == folder.files():
        raise InputError(f"{folder.manifest} is missing", f"Copy {manifest_copy} to that name, and run again.")
    raise InputError(
        f"The run would overwrite {foreign[0]}, which drafthead did not write or cannot account for",
        "Pass output=ANOTHER_FOLDER, or move it away.",
    )


def _holds_only_shared_data(folder: Path) -> bool:
    """Return whether other runs have used this folder as their `data.folder`, and nothing else lies in it."""
    names = {path.name for path in folder.glob("[!.]*")}
    return store.stored_day(folder) is not None and names <= {store.FOLDER, shared_cache.FOLDER}


def _is_occupied(path: Path) -> bool:
    """Return whether the path is a file, or a folder that holds anything but hidden files."""
    return path.is_file() or any(path.glob("[!.]*"))
