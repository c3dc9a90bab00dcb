"""What a run takes from its sources, and at which lengths. `plan` and the data stage decide it alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from drafthead.configs.defaults import resolved, sample_length, with_size_defaults
from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.configs.schema import Recipe
from drafthead.data.chat.conversation import Conversation
from drafthead.data.replaced import place_of_data
from drafthead.data.shards import DataFolder, Settings
from drafthead.data.skipped import Skipped
from drafthead.data.splits import first_release
from drafthead.data.splits.duplicates import Mask
from drafthead.data.splits.history import History
from drafthead.data.splits.lengths import Losses, Ruler, Survey, thinks
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.splits.splitter import VERSION, Split, Splitter, evaluation_prompts
from drafthead.errors import InputError
from drafthead.files import digest, read_versioned
from drafthead.models.costs.sizes import model_size
from drafthead.models.drafters.checkpoint import finished_settings
from drafthead.models.target.files import TargetFiles
from drafthead.run_dir import TRAINING_RECORD, RunFolder


@dataclass(frozen=True)
class Sources:
    """The sources' conversations, or else the seed prompts, beside the prompts that are never trained on."""

    pool: Pool
    unreadable: Skipped
    evaluation: list[Conversation]

    @staticmethod
    def read(recipe: Recipe, most: int | None = None) -> "Sources":
        """Read each source whole, or only its first `most` conversations."""
        evaluation, unreadable = evaluation_prompts(recipe.eval.prompts), Skipped()
        sources = recipe.data.sources
        if most:
            sources = [source.changed(limit=min(source.limit or most, most)) for source in sources]
        pool = Pool.of_sources(recipe.data.changed(sources=sources), unreadable)
        if Splitter(evaluation).asks_evaluation_prompt(pool).all():
            raise InputError(
                "Every training prompt is also an evaluation prompt, and those are never trained on",
                "Give data.sources and eval.prompts different prompts, or unset eval.prompts.",
            )
        return Sources(pool, unreadable, evaluation)


@dataclass(frozen=True)
class Selection:
    recipe: Recipe  # with its defaults filled in
    splitter: Splitter
    pool: Pool
    usable: Indices
    split: Split  # of the seed prompts, it is never used
    skipped: Skipped
    survey: Survey
    ancestors: History  # of drafter.init
    settings: Settings  # all that the prepared tokens depend on

    @property
    def is_of_first_release(self) -> bool:
        return first_release.made_by_it(self.settings)

    def refusal(self) -> InputError | None:
        """Say why the run must not begin, if too much of its data is too long. One that was begun may go on."""
        if self.is_of_first_release:
            return None
        settings, limit = self.recipe.data, self.survey.ruler.limit
        # Where the target's own limit is too short, it would be no use to raise data.max_length.
        at_limit = self.survey.losses(limit).refusal(settings.changed(max_length=limit), limit)
        return at_limit or self.survey.losses(settings.max_length).refusal(settings, limit)

    def refusal_after(self, losses: Losses) -> InputError | None:
        """Say why the run must not train, if preparing the data has lost too much."""
        return None if self.is_of_first_release else losses.refusal(self.recipe.data, self.survey.ruler.limit)


def select(
    recipe: Recipe, sources: Sources, files: TargetFiles, ruler: Ruler, ancestors: History, of_target: Settings
) -> Selection:
    """`of_target` holds the settings of prepared data that follow from the target, as far as they are known."""
    if kept := _of_first_release(recipe, sources, files, ruler, ancestors, of_target):
        return kept
    pool, splitter = sources.pool, Splitter(sources.evaluation)
    skipped = sources.unreadable + Skipped()
    usable = splitter.usable(pool, skipped)
    seen = seen_in(pool, ancestors)
    repeats = Skipped()
    split = splitter.split(pool, usable, recipe.data, repeats, np.zeros_like(seen))
    # The ancestors are part of the settings only where they change the split, so that other replies can be kept.
    version = str(VERSION)
    if recipe.data.sources:
        if seen[split.measured].any():
            repeats = Skipped()
            split = splitter.split(pool, usable, recipe.data, repeats, seen)
            version += f" with {digest(pool.rows['rank'][split.measured].tolist())}"
        skipped += repeats
    elif not ancestors.is_empty:
        version += f" after {ancestors.fingerprint}"
    survey = Survey(ruler, pool, split.train if recipe.data.sources else usable)
    thinking = thinks(ruler.tokenizer, recipe.generation)
    sized = with_size_defaults(recipe, files.facts, model_size(files.skeleton).experts > 0, thinking)
    if not recipe.is_given("data.max_length"):
        length = survey.fitting_length(sample_length(files.facts.hidden_size, thinking), sized.data.max_new_tokens)
        sized = sized.with_value("data.max_length", length)
    recipe = resolved(sized, given=recipe)
    settings = _settings(recipe, pool, usable) | {first_release.SPLIT_KEY: version} | of_target
    return Selection(recipe, splitter, pool, usable, split, skipped, survey, ancestors, settings)


def seen_in(pool: Pool, ancestors: History) -> Mask:
    """Mark the conversations that the drafter may have been trained on before this run."""
    return np.zeros(len(pool), bool) if ancestors.is_empty else ancestors.search(pool.texts, pool)[1]


def dotted(section: str, values: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{key}": value for key, value in values.items()}


def _settings(recipe: Recipe, pool: Pool, usable: Indices) -> Settings:
    return {
        **dotted("data", recipe.data.model_dump(exclude={"features", "columns", "max_unusable", "server"})),
        **dotted("generation", recipe.generation.model_dump()),
        # Contents, not names: a file or a server may move, and a file may change under the same name.
        "data.sources": pool.fingerprint(usable, recipe.data),
    }


def _of_first_release(
    recipe: Recipe, sources: Sources, files: TargetFiles, ruler: Ruler, ancestors: History, of_target: Settings
) -> Selection | None:
    """Return the selection as the first release made it, if the run folder holds work that was made so."""
    run = RunFolder(recipe.output)
    stored = list(filter(first_release.made_by_it, _stored_settings(run)))
    if not stored and not any(run.replaced.glob("data-*")):
        return None
    pool, splitter = sources.pool, first_release.WordSplitter(sources.evaluation)
    skipped = sources.unreadable + Skipped()
    usable = splitter.usable(pool, skipped)
    recipe = resolved(first_release.with_its_defaults(recipe, files.facts), given=recipe)
    own = _settings(recipe, pool, usable)
    settings = own | of_target
    deciding = (own.keys() - {"data.batch_size"}) | (of_target.keys() & {"target.model"})
    is_here = any(all(found.get(key) == settings[key] for key in deciding) for found in stored if found)
    if not (is_here or place_of_data(run, settings).exists()):
        return None
    seen = seen_in(pool, ancestors)
    split = splitter.split(pool, usable, recipe.data, skipped if recipe.data.sources else Skipped(), seen)
    leaks = seen[split.measured].any() if recipe.data.sources else not ancestors.is_empty
    if leaks and not (is_saved_recipe(run.recipe) and read_recipe(run.recipe).drafter.init):
        return None  # the warm start is new to this folder
    survey = Survey(ruler, pool, split.train if recipe.data.sources else usable)
    return Selection(recipe, splitter, pool, usable, split, skipped, survey, ancestors, settings)


def _stored_settings(run: RunFolder) -> Iterator[Settings | None]:
    """Yield those of the data, the drafter and the checkpoints. Any of them may have been deleted."""
    yield DataFolder(run.data).settings()
    yield finished_settings(run.drafter)
    if (record := run.checkpoints / TRAINING_RECORD).exists():
        yield read_versioned(record).get("settings")
