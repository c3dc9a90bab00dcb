"""The training stage: prepare the data if need be, then train, resume, or keep what is finished."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from drafthead.configs.loader import save_recipe
from drafthead.configs.schema import DRIFT_LIMITS
from drafthead.data.plan import DataPlan
from drafthead.data.prepare import prepare_data
from drafthead.data.sources import source_name
from drafthead.errors import InputError
from drafthead.layout import RunFolder
from drafthead.lock import locked
from drafthead.models import ranks
from drafthead.models.adapter import Adapter
from drafthead.models.device import if_out_of_memory
from drafthead.models.repository import Repository
from drafthead.models.trained import CONFIG, Record, TrainedDrafter, Training, finished_settings, read_record
from drafthead.progress import SILENT, Progress
from drafthead.staleness import KEEP_OR_FORCE, dotted, overwrite_refused, set_training_aside
from drafthead.train.checkpoints import Checkpoints, Position
from drafthead.train.loop import Trainer
from drafthead.train.residence import arrange_target, require_placeable
from drafthead.train.tracking import Tracking

# These change how the work is done or watched, so they may differ when a run resumes.
ADJUSTABLE: dict[str, Any] = dict.fromkeys(["micro_batch_tokens", "precision", "save_every", "log_every"], True)
ADJUSTABLE |= dict.fromkeys(["fsdp", "compile", "activation_checkpointing", "keep_checkpoints"], True)
ADJUSTABLE["joint"] = DRIFT_LIMITS
LESS_MEMORY = (
    "Lower train.micro_batch_tokens, or set train.activation_checkpointing=true, data.features=cached or, "
    "on several ranks, train.fsdp=true; `drafthead plan` shows what each saves."
)


def train(
    plan: DataPlan, force: bool = False, progress: Progress = SILENT, tracking: Tracking | None = None
) -> TrainedDrafter:
    """Train into the recipe's output folder. `force` allows replacing what other settings trained there."""
    with locked(plan.recipe.output):
        return _train(plan, force, progress, tracking)


def _train(plan: DataPlan, force: bool, progress: Progress, tracking: Tracking | None) -> TrainedDrafter:
    recipe, run = plan.recipe.with_method_defaults(), RunFolder(plan.recipe.output)
    settings = {
        **plan.settings,
        **dotted("drafter", recipe.drafter.model_dump()),
        **dotted("train", recipe.train.model_dump(exclude=ADJUSTABLE)),
        "drafter.init": plan.start and plan.start.fingerprint,  # its weights, wherever they lie
    }
    require_placeable(plan, cached=recipe.data.features != "live")  # before days of writing replies
    checkpoints = Checkpoints(run.checkpoints)
    finished, begun = finished_settings(run.drafter), checkpoints.manifest().get("settings")
    if not force and finished != settings:
        if stored := finished or (begun if checkpoints.saved() and begun != settings else None):
            raise overwrite_refused(run.root, stored, settings)
        if checkpoints.saved() and begun is None:
            raise InputError(f"{run.checkpoints} holds checkpoints of an unknown training", KEEP_OR_FORCE)
    with nullcontext(tracking) if tracking else Tracking(recipe) as tracking:
        data = prepare_data(plan, force, progress)
        if data.counts.skipped:
            progress.note(f"Skipped: {data.counts.left_out}.")
        if ranks.is_first():
            save_recipe(plan.recipe, run.recipe)
            if finished != settings and (finished or begun != settings):
                set_training_aside(run)
                checkpoints.begin(settings)
        ranks.wait()
        if finished == settings:
            progress.note(f"Keeping the finished drafter in {run.drafter}.")
            stored_record = read_record(run.drafter / CONFIG)
            # The settings hold the target's fingerprint, so only its place can differ.
            record = _with_limits(stored_record.model_copy(update={"target": plan.target.ends.identity}), plan)
            unsaved = replace(TrainedDrafter.load(run.drafter), record=record) if record != stored_record else None
        else:
            with if_out_of_memory("placing the target", "Use more ranks, or set data.features=cached."):
                arrange_target(plan, data.train.cached, progress)
            with if_out_of_memory("training", LESS_MEMORY), Trainer(plan, data, checkpoints, tracking) as trainer:
                position, adapter = trainer.run(progress), trainer.source.adapter()
            if plan.target.is_sharded:
                plan.target.release()
            record = _with_limits(_record(plan, trainer, position, adapter), plan)
            unsaved = TrainedDrafter(trainer.drafter, record, adapter)
        ranks.wait()
        if ranks.is_first():
            if unsaved:
                unsaved.save(run.drafter)
            assert record.training is not None
            tracking.log_drafter(record.training.id, run.drafter)
        ranks.wait()
    return TrainedDrafter.load(run.drafter)


def _record(plan: DataPlan, trainer: Trainer, position: Position, adapter: Adapter | None) -> Record:
    manifest, init = trainer.checkpoints.manifest(), plan.recipe.drafter.init
    return Record(
        target=plan.target.ends.identity,
        target_dtype=plan.recipe.target.dtype,
        target_quantization=plan.recipe.target.quantization,
        adapter=adapter.fingerprint if adapter else None,
        chat_template=plan.chat.template if plan.recipe.target.chat_template else None,
        generation=plan.recipe.generation,
        training=Training(
            id=manifest["id"],
            settings=manifest["settings"],
            sources=[source_name(source) for source in plan.recipe.data.sources],
            steps=position.step,
            best_step=position.best_step,
            supervised_tokens=trainer.supervised_tokens(position.best_step),
            longest_sample=max(trainer.lengths),
            validation_acceptance_length=position.best_acceptance_length,
            drift=position.best_drift,
            init=Repository.at(init).public_name if init else None,
        ),
    )


def _with_limits(record: Record, plan: DataPlan) -> Record:
    """The drift is judged by the recipe's present limits."""
    training, joint = record.training, plan.recipe.train.joint
    if not (training and training.drift and joint):
        return record
    drift = training.drift.model_copy(update=joint.model_dump(include=DRIFT_LIMITS))
    return record.model_copy(update={"training": training.model_copy(update={"drift": drift})})
