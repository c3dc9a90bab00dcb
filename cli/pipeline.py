"""`drafthead run`: data, train, eval and export, each skipped while its result is current."""

import gc
from dataclasses import dataclass, replace

import torch

from drafthead.cli.evaluating import Contest, measurement, save
from drafthead.configs.schema import Recipe
from drafthead.data.plan import DataPlan
from drafthead.eval import report
from drafthead.eval.evaluation import Options
from drafthead.eval.result import Evaluation
from drafthead.export.exporter import Export, export_drafter, kept_export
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
    settings, measured = plan.recipe.export, measurement(evaluation)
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


def _evaluate(plan: DataPlan, drafter: TrainedDrafter, tracking: Tracking, progress: Progress) -> Evaluation:
    settings, folder, name = plan.recipe.eval, RunFolder(plan.recipe.output), plan.recipe.output
    contest = Contest.of({name: drafter}, settings, Options(), progress)
    prompts = [(prompt.messages, prompt.task, prompt.style) for prompt in contest.prompts]
    drift = drafter.drift and drafter.drift.model_dump()  # its limits may change
    key = digest([drafter.training.id, settings.model_dump(exclude={"prompts", "limit"}), prompts, drift])
    stored = Evaluation.load(folder.eval, drafter.fingerprint)
    if stored and stored.key == key and (folder.eval / report.FILE_NAME).exists():
        return stored
    inexact = plan.target.device.type == "cpu" and plan.target.model.dtype != torch.float32
    target = drafter.load_target(plan.target.identity.model) if inexact else plan.target
    if drafter.adapter and not target.adapter:
        target = target.adapted(drafter.adapter)
    evaluation = contest.hold(target, folder.eval, progress)[name].model_copy(update={"key": key})
    save({name: evaluation}, folder.eval)
    if process().is_main_process:
        tracking.log_evaluation(drafter.training.id, evaluation)
    return evaluation
