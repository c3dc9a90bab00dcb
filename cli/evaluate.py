"""`drafthead eval`, and the same stage of a run: find the prompts, score, predict the speed-up, and write the files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from drafthead.configs.loader import read_recipe, with_flags
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.eval import EvalSettings
from drafthead.configs.sections.export import ExportSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.reader import EVALUATION_PROMPTS, SEED_PROMPTS, read_conversations
from drafthead.data.shards import DataFolder
from drafthead.errors import CheckError, InputError
from drafthead.eval import result
from drafthead.eval.evaluation import Options, compare
from drafthead.eval.references import ReplyStore
from drafthead.eval.report.html import write_report
from drafthead.eval.report.training_curve import read_curve
from drafthead.eval.result import Evaluation
from drafthead.eval.scorer import checked_depth
from drafthead.eval.speedup import predict, predict_by_engine
from drafthead.export.manifest import Manifest
from drafthead.files import write_json
from drafthead.models import ranks
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.files.hub import Repository
from drafthead.models.target.model import Target
from drafthead.progress import Progress
from drafthead.run_dir import RunFolder


@dataclass(frozen=True)
class EvalJob:
    """Drafters by name, and the prompts that they are to share."""

    drafters: dict[str, TrainedDrafter]
    runs: list[RunFolder]
    settings: EvalSettings
    export: ExportSettings  # whose hardware the speed-up is for
    prompts: list[Conversation]
    options: Options

    @staticmethod
    def of(
        drafters: dict[str, TrainedDrafter], settings: EvalSettings, export: ExportSettings, options: Options
    ) -> "EvalJob":
        if len({drafter.record.adapter for drafter in drafters.values()}) > 1:
            raise InputError(
                "These drafters run on targets with different adapters, which would not write the same text",
                "Evaluate each on its own.",
            )
        runs = [RunFolder.holding(Path(name)) for name in drafters]
        prompt_set, prompts = evaluation_prompts(settings, runs[0])
        return EvalJob(drafters, runs, settings, export, prompts, replace(options, prompt_set=prompt_set))

    def hold(self, target: Target, output: Path | None, progress: Progress) -> dict[str, Evaluation]:
        """Replies are reused from `output` and from the drafters' runs, and kept in `output`."""
        runs, settings = self.runs, self.settings
        store = ReplyStore.load([*(run.eval for run in runs), *([output] if output else [])])
        scored = compare(list(self.drafters.values()), target, self.prompts, self.options, store, progress)
        evaluations = {}
        if ranks.is_first():  # the others wait, so that they do not disturb the timing
            if output:
                store.save(output)
            with progress.task("Predicting speed", len(scored)) as advance:
                for (name, drafter), found, run in zip(self.drafters.items(), scored, runs, strict=True):
                    given = found, target, drafter.network, settings.accelerator, settings.concurrency, self.export
                    speedup = predict(*given)
                    if speedup.concurrency < settings.concurrency:
                        progress.note(f"Only {speedup.concurrency} such requests fit {speedup.device} at once.")
                    more = {
                        "speedup": speedup,
                        "speedup_by_engine": predict_by_engine(*given),
                        "training_curve": read_curve(run.metrics),
                    }
                    evaluations[name] = found.model_copy(update=more)
                    advance(1, "")
        return dict(ranks.gather(list(evaluations.items())))


def options_for(
    drafters: Mapping[str, TrainedDrafter],
    settings: EvalSettings,
    sampling: Mapping[str, object],
    *,
    depth: int | None = None,
    tree: int | None = None,
    tree_prompts: str | None = None,
    decode: bool = False,
) -> Options:
    """Whatever the flags leave open comes from the settings, and from the first drafter and its run."""
    checked_depth(list(drafters.values()), depth)  # before the target loads
    name, first = next(iter(drafters.items()))
    run = RunFolder.holding(Path(name))
    return Options(
        **settings.model_dump(include={"drafts", "max_new_tokens", "turns"}),
        depth=depth,
        generation=with_flags(first.record.generation, sampling),
        tree=tree,
        trees=() if tree else settings.trees,
        tree_prompts=read_conversations(tree_prompts) if tree_prompts else validation_prompts(run, wanted=bool(tree)),
        decode=decode,
    )


def recipe_of(folder: RunFolder) -> Recipe | None:
    return read_recipe(folder.recipe) if folder.recipe.exists() else None


def settings_of(folder: RunFolder) -> EvalSettings:
    return recipe.eval if (recipe := recipe_of(folder)) else EvalSettings()


def export_settings_of(path: str) -> ExportSettings:
    """Return the settings of the export at `path`, or else of the run that it lies in."""
    if manifest := Manifest.of(Repository.at(path)):
        return manifest.settings
    return recipe.export if (recipe := recipe_of(RunFolder.holding(Path(path)))) else ExportSettings()


def evaluation_prompts(settings: EvalSettings, run: RunFolder) -> tuple[str, list[Conversation]]:
    """A name and its prompts: the settings' file; else those held out of the run; else the shipped set."""
    held_out = DataFolder(run.data).held_out
    path = settings.prompts or (str(held_out) if held_out.exists() else None)
    return path or "shipped", read_conversations(path or EVALUATION_PROMPTS)[: settings.limit]


def validation_prompts(run: RunFolder, wanted: bool) -> list[Conversation]:
    """To search trees on. Without a run's own, the shipped seeds stand in if a tree is `wanted`."""
    own = DataFolder(run.data).validation
    return read_conversations(own) if own.exists() else read_conversations(SEED_PROMPTS) if wanted else []


def as_json(evaluations: Mapping[str, Evaluation]) -> dict[str, object]:
    if len(evaluations) == 1:
        return Evaluation.as_json(*evaluations.values())
    drafters = [{"name": name, **found.model_dump()} for name, found in evaluations.items()]
    return {"format_version": result.FORMAT_VERSION, "drafters": drafters}


def save(evaluations: Mapping[str, Evaluation], folder: Path) -> None:
    if ranks.is_first():
        write_report(evaluations, folder)
        write_json(folder / result.FILE_NAME, as_json(evaluations))  # last, as it marks the stage done


def require_acceptance(evaluations: Mapping[str, Evaluation], least: float) -> None:
    """Fail the gate of --min-acceptance unless every drafter reaches `least` on evidence that counts."""
    trained = [
        f"{name} was trained on {found.trained_on_prompts} of the {found.prompts} prompts"
        for name, found in evaluations.items()
        if found.trained_on_prompts
    ]
    if trained:
        cure = "Evaluate on other prompts, or name these in eval.prompts before you train."
        raise CheckError(f"--min-acceptance cannot pass: {', '.join(trained)}", cure)
    short = [
        f"{name} has {found.judged.acceptance_length:.3f}"
        + (f" without its {found.looping_replies} looping replies" if found.looping_replies else "")
        for name, found in evaluations.items()
        if found.judged.acceptance_length < least
    ]
    if short:
        cure = "Train on more of this traffic, or draft deeper."
        raise CheckError(f"The acceptance length is below --min-acceptance {least:g}: {', '.join(short)}", cure)
