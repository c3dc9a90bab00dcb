"""`drafthead run`: prepare the data, train, evaluate and export. A stage is skipped while its result is current."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from drafthead.cli.evaluate import EvalJob, save_results
from drafthead.cli.flags import DraftingFlags
from drafthead.configs.schema import Recipe
from drafthead.data.context import RunContext
from drafthead.data.states_server.remote_target import AnyTarget
from drafthead.eval.report.output_dir import require_replaceable_results
from drafthead.eval.report.render import REPORT
from drafthead.eval.result import Evaluation
from drafthead.eval.speedup.servings import Servings
from drafthead.eval.trees import plan_tree_search
from drafthead.export.exporter import Export, export_drafter, refresh_export
from drafthead.export.provenance.measured import summarize_evaluation
from drafthead.files import digest
from drafthead.models import ranks
from drafthead.models.device import explaining_out_of_memory, free_memory
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.progress import SILENT, Progress
from drafthead.run_dir import RunFolder, locked
from drafthead.train.job import train
from drafthead.train.tracking import Tracking
from drafthead.train.warm_start import plan_run


@dataclass(frozen=True)
class RunResult:
    """What a whole run produced."""

    drafter: TrainedDrafter
    evaluation: Evaluation
    exports: list[Export]  # empty if the target has drifted

    @property
    def drifted(self) -> bool:
        """Whether joint training changed the target by more than the recipe allows."""
        return _has_drifted(self.drafter)


def run(recipe: Recipe, force: bool = False, progress: Progress = SILENT) -> RunResult:
    """Run every stage of a recipe, or resume it. `force` replaces a drafter that was trained with other settings."""
    with locked(recipe.output):
        context = plan_run(recipe)  # reads and checks all inputs, and writes nothing
        with closing(context), Tracking(context.recipe) as tracking:
            drafter, evaluation = _train_and_evaluate(context, force, tracking, progress)
            context.close()  # no later stage needs the server
            context.target.release()  # the export of a merged target loads it anew
            exports = ranks.run_on_first_rank(partial(_export, context.recipe, drafter, evaluation))
            tracking.log_exports(drafter, exports)
    return RunResult(drafter, evaluation, exports)


def _train_and_evaluate(
    context: RunContext, force: bool, tracking: Tracking, progress: Progress
) -> tuple[TrainedDrafter, Evaluation]:
    # This runs the data stage too, once it has found that it may train in this folder.
    drafter = train(context, force, progress, tracking)
    free_memory()
    ranks.wait()  # a target that is spread over devices takes every rank's
    with explaining_out_of_memory("evaluating", "Lower eval.max_new_tokens, or set target.device_map=auto."):
        return drafter, context.target.run_with_whole_target(partial(_evaluate, context, drafter, tracking, progress))


def _evaluate(context: RunContext, drafter: TrainedDrafter, tracking: Tracking, progress: Progress) -> Evaluation:
    """Return the run's stored evaluation if it is still current. Otherwise evaluate, save and log."""
    recipe = context.recipe
    folder = RunFolder(recipe.output).eval
    drafters = {recipe.output: drafter}
    job = EvalJob.of(drafters, recipe.eval, recipe.export, DraftingFlags())
    record = drafter.record
    servings = Servings.of(
        job.export, recipe.eval.accelerator, drafter.network.config, record.target, record.generation
    )
    key = _evaluation_key(job, drafter, servings)
    stored = Evaluation.load(folder, drafter.fingerprints)
    is_current = stored is not None and stored.key == key and (folder / REPORT).exists()
    # The key leaves out the export settings that only decide whether an engine serves the drafter.
    if stored and is_current and stored.engine_refusal == servings.why_not_served():
        if tracking.is_open:  # it may be a run that has not seen these figures, such as the caller's
            tracking.log_evaluation(drafter, stored)
        return stored

    require_replaceable_results(folder, command="eval")
    (evaluation,) = job.run(_evaluation_target(context, drafter), folder, progress).values()
    evaluation = evaluation.model_copy(update={"key": key})
    save_results({recipe.output: evaluation}, folder)
    tracking.log_evaluation(drafter, evaluation)
    return evaluation


def _evaluation_key(job: EvalJob, drafter: TrainedDrafter, servings: Servings) -> str:
    """Return a digest of all that the evaluation depends on."""
    # The prompts, the trees and the hardware count by what they come to, and not by the keys that select them.
    settings = job.settings.model_dump(exclude={"prompts", "limit", "trees", "accelerator"})
    prompts = [prompt.as_prompt_record() for prompt in job.prompts]
    options = job.options
    record = drafter.record
    trees = plan_tree_search(
        options.tree_sizes, options.export, drafter.network.config, record.target, record.generation
    )
    drift = drafter.drift.model_dump() if drafter.drift else None  # its limits may change without a new training
    return digest([drafter.training.id, settings, prompts, trees, drift, servings.speedup_inputs()])


def _evaluation_target(context: RunContext, drafter: TrainedDrafter) -> AnyTarget:
    """Return the target to evaluate on, with the drafter's adapter. On a CPU it is in float32, for an exact replay."""
    if context.remote_target:
        return context.remote_target
    embed_head = context.target.embed_head
    if embed_head.device.type == "cpu" and embed_head.embedding.dtype != torch.float32:
        target = drafter.load_target(embed_head.identity.model)
    else:
        target = context.target.whole()
    if drafter.adapter and not target.adapter:
        return target.adapted(drafter.adapter)
    return target


def _export(recipe: Recipe, drafter: TrainedDrafter, evaluation: Evaluation) -> list[Export]:
    """Return an export for each of the recipe's engines. One that is still current is kept."""
    if _has_drifted(drafter):
        return []
    settings = recipe.export.on(recipe.eval.accelerator)
    exports = []
    for engine in dict.fromkeys(recipe.export.engines):
        folder = RunFolder(recipe.output).export / engine
        measured = summarize_evaluation(evaluation.model_dump(), engine)
        export = refresh_export(drafter, engine, folder, settings, measured)
        if export is None:
            export = export_drafter(drafter, engine, folder, settings=settings, measured=measured)
        exports.append(export)
    return exports


def _has_drifted(drafter: TrainedDrafter) -> bool:
    return drafter.drift is not None and not drafter.drift.within_limit
