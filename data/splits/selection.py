"""Decide what a run takes from its sources, and at which lengths. `plan` and the data stage decide it alike."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from drafthead.configs.defaults import sample_length, with_resolved_defaults, with_size_defaults
from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.configs.schema import Recipe
from drafthead.data.chat.conversation import Conversation
from drafthead.data.chat.rendering import Rendering
from drafthead.data.replaced import replaced_data_dir
from drafthead.data.shards import DataFolder, Settings
from drafthead.data.skipped import Skipped
from drafthead.data.splits.duplicates import Mask
from drafthead.data.splits.first_release import SPLIT_KEY, WordSplitter, is_from_first_release, with_release_defaults
from drafthead.data.splits.history import History
from drafthead.data.splits.lengths import LengthLosses, LengthSurvey, TokenCounter, begins_with_thinking
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.splits.source_cache import ParsedSources, parse_sources
from drafthead.data.splits.splitter import VERSION, Split, Splitter, evaluation_prompts
from drafthead.errors import InputError
from drafthead.files import digest, read_versioned
from drafthead.models.costs.sizes import model_size
from drafthead.models.drafters.checkpoint import finished_settings
from drafthead.models.target.files import TargetFiles
from drafthead.run_dir import TRAINING_RECORD, RunFolder

FREE_DATA_KEYS = {"folder", "features", "columns", "max_unusable", "server"}  # no prepared token depends on them


@dataclass(frozen=True)
class Sources:
    """The sources' conversations, or else the seed prompts, beside the prompts that are never trained on."""

    parsed: ParsedSources
    evaluation: list[Conversation]
    usable: Indices  # each conversation once, but none that asks an evaluation prompt
    skipped: Skipped  # the unreadable rows, and the conversations that are not usable

    @staticmethod
    def read(recipe: Recipe, rendering: Rendering, limit: int | None = None) -> "Sources":
        """Read each source whole, or only its first `limit` conversations. All ranks call this together."""
        evaluation = evaluation_prompts(recipe.eval.prompts, rendering)
        sources = recipe.data.sources
        if limit:
            sources = [source.changed(limit=min(source.limit or limit, limit)) for source in sources]
        parsed = parse_sources(recipe.data.changed(sources=sources), RunFolder(recipe.output).data, rendering)
        skipped = parsed.unreadable.copy()
        usable = Splitter(evaluation).usable(parsed.pool, skipped)
        if not len(usable):
            raise InputError(
                "Every training prompt is also an evaluation prompt, and those are never trained on",
                "Give data.sources and eval.prompts different prompts, or unset eval.prompts.",
            )
        return Sources(parsed, evaluation, usable, skipped)


@dataclass(frozen=True)
class Selection:
    """The conversations that a run trains and measures on, and the recipe with the lengths that hold them."""

    recipe: Recipe  # with its defaults filled in
    splitter: Splitter
    parsed: ParsedSources
    usable: Indices
    split: Split  # never used if the pool holds the seed prompts
    skipped: Skipped
    survey: LengthSurvey
    ancestors: History  # of drafter.init
    settings: Settings  # all that the prepared tokens depend on

    @property
    def pool(self) -> Pool:
        """The conversations that `usable` and `split` index."""
        return self.parsed.pool

    def refusal(self) -> InputError | None:
        """Return the error that stops the run before it begins, if too much of its data is too long."""
        if is_from_first_release(self.settings):  # that release had no such check, and its runs may go on
            return None
        settings = self.recipe.data
        limit = self.survey.token_counter.max_positions
        # Where the target's own limit is too short, it would be no use to raise data.max_length.
        refusal_at_limit = self.survey.losses(limit).refusal(settings.changed(max_length=limit), limit)
        return refusal_at_limit or self.survey.losses(settings.max_length).refusal(settings, limit)

    def refusal_after(self, losses: LengthLosses) -> InputError | None:
        """Return the error that stops the run before it trains, if preparing the data has lost too much."""
        if is_from_first_release(self.settings):
            return None
        return losses.refusal(self.recipe.data, self.survey.token_counter.max_positions)


class _VersionedSplit(NamedTuple):
    split: Split
    version: str  # stored among the data's settings, so data of another version is prepared anew
    repeats: Skipped  # the conversations that repeat a measured prompt


def select_data(
    recipe: Recipe,
    sources: Sources,
    files: TargetFiles,
    token_counter: TokenCounter,
    ancestors: History,
    of_target: Settings,
) -> Selection:
    """Split the sources, and fill in the recipe's defaults that depend on them.

    `of_target` holds the settings of prepared data that follow from the target, as far as they are known.
    """
    if selection := _select_as_first_release(recipe, sources, files, token_counter, ancestors, of_target):
        return selection
    pool = sources.parsed.pool
    splitter = Splitter(sources.evaluation)
    split, version, repeats = _split_around_ancestors(recipe, sources, splitter, ancestors)
    survey = LengthSurvey(token_counter, pool, split.train if recipe.data.sources else sources.usable)
    recipe = _with_default_lengths(recipe, files, survey)
    return Selection(
        recipe=recipe,
        splitter=splitter,
        parsed=sources.parsed,
        usable=sources.usable,
        split=split,
        skipped=sources.skipped + repeats,
        survey=survey,
        ancestors=ancestors,
        settings=_data_settings(recipe, pool, sources.usable) | {SPLIT_KEY: version} | of_target,
    )


