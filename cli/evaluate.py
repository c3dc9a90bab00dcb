"""`drafthead eval`, and the same stage of a run: find the prompts, score, predict the speed-up, and write the files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from drafthead.cli.flags import DraftingFlags
from drafthead.cli.remote import open_remote_target, server_at, stored_server
from drafthead.cli.reporting import Reporter
from drafthead.configs.engines.registry import require_runs_on
from drafthead.configs.loader import read_recipe, with_flags
from drafthead.configs.sections.eval import TREE_SIZES, EvalSettings
from drafthead.configs.sections.export import ExportSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.rendering import Rendering
from drafthead.data.reader import EVALUATION_PROMPTS, SEED_PROMPTS, read_conversations
from drafthead.data.shards import DataFolder
from drafthead.data.states_server.remote_target import AnyTarget
from drafthead.errors import CheckError, InputError
from drafthead.eval.bench.step_times import StepTimes
from drafthead.eval.evaluation import Options, compare
from drafthead.eval.references import ReplyStore
from drafthead.eval.report.html import write_report
from drafthead.eval.report.training_curve import read_curve
from drafthead.eval.result import FILE_NAME, Evaluation
from drafthead.eval.scorer import common_depth
from drafthead.eval.speedup import with_predictions
from drafthead.eval.speedup.calibration import Calibration
from drafthead.export.opening import import_cautions, open_drafter
from drafthead.export.provenance.stored import stored_settings
from drafthead.files import FORMAT_VERSION, write_json
from drafthead.models import ranks
from drafthead.models.decoding.tree import require_tree_layers
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.progress import Progress
from drafthead.run_dir import RunFolder
from drafthead.train.eval_metrics import evaluation_conditions, log_evaluation
from drafthead.train.wandb_artifacts import describe_drafter, use_drafter
from drafthead.train.wandb_run import WandbRun
from drafthead.wording import count_of


@dataclass(frozen=True, kw_only=True)
class EvalJob:
    """One evaluation of one or several drafters, with all that is known before the target is loaded."""

    drafters: dict[str, TrainedDrafter]  # by the path that the user named each with
    settings: EvalSettings
    export: ExportSettings  # whose hardware the speed-up is for
    prompts: list[Conversation]
    options: Options
    calibration: Calibration | None = None

    @staticmethod
    def of(
        drafters: dict[str, TrainedDrafter],
        settings: EvalSettings,
        export: ExportSettings,
        drafting: DraftingFlags,
        *,
        decode: bool = False,
    ) -> "EvalJob":
        """Return the job for these drafters, with its prompts read."""
        options = options_for(drafters, settings, drafting, export)
        is_any_joint = any(drafter.drift for drafter in drafters.values())
        if is_any_joint and len({drafter.record.adapter for drafter in drafters.values()}) > 1:
            raise InputError(
                "A jointly trained drafter has a target of its own, which would not write the others' text",
                "Evaluate each on its own.",
            )
        rendering = Rendering.of_drafter(next(iter(drafters.values())))
        prompt_set, prompts = evaluation_prompts(settings, _first_run(drafters), rendering)
        options = replace(options, prompt_set=prompt_set, decode=decode)
        export = export.on(settings.accelerator)
        return EvalJob(drafters=drafters, settings=settings, export=export, prompts=prompts, options=options)

    @staticmethod
    def from_flags(
        drafters: dict[str, TrainedDrafter],
        changes: Mapping[str, object],
        drafting: DraftingFlags,
        *,
        decode: bool,
        engine: str | None = None,
    ) -> "EvalJob":
        """Return the job of `drafthead eval`: the settings of the first drafter's run, with the flags' `changes`."""
        run_settings = settings_of(_first_run(drafters))
        settings = with_flags(run_settings, changes)
        if "prompts" in changes and "limit" not in changes:
            settings = settings.changed(limit=None)  # the run's limit was meant for the run's prompts
        # An engine that does not run on the flag's accelerator keeps the run's.
        export = stored_settings(next(iter(drafters.values()))).on(settings.accelerator).on(run_settings.accelerator)
        if engine:
            export = export.changed(engines=[engine])
            accelerator = settings.accelerator
            if "accelerator" not in changes:
                settings = settings.changed(accelerator=None)  # the verdict is for the engine's own hardware
            elif accelerator is not None and accelerator != "local":
                require_runs_on(engine, accelerator, "--accelerator")
                export = export.with_accelerator(engine, accelerator)
        return EvalJob.of(drafters, settings, export, drafting, decode=decode)

    def calibrated_by(self, bench: Path, drafter_path: str | None, depth: int | None, progress: Progress) -> "EvalJob":
        """Return the job that predicts for the servers of a saved test, which served this drafter or else the first."""
        if self.settings.accelerator == "local":
            raise InputError(
                "`--accelerator local` times drafthead's own decoder, which no test of servers calibrates",
                "Name the servers' hardware with --accelerator, or leave out --bench.",
            )
        times = StepTimes.load(bench, depth)
        tested = next(iter(self.drafters.values()))
        if drafter_path:
            tested = self.drafters.get(drafter_path) or open_drafter(drafter_path, tested.record.target.model)
        calibration = Calibration(times, tested.network)
        calibration.require_load(self.settings.concurrency)
        deepest = max(load.depth for load in times.by_load.values())
        if deepest > tested.network.config.max_depth:
            raise InputError(
                f"The tested drafter cannot draft to depth {deepest}, as the candidate did",
                "Name the one that the candidate served with --bench-drafter.",
            )
        for error in times.unusable_loads.values():
            progress.note(f"{error.cause}, so there is no prediction for that load.")
        return replace(self, calibration=calibration)

    def open_target(self, model: str | None, server_url: str | None, progress: Progress) -> AnyTarget:
        """Return the first drafter's target, or `model` in its place: on the server at this URL, or else loaded."""
        drafters = list(self.drafters.values())
        run = _first_run(self.drafters)
        self._note_whose_target(progress)
        needs_layers = self.options.decode or self.settings.accelerator == "local"
        if server_url and needs_layers:
            raise InputError(
                "--decode and `--accelerator local` run the target's layers here", "Leave them out, or --server."
            )
        if self.options.decode and self.options.tree:  # The config tells this, so the target need not load first.
            files = drafters[0].record.target_files(model)
            require_tree_layers(files.facts.model, files.skeleton)
        if server_url:
            return open_remote_target(drafters, model, server_at(server_url, run), progress)
        if stored_server(run) and not (model or needs_layers):  # The target may be far too large to load unasked.
            raise InputError(
                f"The run in {run.root} took its hidden states from a server",
                "Name that with --server URL, or load the target here by naming it with --target.",
            )
        return drafters[0].load_target(model)

    def _note_whose_target(self, progress: Progress) -> None:
        """Say on which target drafters are compared, if some are for a model and some for its LoRA fine-tune."""
        (first_path, first), *others = self.drafters.items()
        if other_paths := [path for path, drafter in others if drafter.record.adapter != first.record.adapter]:
            progress.note(
                f"All drafters are scored on the target of {first_path}, which has "
                f"{'its' if first.record.adapter else 'no'} adapter. Name {other_paths[0]} first to score on its own."
            )

    def run(self, target: AnyTarget, output: Path | None, progress: Progress) -> dict[str, Evaluation]:
        """Score the drafters and predict their speed-ups. Every rank gets the results.

        The target's replies are reused from `output` and from the drafters' runs, and are saved in `output`.
        """
        reply_folders = [_run_of(path).eval for path in self.drafters]
        if output:
            reply_folders.append(output)
        store = ReplyStore.load(reply_folders)
        num_stored = len(store.replies)
        try:
            scored = compare(list(self.drafters.values()), target, self.prompts, self.options, store, progress)
        except InputError:  # a server has failed, and need not write these replies again
            if output and ranks.is_first() and len(store.replies) > num_stored:
                store.save(output)
            raise

        evaluations = {}
        if ranks.is_first():  # the others wait, so that they do not disturb the timing
            if output:
                store.save(output)
            with progress.task("Predicting speed", len(scored)) as advance:
                for path, evaluation in zip(self.drafters, scored, strict=True):
                    evaluations[path] = self._complete(path, evaluation, target, progress)
                    advance(1, "")
        return dict(ranks.gather(list(evaluations.items())))

    def _complete(self, path: str, evaluation: Evaluation, target: AnyTarget, progress: Progress) -> Evaluation:
        """Return the evaluation of the drafter at `path` with its speed-ups and its training curve."""
        evaluation = with_predictions(
            evaluation,
            target,
            self.drafters[path].network,
            accelerator=self.settings.accelerator,
            concurrency=self.settings.concurrency,
            export=self.export,
            calibration=self.calibration,
        )
        speedup = evaluation.speedup
        if speedup and speedup.concurrency < self.settings.concurrency:
            progress.note(
                f"The speed-up is for concurrency {speedup.concurrency}, "
                f"because no more such requests fit on {speedup.device} at once."
            )
        return evaluation.model_copy(update={"training_curve": read_curve(_run_of(path).metrics)})


