"""The defaults that follow the target's size. They are what the shipped recipes choose."""

from drafthead.configs.methods import METHOD_KEYS, method_settings_classes
from drafthead.configs.schema import SIZED_KEYS, Recipe
from drafthead.configs.sections.base import SMALL_WIDTH
from drafthead.configs.target_facts import TargetFacts

_FILLED_FOR_EVERY_METHOD = (
    "data.max_new_tokens",
    "data.max_length",
    "eval.max_new_tokens",
    "export.engines",
    "drafter.method",
    "drafter.depth",
    "drafter.taps",
    *SIZED_KEYS,
    *METHOD_KEYS,
)
SHALLOW_DEPTH = 3


def filled_keys() -> list[str]:
    """Return the keys that a run fills in. A saved recipe marks which of them were defaults."""
    method_keys = [f"drafter.{name}" for settings in method_settings_classes() for name in settings.model_fields]
    return list(dict.fromkeys([*_FILLED_FOR_EVERY_METHOD, *method_keys]))


def evaluation_length(hidden_size: int, thinks: bool = False) -> int:
    """Return the default of `eval.max_new_tokens`."""
    return 2048 if _needs_long_replies(hidden_size, thinks) else 128


def reply_length(hidden_size: int, thinks: bool) -> int:
    """Return the default of `data.max_new_tokens`."""
    return 2048 if _needs_long_replies(hidden_size, thinks) else 512


def sample_length(hidden_size: int, thinks: bool) -> int:
    """Return the default of `data.max_length`, for data that needs no more."""
    return 8192 if _needs_long_replies(hidden_size, thinks) else 2048


def _needs_long_replies(hidden_size: int, thinks: bool) -> bool:
    """Return whether the target is large or thinks before it answers. A short reply would then be all thinking."""
    return thinks or hidden_size > SMALL_WIDTH


def draft_depth(recipe: Recipe, hidden_size: int, is_mixture: bool) -> int:
    """Return the default of `drafter.depth`.

    A draft costs little beside a large target. But in a mixture of experts, verifying each one wakes more experts.
    """
    if depth := recipe.export.required_depth(recipe.drafter.method):
        return depth
    if hidden_size <= SMALL_WIDTH or is_mixture:
        return SHALLOW_DEPTH
    return recipe.drafter.spec.large_target_depth


def with_size_defaults(recipe: Recipe, target: TargetFacts, is_mixture: bool, thinks: bool) -> Recipe:
    """Return the recipe with the defaults that follow the target filled in, within the target's context length."""
    hidden_size = target.hidden_size
    longest_reply = max(target.max_positions // 2, 2)  # the other half is left to the prompt
    recipe = recipe.with_defaults(
        {
            "data.max_new_tokens": min(reply_length(hidden_size, thinks), longest_reply),
            "data.max_length": sample_length(hidden_size, thinks),
            "drafter.depth": draft_depth(recipe, hidden_size, is_mixture),
            "eval.max_new_tokens": min(evaluation_length(hidden_size, thinks), longest_reply),
        }
    )
    recipe = recipe.with_value("data.max_length", min(recipe.data.max_length, target.max_positions))
    return recipe.sized_for(hidden_size, target.vocab_size)


def with_resolved_defaults(recipe: Recipe, given: Recipe) -> Recipe:
    """Return the recipe with the method's defaults too, and each value that `given` left open marked as one."""
    complete = recipe.with_method_defaults()
    for key in recipe.foreign_keys():  # a key that the method does not take stays as it was
        complete = complete.with_value(key, recipe.value(key))
    defaults = {}
    for key in filled_keys():
        value = complete.value(key)
        if value is not None and not given.is_given(key):
            defaults[key] = value
    return complete.marked(defaults)
