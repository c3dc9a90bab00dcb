"""The split and the defaults of the first release. Run folders that it made keep both, and so keep their replies."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from drafthead.configs.engines import TargetFacts
from drafthead.configs.schema import SIZED_KEYS, Recipe
from drafthead.configs.sections.data import DataSettings
from drafthead.data.chat.conversation import Conversation
from drafthead.data.skipped import Skipped
from drafthead.data.splits.duplicates import PROMPT_CHARACTERS, Mask, firsts
from drafthead.data.splits.pool import Indices, Pool
from drafthead.data.splits.splitter import REPEAT, Split, Splitter, measured_counts, shuffled, without
from drafthead.errors import InputError
from drafthead.models.target.files import TargetFiles

SPLIT_KEY = "data.split"  # the settings of its data lack this key
DEFAULTS = {"data.max_new_tokens": 512, "data.max_length": 2048, "drafter.depth": 3, "eval.max_new_tokens": 128}


def made_by_it(settings: dict[str, Any] | None) -> bool:
    return settings is not None and "data.sources" in settings and SPLIT_KEY not in settings


def with_its_defaults(recipe: Recipe, facts: TargetFacts) -> Recipe:
    recipe = recipe.with_defaults(DEFAULTS)
    recipe = recipe.with_value("data.max_length", min(recipe.data.max_length, facts.max_positions))
    return recipe.sized_for(facts.hidden_size, facts.vocab_size)


def without_its_defaults(recipe: Recipe) -> Recipe:
    """Unset what it filled into a saved recipe. It did not mark its defaults, so their values give them away.

    Its lengths and depth stay for the same target, method and start, as the user may have chosen just those.
    """
    for origin in recipe.unmarked_origins:
        usual = origin
        for key in (*DEFAULTS, *SIZED_KEYS):
            usual = usual.without(key)
        usual = with_its_defaults(usual, _facts(origin, recipe))
        keys = {*SIZED_KEYS} if _basis(origin) == _basis(recipe) else {*SIZED_KEYS, *DEFAULTS}
        if origin.drafter.init:  # these defaults were its start's
            keys -= {"drafter.depth", "drafter.vocab_size"}
        for key in keys:
            if recipe.value(key) == origin.value(key) == usual.value(key):
                recipe = recipe.without(key)
    return recipe


def _basis(recipe: Recipe) -> tuple[object, ...]:
    return recipe.target.model, recipe.drafter.method, bool(recipe.drafter.init), bool(recipe.train.lora)


def _facts(origin: Recipe, recipe: Recipe) -> TargetFacts:
    try:
        return TargetFiles(origin.target.model, origin.target.revision, recipe.target.trust_remote_code).facts
    except InputError:  # it may have moved to where the recipe now names it
        return TargetFiles(recipe.target.model, recipe.target.revision, recipe.target.trust_remote_code).facts


class WordSplitter(Splitter):
    """Every user message of some length is a prompt, and is known by its words alone."""

    def asks_evaluation_prompt(self, pool: Pool) -> Mask:
        return _asking(pool, self.evaluation)

    def split(self, pool: Pool, usable: Indices, settings: DataSettings, skipped: Skipped, seen: Mask) -> Split:
        order = shuffled(pool, usable, settings)
        counts = Counter(key for index in order for key in pool[index].prompt_keys)
        keys = [_long_prompts(pool[index]) for index in order]
        common = np.array([max(counts[key] for key in own) > max(3, len(order) // 10_000) for own in keys], bool)
        places = common.argsort(kind="stable")
        prompts = order[places[firsts(np.array([own[0] for own in keys], np.int64)[places])]]
        held_out, validation = measured_counts(settings, len(prompts))
        measured = prompts[: held_out + validation]
        rest = order[~np.isin(order, measured)]
        train = without(pool, rest, _asking(pool, pool.read(measured))[rest], REPEAT, skipped)
        return Split(train[: settings.max_samples], validation=measured[held_out:], held_out=measured[:held_out])


def _asking(pool: Pool, conversations: Iterable[Conversation]) -> Mask:
    keys = {key for conversation in conversations for key in _long_prompts(conversation)}
    return np.array([not keys.isdisjoint(conversation.prompt_keys) for conversation in pool], bool)


def _long_prompts(conversation: Conversation) -> list[int]:
    sizes = [len(message.content) for message in conversation.messages if message.role == "user"]
    least = min(PROMPT_CHARACTERS, max(sizes))
    return [key for key, size in zip(conversation.prompt_keys, sizes, strict=True) if size >= least]