def open_drafters(paths: Sequence[str], target: str | None, progress: Progress) -> dict[str, TrainedDrafter]:
    """Return the drafters at these paths, all for `target` or else for the first one's, and note any doubts."""
    first_path, *other_paths = paths
    first = open_drafter(first_path, target)
    drafters = {first_path: first}
    for path in other_paths:
        drafters[path] = open_drafter(path, target or first.record.target.model)
    for drafter in drafters.values():
        for doubt in import_cautions(drafter):
            progress.note(doubt)
    return drafters


def options_for(
    drafters: Mapping[str, TrainedDrafter],
    settings: EvalSettings,
    drafting: DraftingFlags,
    export: ExportSettings | None = None,
) -> Options:
    """Return the options that the flags ask for. The rest come from the settings, the first drafter and its run."""
    common_depth(list(drafters.values()), drafting.depth)  # refuses a bad depth before the target loads
    first_drafter = next(iter(drafters.values()))
    generation = with_flags(first_drafter.record.generation, drafting.generation_changes)
    tree_sizes = settings.trees
    if drafting.tree_prompts:
        tree_prompts = read_conversations(drafting.tree_prompts, Rendering.of_drafter(first_drafter))
        if tree_sizes is None:  # whoever names prompts for a search wants one
            tree_sizes = list(TREE_SIZES)
    else:
        tree_prompts = tree_search_prompts(_first_run(drafters), required=bool(drafting.tree))
    export = (export or stored_settings(first_drafter)).on(settings.accelerator)
    # The verdict is for a tree if its engine drafts one, so that engine counts as chosen.
    engines = [*export.engines, export.verdict_engine(settings.accelerator).name]
    return Options(
        depth=drafting.depth,
        generation=generation,
        drafts=settings.drafts,
        max_new_tokens=settings.max_new_tokens,
        turns=settings.turns,
        tree=drafting.tree,
        trees=() if drafting.tree else tree_sizes,
        tree_prompts=tree_prompts,
        export=export.changed(engines=engines),
    )


