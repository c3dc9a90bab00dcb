"""The training stage: prepare the data if need be, then train, resume, or keep what is finished."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from drafthead.configs.loader import save_recipe
from drafthead.configs.sections.train import DRIFT_LIMITS
from drafthead.data.context import RunContext
from drafthead.data.output_dir import must_replace, trained_with
from drafthead.data.prepare import PreparedData, prepare_data
from drafthead.data.reader.paths import source_name
from drafthead.data.replaced import set_training_aside
from drafthead.data.shards import Settings
from drafthead.data.splits.selection import dotted
from drafthead.models import ranks
from drafthead.models.device import if_out_of_memory
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter, Training, finished_settings
from drafthead.models.files.hub import Repository
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import RunFolder, locked
from drafthead.train.checkpoints import Checkpoints
from drafthead.train.initialize import check_coverage
from drafthead.train.parallelize import arrange_target, require_placeable
from drafthead.train.tracking import Tracking
from drafthead.train.trainer import Trainer

# These change how the work is done or watched, so they may differ when a run resumes.
ADJUSTABLE: dict[str, Any] = dict.fromkeys(["micro_batch_tokens", "precision", "compile", "fsdp"], True)
ADJUSTABLE |= dict.fromkeys(["activation_checkpointing", "save_every", "keep_checkpoints", "log_every"], True)
ADJUSTABLE["joint"] = DRIFT_LIMITS
LESS_MEMORY = (
    "Lower train.micro_batch_tokens, or set train.activation_checkpointing=true, data.features=cached or, "
    "on several ranks, train.fsdp=true; `drafthead plan` shows what each saves."
)


def train(
    plan: RunContext, force: bool = False, progress: Progress = SILENT, tracking: Tracking | None = None
) -> TrainedDrafter:
    """Train into the recipe's output folder. `force` allows replacing what other settings trained there."""
    run, settings = RunFolder(plan.recipe.output), _settings(plan)
    require_placeable(plan, cached=plan.recipe.data.features != "live")  # before days of writing replies
    with locked(plan.recipe.output), nullcontext(tracking) if tracking else Tracking(plan.recipe) as tracking:
        checkpoints, trained = Checkpoints(run.checkpoints), trained_with(run)
        outdated = must_replace(run, trained, settings, force)
        finished = not outdated and finished_settings(run.drafter) is not None
        anew = outdated or (trained is None and checkpoints.manifest().get("settings") != settings)
        data = prepare_data(plan, force, progress)
        if data.counts.skipped:
            progress.note(f"Skipped: {data.counts.left_out}.")
        if outdated or trained is None:
            check_coverage(plan, data.train, progress)
        if ranks.is_first():
            save_recipe(plan.recipe, run.recipe)
            if anew:
                set_training_aside(run)
                checkpoints.begin(settings)
        ranks.wait()
        if finished:
            progress.note(f"Keeping the finished drafter in {run.drafter}.")
        drafter = TrainedDrafter.load(run.drafter) if finished else _fit(plan, data, checkpoints, tracking, progress)
        record = _up_to_date(drafter.record, plan)
        ranks.wait()
        if ranks.is_first():
            if not finished or record != drafter.record:
                replace(drafter, record=record).save(run.drafter, None if finished else data.history.as_json())
            tracking.log_drafter(drafter.training.id, run.drafter)
        ranks.wait()
    return TrainedDrafter.load(run.drafter)


def _settings(plan: RunContext) -> Settings:
    recipe = plan.recipe.with_method_defaults()
    return {
        **plan.settings,
        **dotted("drafter", recipe.drafter.model_dump()),
        **dotted("train", recipe.train.model_dump(exclude=ADJUSTABLE)),
        "drafter.init": plan.start and plan.start.fingerprint,  # its weights, wherever they lie
    }


def _fit(
    plan: RunContext, data: PreparedData, checkpoints: Checkpoints, tracking: Tracking, progress: Progress
) -> TrainedDrafter:
    with if_out_of_memory("placing the target", "Use more ranks, or set data.features=cached."):
        arrange_target(plan, data.train.cached, progress)
    with if_out_of_memory("training", LESS_MEMORY), Trainer(plan, data, checkpoints, tracking) as trainer:
        position, adapter = trainer.run(progress), trainer.source.adapter()
    if plan.target.is_sharded:
        plan.target.release()
    manifest, init = checkpoints.manifest(), plan.recipe.drafter.init
    record = Record(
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
            written_tokens=data.counts.written_tokens,
            logged_tokens=data.counts.logged_tokens,
            longest_sample=max(trainer.lengths),
            validation_acceptance_length=position.best_acceptance_length,
            drift=position.best_drift,
            init=Repository.at(init).public_name if init else None,
        ),
    )
    return TrainedDrafter(trainer.drafter, record, adapter)


def _up_to_date(record: Record, plan: RunContext) -> Record:
    """The target may have moved, and the drift is judged by the recipe's present limits."""
    record = record.model_copy(update={"target": plan.target.ends.identity})
    training, joint = record.training, plan.recipe.train.joint
    if not (training and training.drift and joint):
        return record
    drift = training.drift.model_copy(update=joint.model_dump(include=DRIFT_LIMITS))
    return record.model_copy(update={"training": training.model_copy(update={"drift": drift})})
