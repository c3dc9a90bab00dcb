"""`drafthead run`: data, train, eval and export, each skipped while its result is current."""

import gc
from dataclasses import dataclass, replace

import torch

from drafthead.configs.loader import read_recipe
from drafthead.configs.schema import EvalSettings, Recipe
from drafthead.data.conversation import Conversation
from drafthead.data.plan import DataPlan
from drafthead.data.reader import EVALUATION_PROMPTS, read_conversations
from drafthead.data.store import DataFolder
from drafthead.eval.evaluation import Evaluation, evaluate
from drafthead.export.exporter import Export, export_drafter, kept_export
from drafthead.export.manifest import Measurement
from drafthead.files import digest
from drafthead.layout import RunFolder
from drafthead.models.device import process
from drafthead.models.trained import TrainedDrafter
from drafthead.progress import SILENT, Progress
from drafthead.train.job import train
from drafthead.train.tracking import Tracking
from drafthead.train.warm_start import plan_run


@dataclass(frozen=True)
class RunResult:
    drafter: TrainedDrafter
    evaluation: Evaluation
    exports: list[Export]  # empty on all ranks but the first, and if the target has drifted

    @property
    def drifted(self) -> bool:
        return self.drafter.drift is not None and not self.drafter.drift.within_limit


def run(recipe: Recipe, force: bool = False, progress: Progress = SILENT) -> RunResult:
    plan, folder = plan_run(recipe), RunFolder(recipe.output)
    with Tracking(plan.recipe) as tracking:
        drafter = train(plan, force, progress, tracking)
        evaluation = _evaluate(plan, drafter, tracking, progress)
    settings, measured = plan.recipe.export, Measurement.model_validate(evaluation.model_dump())
    del plan  # the export of a merged target loads it anew
    gc.collect()
    result = RunResult(drafter, evaluation, [])
    engines = dict.fromkeys(settings.engines) if process().is_main_process and not result.drifted else ()
    exports = [
        kept_export(drafter, engine, folder.export / engine, settings, measured)
        or export_drafter(drafter, engine, folder.export / engine, settings=settings, measured=measured)
        for engine in engines
    ]
    return replace(result, exports=exports)


def recipe_of(folder: RunFolder) -> Recipe | None:
    return read_recipe(folder.recipe) if folder.recipe.exists() else None


def evaluation_prompts(settings: EvalSettings, folder: RunFolder, progress: Progress) -> tuple[str, list[Conversation]]:
    """A name and its prompts: the settings' file; else those held out of the run's sources; else the shipped set."""
    data = DataFolder(folder.data)
    path = settings.prompts or (str(data.held_out) if data.held_out.exists() else None)
    prompts = read_conversations(path or EVALUATION_PROMPTS)[: settings.limit]
    trained = {key for shard in data.shards("train") for key in shard.prompt_keys()}
    if seen := sum(prompt.key in trained for prompt in prompts):
        progress.note(f"{seen} of these {len(prompts)} prompts were trained on, so the result is too good.")
    return path or "shipped", prompts


def _evaluate(plan: DataPlan, drafter: TrainedDrafter, tracking: Tracking, progress: Progress) -> Evaluation:
    settings, folder, training_id = (plan.recipe.eval, RunFolder(plan.recipe.output), drafter.training.id)
    name, prompts = evaluation_prompts(settings, folder, progress)
    key = digest([training_id, settings.max_new_tokens, [(prompt.opening, prompt.task) for prompt in prompts]])
    if (stored := Evaluation.load(folder.eval)) and stored.key == key:
        if stored.drift != drafter.drift and process().is_main_process:  # its limits have been changed
            (stored := stored.model_copy(update={"drift": drafter.drift})).save(folder.eval)
        return stored
    inexact = plan.target.device.type == "cpu" and plan.target.model.dtype != torch.float32
    target = drafter.load_target(plan.target.identity.model) if inexact else plan.target
    if drafter.adapter and not target.adapter:
        target = target.adapted(drafter.adapter)
    evaluation = evaluate(
        drafter, target, prompts, max_new_tokens=settings.max_new_tokens, prompt_set=name, progress=progress
    )
    evaluation = evaluation.model_copy(update={"key": key})
    if process().is_main_process:
        evaluation.save(folder.eval)
        tracking.log_evaluation(training_id, evaluation)
    return evaluation
