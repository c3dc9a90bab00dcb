"""The split and the defaults of the first release. Run folders that it made keep both, and so keep their replies."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from drafthead.configs.schema import SIZED_KEYS, Recipe
from drafthead.configs.sections.data import DataSettings
from drafthead.configs.target_facts import TargetFacts
from drafthead.data.chat.conversation import Conversation
from drafthead.data.skipped import Skipped
from drafthead.data.splits.duplicates import PROMPT_CHARACTERS, Mask, is_first_occurrence
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.splits.splitter import REPEAT, Split, Splitter, leave_out, measured_counts, shuffled
from drafthead.errors import InputError
from drafthead.models.target.files import TargetFiles

SPLIT_KEY = "data.split"  # under which later releases store the version of their split
DEFAULTS = {"data.max_new_tokens": 512, "data.max_length": 2048, "drafter.depth": 3, "eval.max_new_tokens": 128}


def is_from_first_release(stored_settings: dict[str, Any]) -> bool:
    """Return whether the first release stored these settings of data, of checkpoints or of a drafter."""
    describes_data = "data.sources" in stored_settings
    return describes_data and SPLIT_KEY not in stored_settings


def with_release_defaults(recipe: Recipe, facts: TargetFacts) -> Recipe:
    """Return the recipe with its unset keys filled in as the first release filled them."""
    recipe = recipe.with_defaults(DEFAULTS)
    recipe = recipe.with_value("data.max_length", min(recipe.data.max_length, facts.max_positions))
    return recipe.sized_for(facts.hidden_size, facts.vocab_size)


def without_release_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe without the defaults that the first release filled into a saved recipe that it rests on.

    That release did not mark its defaults, so only their values give them away. Its lengths and depth stay for the
    same target, method and start, as the user may have chosen just those values.
    """
    for saved in recipe.unmarked_origins:
        defaults = saved
        for key in (*DEFAULTS, *SIZED_KEYS):
            defaults = defaults.without(key)
        defaults = with_release_defaults(defaults, _target_facts(saved, recipe))
        keys = set(SIZED_KEYS)
        if _what_is_trained(saved) != _what_is_trained(recipe):
            keys.update(DEFAULTS)
        if saved.drafter.init:  # these two then came from the drafter that it continued
            keys -= {"drafter.depth", "drafter.vocab_size"}
        for key in keys:
            if recipe.value(key) == saved.value(key) == defaults.value(key):
                recipe = recipe.without(key)
    return recipe


def _what_is_trained(recipe: Recipe) -> tuple[object, ...]:
    return recipe.target.model, recipe.drafter.method, bool(recipe.drafter.init), bool(recipe.train.lora)


def _target_facts(saved: Recipe, recipe: Recipe) -> TargetFacts:
    """Return the facts of the saved recipe's target."""
    trust_remote_code = recipe.target.trust_remote_code
    try:
        return TargetFiles(saved.target.model, saved.target.revision, trust_remote_code).facts
    except InputError:  # the target may have moved to where the recipe now names it
        return TargetFiles(recipe.target.model, recipe.target.revision, trust_remote_code).facts


class WordSplitter(Splitter):
    """The first release's rules: every user message of some length is a prompt, and is known by its words alone."""

    def asks_evaluation_prompt(self, pool: Pool) -> Mask:
        return _asks_prompt_of(pool, self.evaluation)

    def split(self, pool: Pool, usable: Indices, settings: DataSettings, skipped: Skipped, seen: Mask) -> Split:
        order = shuffled(pool, usable, settings)
        is_in_order = np.isin(np.arange(len(pool)), order)
        occurrences: Counter[int] = Counter()
        long_prompts = {}
        for index, conversation in enumerate(pool):
            if is_in_order[index]:
                occurrences.update(conversation.prompt_keys)
                long_prompts[index] = _long_prompt_keys(conversation)

        # Conversations with a common prompt come last, and each first prompt is a candidate only once.
        max_occurrences = max(3, len(order) // 10_000)
        commonest = [max(occurrences[key] for key in long_prompts[index]) for index in order]
        is_common = np.array(commonest, np.int64) > max_occurrences
        candidates = order[is_common.argsort(kind="stable")]
        first_prompts = np.array([long_prompts[index][0] for index in candidates], np.int64)
        candidates = candidates[is_first_occurrence(first_prompts)]

        num_held_out, num_validation = measured_counts(settings, len(candidates))
        measured = candidates[: num_held_out + num_validation]
        repeats_measured = _asks_prompt_of(pool, pool.read(measured))
        rest = order[~np.isin(order, measured)]
        train = leave_out(pool, rest, repeats_measured[rest], reason=REPEAT, skipped=skipped)
        return Split(
            train[: settings.max_samples], validation=measured[num_held_out:], held_out=measured[:num_held_out]
        )


def _asks_prompt_of(pool: Pool, others: Iterable[Conversation]) -> Mask:
    """Return for each conversation of the pool whether one of its user messages is a prompt of the others."""
    keys: set[int] = set()
    for conversation in others:
        keys.update(_long_prompt_keys(conversation))
    return np.array([not keys.isdisjoint(conversation.prompt_keys) for conversation in pool], bool)


def _long_prompt_keys(conversation: Conversation) -> list[int]:
    """Return the word keys of the user messages that are long enough to be prompts, or else of the longest."""
    sizes = [len(message.content) for message in conversation.messages if message.role == "user"]
    min_size = min(PROMPT_CHARACTERS, max(sizes))
    return [key for key, size in zip(conversation.prompt_keys, sizes, strict=True) if size >= min_size]
