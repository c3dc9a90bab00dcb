"""The training stage: prepare the data if need be, then train, resume, continue, or keep a drafter that is finished."""

from contextlib import nullcontext
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from pydantic import BaseModel

from drafthead.configs.loader import save_recipe
from drafthead.configs.sections.train import DRIFT_LIMITS
from drafthead.data.context import RunContext
from drafthead.data.output_dir import must_replace, trained_settings
from drafthead.data.prepare import PreparedData, prepare_data
from drafthead.data.reader.media import describe_media
from drafthead.data.replaced import set_training_aside
from drafthead.data.shards import Settings
from drafthead.data.splits.selection import with_dotted_keys
from drafthead.models import ranks
from drafthead.models.device import explaining_out_of_memory, process_state
from drafthead.models.drafters.checkpoint import CONFIG, Record, TrainedDrafter, finished_settings, read_model
from drafthead.models.drafters.registry import AnyDrafterConfig
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import RunFolder, locked
from drafthead.train import continuation
from drafthead.train.checkpoints import Checkpoints
from drafthead.train.initialize import check_coverage
from drafthead.train.parallelize import place_target, require_placeable, should_shard_drafter
from drafthead.train.record import updated_record
from drafthead.train.tracking import Tracking
from drafthead.train.trainer import Trainer

# These `train` keys change only how the work is done or watched, so they may differ when a run resumes.
ADJUSTABLE_KEYS: dict[str, Any] = {
    "micro_batch_tokens": True,
    "precision": True,
    "compile": True,
    "fsdp": True,
    "shard_drafter": True,
    "activation_checkpointing": True,
    "save_every": True,
    "keep_checkpoints": True,
    "log_every": True,
    "joint": DRIFT_LIMITS,
}
OUT_OF_MEMORY_CURE = (
    "Lower train.micro_batch_tokens, or set train.activation_checkpointing=true, data.features=cached or, "
    "on several ranks, train.fsdp=true or train.shard_drafter=true; `drafthead plan` shows what each saves."
)


class _Action(Enum):
    """What the stage does with the training that it finds in the run folder."""

    BEGIN = auto()  # there is none, or one with other settings, which is set aside
    RESTART = auto()  # it was stopped before its first checkpoint, and keeps its id
    RESUME = auto()  # it has checkpoints
    EXTEND = auto()  # it has checkpoints, and is now to be longer
    KEEP = auto()  # it is finished


class _StoredShape(BaseModel):
    """The part of a checkpoint's config that says how to build its network."""

    drafter: AnyDrafterConfig


def train(
    context: RunContext, force: bool = False, progress: Progress = SILENT, tracking: Tracking | None = None
) -> TrainedDrafter:
    """Train the recipe's drafter in its output folder, and return the drafter as it was saved there.

    `force` allows replacing a training that had other settings. Pass `tracking` to go on logging to it afterwards.
    """
    recipe = context.recipe
    require_placeable(context, runs_target=recipe.data.features == "live")  # before days of writing replies
    with locked(recipe.output), nullcontext(tracking) if tracking else Tracking(recipe) as tracking:
        _train_in_folder(context, force, progress, tracking)
    return TrainedDrafter.load(RunFolder(recipe.output).drafter)


def build_accelerator() -> Accelerator:
    """Return the `Accelerator` for a training. It only distributes the work, whatever the launcher's config says."""
    return Accelerator(
        cpu=process_state().device.type == "cpu",
        # The objective casts and compiles, as the recipe says.
        mixed_precision="no",
        dynamo_backend="no",
        # The trainer accumulates, by tokens. A plain number of steps here would give way to the launcher's.
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
    )


