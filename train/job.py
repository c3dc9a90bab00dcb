"""The training stage: prepare the data if need be, then train, resume, or keep what is finished."""

from contextlib import nullcontext
from typing import Any

from drafthead.configs.loader import save_recipe
from drafthead.data.plan import DataPlan
from drafthead.data.prepare import PreparedData, prepare_data
from drafthead.layout import RunFolder
from drafthead.models.device import process
from drafthead.models.trained import CONFIG, Record, TrainedDrafter, Training, read_record
from drafthead.progress import SILENT, Progress
from drafthead.staleness import dotted, overwrite_refused
from drafthead.train.checkpoints import Checkpoints, Position
from drafthead.train.loop import Trainer
from drafthead.train.tracking import Tracking

# These change how the work is done or watched, so they may differ when a run resumes.
ADJUSTABLE = {"micro_batch_tokens", "precision", "save_every", "log_every"}


def train(
    plan: DataPlan, force: bool = False, progress: Progress = SILENT, tracking: Tracking | None = None
) -> TrainedDrafter:
    """Train into the recipe's output folder. `force` allows replacing what other settings trained there."""
    recipe, run = plan.recipe, RunFolder(plan.recipe.output)
    settings = {
        **plan.settings,
        **dotted("drafter", recipe.drafter.model_dump()),
        **dotted("train", recipe.train.model_dump(exclude=ADJUSTABLE)),
    }
    checkpoints = Checkpoints(run.checkpoints)
    finished = read_record(run.drafter / CONFIG).training.settings if run.drafter.exists() else None
    begun = checkpoints.manifest().get("settings")
    for stored in [finished] if finished == settings else [finished, begun if checkpoints.saved() else None]:
        if stored not in (None, settings) and not force:
            raise overwrite_refused(run.root, stored or {}, settings)
    with nullcontext(tracking) if tracking else Tracking(recipe) as tracking:
        data = prepare_data(plan, force, progress)
        if skipped := data.counts.skipped:
            progress.note("Skipped: " + "; ".join(f"{count} {reason}" for reason, count in skipped.items()) + ".")
        if process().is_main_process:
            save_recipe(recipe, run.recipe)
            if settings not in (finished, begun):
                checkpoints.begin(settings)
        process().wait_for_everyone()
        if finished == settings:
            progress.note(f"Keeping the finished drafter in {run.drafter}.")
        else:
            trainer = Trainer(recipe, data, checkpoints, tracking)
            record = _record(plan, data, checkpoints.manifest(), trainer.run(progress))
            if process().is_main_process:
                TrainedDrafter(trainer.drafter, record).save(run.drafter)
                tracking.log_drafter(record.training.id, run.drafter)
            process().wait_for_everyone()
    return TrainedDrafter.load(run.drafter)


def _record(plan: DataPlan, data: PreparedData, manifest: dict[str, Any], position: Position) -> Record:
    return Record(
        target=plan.target.identity,
        target_dtype=plan.recipe.target.dtype,
        chat_template=plan.chat.template if plan.recipe.target.chat_template else None,
        generation=plan.recipe.generation,
        training=Training(
            id=manifest["id"],
            settings=manifest["settings"],
            steps=position.step,
            best_step=position.best_step,
            supervised_tokens=data.counts.supervised_tokens,
            validation_acceptance_length=position.best_acceptance_length,
        ),
    )