def seen_by_ancestors(pool: Pool, ancestors: History) -> Mask:
    """Return for each conversation whether the drafter may have been trained on it before this run."""
    if ancestors.is_empty:
        return np.zeros(len(pool), bool)
    return ancestors.search(pool.texts, pool).possible


def with_dotted_keys(section: str, values: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe section's values under their full keys, such as "data.seed"."""
    return {f"{section}.{key}": value for key, value in values.items()}


def _split_around_ancestors(
    recipe: Recipe, sources: Sources, splitter: Splitter, ancestors: History
) -> _VersionedSplit:
    """Split the pool so that nothing is measured that an ancestor was trained on.

    The ancestors are part of the version only where they change the split, so that other runs keep their replies.
    """
    pool = sources.parsed.pool
    repeats = Skipped()
    split = splitter.split(pool, sources.usable, recipe.data, repeats, seen=np.zeros(len(pool), bool))
    if not recipe.data.sources:  # the prompts that the target writes are split later, and depend on the ancestors
        version = str(VERSION) if ancestors.is_empty else f"{VERSION} after {ancestors.fingerprint}"
        return _VersionedSplit(split, version, Skipped())
    seen = seen_by_ancestors(pool, ancestors)
    if not seen[split.measured].any():
        return _VersionedSplit(split, str(VERSION), repeats)
    repeats = Skipped()
    split = splitter.split(pool, sources.usable, recipe.data, repeats, seen=seen)
    measured_hashes = pool.rows["content_hash"][split.measured].tolist()
    return _VersionedSplit(split, f"{VERSION} with {digest(measured_hashes)}", repeats)


def _with_default_lengths(recipe: Recipe, files: TargetFiles, survey: LengthSurvey) -> Recipe:
    """Fill in the defaults that follow the target's size, with a data.max_length that holds the conversations."""
    is_thinking = begins_with_thinking(survey.token_counter.tokenizer, recipe.generation)
    has_experts = model_size(files.skeleton).experts > 0
    sized = with_size_defaults(recipe, files.facts, has_experts, is_thinking)
    if not recipe.is_given("data.max_length"):
        usual_length = sample_length(files.facts.hidden_size, is_thinking)
        sized = sized.with_value("data.max_length", survey.fitting_length(usual_length, sized.data.max_new_tokens))
    return with_resolved_defaults(sized, given=recipe)


def _data_settings(recipe: Recipe, pool: Pool, usable: Indices) -> Settings:
    """Return the settings of prepared data that follow from the recipe and the sources."""
    return {
        **with_dotted_keys("data", recipe.data.model_dump(exclude=FREE_DATA_KEYS)),
        **with_dotted_keys("generation", recipe.generation.model_dump()),
        # Contents, not names: a file or a server may move, and a file may change under the same name.
        "data.sources": pool.fingerprint(usable, recipe.data),
    }


def _select_as_first_release(
    recipe: Recipe,
    sources: Sources,
    files: TargetFiles,
    token_counter: TokenCounter,
    ancestors: History,
    of_target: Settings,
) -> Selection | None:
    """Return the selection as the first release made it, if the run folder holds work that was made so."""
    run = RunFolder(recipe.output)
    release_settings = [stored for stored in _stored_settings(run) if is_from_first_release(stored)]
    if not release_settings and not any(run.replaced.glob("data-*")):
        return None
    pool = sources.parsed.pool
    splitter = WordSplitter(sources.evaluation)
    skipped = sources.parsed.unreadable.copy()
    usable = splitter.usable(pool, skipped)
    recipe = with_resolved_defaults(with_release_defaults(recipe, files.facts), given=recipe)
    data_settings = _data_settings(recipe, pool, usable)
    settings = data_settings | of_target

    deciding_keys = (data_settings.keys() - {"data.batch_size"}) | (of_target.keys() & {"target.model"})
    is_in_run = any(_agree(stored, settings, deciding_keys) for stored in release_settings)
    if not is_in_run and not replaced_data_dir(run, settings).exists():
        return None

    seen = seen_by_ancestors(pool, ancestors)
    split = splitter.split(pool, usable, recipe.data, skipped if recipe.data.sources else Skipped(), seen)
    measures_seen_prompts = seen[split.measured].any() if recipe.data.sources else not ancestors.is_empty
    if measures_seen_prompts and not _was_warm_started(run):
        return None  # the warm start is new to this folder, and needs today's split
    return Selection(
        recipe=recipe,
        splitter=splitter,
        parsed=sources.parsed,
        usable=usable,
        split=split,
        skipped=skipped,
        survey=LengthSurvey(token_counter, pool, split.train if recipe.data.sources else usable),
        ancestors=ancestors,
        settings=settings,
    )


def _stored_settings(run: RunFolder) -> list[Settings]:
    """Return the settings of the run's data, drafter and checkpoints, as far as those have not been deleted."""
    stored = [DataFolder(run.data).settings(), finished_settings(run.drafter)]
    record = run.checkpoints / TRAINING_RECORD
    if record.exists():
        stored.append(read_versioned(record).get("settings"))
    return [settings for settings in stored if settings]


def _agree(stored: Settings, wanted: Settings, keys: set[str]) -> bool:
    return all(stored.get(key) == wanted[key] for key in keys)


def _was_warm_started(run: RunFolder) -> bool:
    return is_saved_recipe(run.recipe) and bool(read_recipe(run.recipe).drafter.init)
