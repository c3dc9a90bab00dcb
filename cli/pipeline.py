"""`drafthead run`: data, train, eval and export, each skipped while its result is current."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from drafthead.cli.evaluate import EvalJob, options_for, save
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.export import Engine
from drafthead.data.context import RunContext
from drafthead.eval.report.render import REPORT, require_room
from drafthead.eval.result import Evaluation
from drafthead.export.exporter import Export, export_drafter, kept_export
from drafthead.export.provenance.measured import measurement
from drafthead.files import digest
from drafthead.models import ranks
from drafthead.models.device import free_memory, if_out_of_memory
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import RunFolder, locked
from drafthead.train.job import train
from drafthead.train.tracking import Tracking
from drafthead.train.warm_start import plan_run


@dataclass(frozen=True)
class RunResult:
    drafter: TrainedDrafter
    evaluation: Evaluation
    exports: list[Export]  # empty if the target has drifted

    @property
    def drifted(self) -> bool:
        return self.drafter.drift is not None and not self.drafter.drift.within_limit


def run(recipe: Recipe, force: bool = False, progress: Progress = SILENT) -> RunResult:
    with locked(recipe.output):
        return _run(recipe, force, progress)


def _run(recipe: Recipe, force: bool, progress: Progress) -> RunResult:
    plan, folder = plan_run(recipe), RunFolder(recipe.output)
    with Tracking(plan.recipe) as tracking:
        drafter = train(plan, force, progress, tracking)
        free_memory()
        ranks.wait()  # a spread target takes every rank's device
        with if_out_of_memory("evaluating", "Lower eval.max_new_tokens, or set target.device_map=auto."):
            evaluation = plan.target.on_holders(partial(_evaluate, plan, drafter, tracking, progress))
    settings = plan.recipe.export
    plan.target.release()  # the export of a merged target loads it anew
    result = RunResult(drafter, evaluation, [])

    def export(engine: Engine) -> Export:
        place, measured = folder.export / engine, measurement(evaluation.model_dump(), engine)
        kept = kept_export(drafter, engine, place, settings, measured)
        return kept or export_drafter(drafter, engine, place, settings=settings, measured=measured)

    engines = () if result.drifted else dict.fromkeys(settings.engines)
    return replace(result, exports=ranks.by_first(lambda: list(map(export, engines))))


def _evaluate(plan: RunContext, drafter: TrainedDrafter, tracking: Tracking, progress: Progress) -> Evaluation:
    settings, folder, name = plan.recipe.eval, RunFolder(plan.recipe.output), plan.recipe.output
    drafters = {name: drafter}
    export = plan.recipe.export
    contest = EvalJob.of(drafters, settings, export, options_for(drafters, settings, sampling={}))
    engines = [(engine.tensor_parallel, engine.depth) for engine in (export.vllm, export.nxdi)]
    served = export.engines[:1], engines, export.nxdi.generation
    prompts = [prompt.as_prompt_record() for prompt in contest.prompts]
    drift = drafter.drift and drafter.drift.model_dump()  # its limits may change
    key = digest([drafter.training.id, settings.model_dump(exclude={"prompts", "limit"}), prompts, drift, served])
    stored = Evaluation.load(folder.eval, drafter.fingerprint)
    if stored and stored.key == key and (folder.eval / REPORT).exists():
        return stored
    require_room(folder.eval, other="bench")
    ends = plan.target.ends
    inexact = ends.device.type == "cpu" and ends.embedding.dtype != torch.float32
    target = drafter.load_target(ends.identity.model) if inexact else plan.target.whole()
    if drafter.adapter and not target.adapter:
        target = target.adapted(drafter.adapter)
    evaluation = contest.hold(target, folder.eval, progress)[name].model_copy(update={"key": key})
    save({name: evaluation}, folder.eval)
    if ranks.is_first():
        tracking.log_evaluation(drafter.training.id, evaluation)
    return evaluation