def _train_in_folder(context: RunContext, force: bool, progress: Progress, tracking: Tracking) -> None:
    run = RunFolder(context.recipe.output)
    checkpoints = Checkpoints(run.checkpoints)
    stored_settings = trained_settings(run)
    settings = training_settings(context, stored_settings or {})
    action = _choose_action(run, checkpoints, stored=stored_settings, wanted=settings, force=force)

    tracking.start(context, _training_id(run, checkpoints, action), is_finished=action is _Action.KEEP)
    data = prepare_data(context, force, progress)
    tracking.log_data(data)
    if data.counts.skipped:
        progress.note(f"Skipped: {data.counts.left_out}.")
    if data.counts.dropped_media:
        progress.note(describe_media(data.counts.dropped_media))
    if action in (_Action.BEGIN, _Action.RESTART):
        check_coverage(context, data.train, progress)

    extension = None
    if action is _Action.EXTEND:
        train_settings = context.recipe.with_method_defaults().train
        extension = continuation.extension_for(run, checkpoints, train_settings, data.train.lengths)
    ranks.wait()  # all ranks look before the first changes anything

    if ranks.is_first():
        if extension:
            continuation.extend(run, checkpoints, settings, extension, progress)
        save_recipe(context.recipe, run.recipe)
        if action is _Action.BEGIN:
            set_training_aside(run)
            checkpoints.begin(settings, tracking.training_id)
    ranks.wait()

    if action is _Action.KEEP:
        progress.note(f"Keeping the finished drafter in {run.drafter}.")
        drafter = TrainedDrafter.load(run.drafter)
    else:
        drafter = fit(_with_shape_of(checkpoints, context), data, checkpoints, tracking, progress)
    record = updated_record(drafter.record, context, data)
    ranks.wait()

    if ranks.is_first():
        if action is not _Action.KEEP:
            replace(drafter, record=record).save(run.drafter, data.history.as_json())
        elif record != drafter.record:
            replace(drafter, record=record).save(run.drafter)
        tracking.log_drafter(drafter)
    ranks.wait()


def _with_shape_of(checkpoints: Checkpoints, context: RunContext) -> RunContext:
    """Return the context with the drafter's shape that the checkpoints have. A later release may choose another."""
    if context.init_drafter or not checkpoints.saved():
        return context
    config_file = checkpoints.saved()[-1] / CONFIG
    if config_file.exists():
        return replace(context, drafter=read_model(_StoredShape, config_file).drafter)
    target_layer = context.target.files.config.per_layer_config[0]
    return replace(context, drafter=context.drafter.as_first_released(target_layer))


def _choose_action(
    run: RunFolder, checkpoints: Checkpoints, *, stored: Settings | None, wanted: Settings, force: bool
) -> _Action:
    """Return what to do with the run folder. `stored` is None if it has neither a drafter nor a checkpoint."""
    if stored and not force and continuation.may_be_longer(stored, wanted):
        continuation.require_checkpoint(run, checkpoints)
        return _Action.EXTEND
    if must_replace(run, stored, wanted, force):
        return _Action.BEGIN
    if stored is None:
        was_begun = checkpoints.manifest().get("settings") == wanted
        return _Action.RESTART if was_begun else _Action.BEGIN
    return _Action.RESUME if finished_settings(run.drafter) is None else _Action.KEEP


def _training_id(run: RunFolder, checkpoints: Checkpoints, action: _Action) -> str | None:
    """Return the id of the training that the stage goes on with, or None if it begins a new one."""
    if action is _Action.BEGIN:
        return None
    if action is _Action.KEEP:  # its checkpoints may have been deleted
        training = read_model(Record, run.drafter / CONFIG).training
        return training.id if training else None
    return str(checkpoints.manifest()["id"])


def training_settings(context: RunContext, stored_settings: Settings) -> Settings:
    """Return all settings that the trained weights depend on, by dotted key."""
    recipe = context.recipe.with_method_defaults()
    return {
        **context.settings,
        **with_dotted_keys("drafter", recipe.drafter.model_dump()),
        **with_dotted_keys("train", recipe.train.model_dump(exclude=ADJUSTABLE_KEYS)),
        "drafter.init": _start_fingerprint(context.init_drafter, stored_settings),  # its weights count, not its path
    }


def _start_fingerprint(start: TrainedDrafter | None, stored_settings: Settings) -> str | None:
    """Return the fingerprint of `drafter.init`. A training that the first release began keeps the one it has."""
    if start is None:
        return None
    stored = stored_settings.get("drafter.init")
    fingerprints = start.fingerprints  # this reads every weight, and today's comes first
    return stored if stored in fingerprints else fingerprints[0]


def fit(
    context: RunContext, data: PreparedData, checkpoints: Checkpoints, tracking: Tracking, progress: Progress
) -> TrainedDrafter:
    """Train to the last step, and return the best checkpoint's drafter with the record of how it was made."""
    with explaining_out_of_memory("placing the target", "Use more ranks, or set data.features=cached."):
        place_target(context, data.hidden_states.runs_target, progress)
    shards_drafter = should_shard_drafter(context, data.hidden_states.runs_target)
    if shards_drafter:
        progress.note(f"Sharding the drafter over {ranks.count()} ranks.")
    with (
        explaining_out_of_memory("training", OUT_OF_MEMORY_CURE),
        Trainer(context, data, build_accelerator(), checkpoints, tracking, shards_drafter, progress) as trainer,
    ):
        trainer.run(progress)
        drafter = trainer.result()
    if context.target.is_sharded:
        context.target.release()
    return drafter