def settings_of(run: RunFolder) -> EvalSettings:
    """Return the `eval` section of a run's recipe, or the defaults if the folder is no run."""
    return read_recipe(run.recipe).eval if run.recipe.exists() else EvalSettings()


def evaluation_prompts(
    settings: EvalSettings, run: RunFolder, rendering: Rendering | None = None
) -> tuple[str, list[Conversation]]:
    """Return a name and the prompts: those of the settings' file, else those held out of the run, else shipped ones."""
    path = settings.prompts
    held_out = DataFolder(run.data).held_out
    if not path and held_out.exists():
        path = str(held_out)
    prompts = read_conversations(path or EVALUATION_PROMPTS, rendering)
    return path or "shipped", prompts[: settings.limit]


def tree_search_prompts(run: RunFolder, *, required: bool) -> list[Conversation]:
    """Return the run's validation prompts. Without a run, or if some are `required`, shipped seeds stand in."""
    validation = DataFolder(run.data).validation
    if validation.exists():
        return read_conversations(validation)
    return read_conversations(SEED_PROMPTS) if required or not run.recipe.exists() else []


def results_as_json(evaluations: Mapping[str, Evaluation]) -> dict[str, object]:
    """Return the contents of `eval.json`: one drafter's evaluation, or a list of several with their names."""
    if len(evaluations) == 1:
        (evaluation,) = evaluations.values()
        return evaluation.as_json()
    drafters = [{"name": name, **evaluation.model_dump()} for name, evaluation in evaluations.items()]
    return {"format_version": FORMAT_VERSION, "drafters": drafters}


def save_results(evaluations: Mapping[str, Evaluation], folder: Path) -> None:
    """Write the report and `eval.json`, on the first rank."""
    if ranks.is_first():
        write_report(evaluations, folder)
        write_json(folder / FILE_NAME, results_as_json(evaluations))  # last, as it marks the stage done


def report_result(reporter: Reporter, drafter: TrainedDrafter, evaluation: Evaluation, progress: Progress) -> None:
    """Log one drafter's evaluation to W&B, with what it was measured on. Only the first rank does."""

    def log(run: WandbRun) -> None:
        run.set_config({"evaluation": evaluation_conditions(evaluation) | {"drafter": describe_drafter(drafter)}})
        log_evaluation(run, evaluation, share_task_names=reporter.settings.share_task_names)
        use_drafter(run, drafter)

    if ranks.is_first():
        reporter.try_to_send(log, progress)


def require_acceptance(evaluations: Mapping[str, Evaluation], minimum: float) -> None:
    """Fail the gate of --min-acceptance, unless every drafter reaches `minimum` on prompts that are new to it."""
    contaminated = [
        f"{name} was trained on {evaluation.trained_on_prompts} of the {evaluation.prompts} prompts"
        for name, evaluation in evaluations.items()
        if evaluation.trained_on_prompts
    ]
    if contaminated:
        raise CheckError(
            f"--min-acceptance cannot pass: {', '.join(contaminated)}",
            "Evaluate on other prompts, or name these in eval.prompts before you train.",
        )
    too_low = [
        _describe_acceptance(name, evaluation)
        for name, evaluation in evaluations.items()
        if evaluation.judged.acceptance_length < minimum
    ]
    if too_low:
        raise CheckError(
            f"The acceptance length is below --min-acceptance {minimum:g}: {', '.join(too_low)}",
            "Train on more of this traffic, or draft deeper.",
        )


def _describe_acceptance(name: str, evaluation: Evaluation) -> str:
    description = f"{name} has {evaluation.judged.acceptance_length:.3f}"
    if evaluation.looping_replies:
        description += f" without its {count_of(evaluation.looping_replies, 'looping reply', 'looping replies')}"
    return description


def _run_of(path: str) -> RunFolder:
    return RunFolder.containing(Path(path))


def _first_run(drafters: Mapping[str, TrainedDrafter]) -> RunFolder:
    """Return the run of the first drafter, which supplies the defaults for all."""
    return _run_of(next(iter(drafters)))
