"""The defaults that follow the target's size. They are what the shipped recipes choose."""

from drafthead.configs.engines import TargetFacts
from drafthead.configs.methods import METHOD_KEYS
from drafthead.configs.schema import SIZED_KEYS, SMALL_WIDTH, Recipe

# The keys that a run fills in. A saved recipe marks which of them were defaults.
FILLED_KEYS = (
    *("data.max_new_tokens", "data.max_length", "eval.max_new_tokens", "export.engines"),
    *("drafter.method", "drafter.depth", "drafter.taps", "drafter.norms"),
    *SIZED_KEYS,
    *METHOD_KEYS,
)


def evaluation_length(hidden_size: int, thinks: bool = False) -> int:
    """Return the longest reply of an evaluation. Of a model that thinks first, a short one would be all thinking."""
    return 2048 if thinks or hidden_size > SMALL_WIDTH else 128


def reply_length(hidden_size: int, thinks: bool) -> int:
    """Return the longest reply that is written for training."""
    return 2048 if thinks or hidden_size > SMALL_WIDTH else 512


def sample_length(hidden_size: int, thinks: bool) -> int:
    """Return the longest sample, unless the data needs more."""
    return 8192 if thinks or hidden_size > SMALL_WIDTH else 2048


def draft_depth(recipe: Recipe, hidden_size: int, is_mixture: bool) -> int:
    """A draft costs little beside a large target, but each one wakes more of a mixture's experts."""
    is_medusa = recipe.drafter.method == "medusa"
    if is_medusa and "nxdi" in recipe.export.engines and recipe.export.nxdi.depth:  # it runs all heads
        return recipe.export.nxdi.depth
    if hidden_size <= SMALL_WIDTH or is_mixture:
        return 3
    return 4 if is_medusa else 5


def with_size_defaults(recipe: Recipe, target: TargetFacts, is_mixture: bool, thinks: bool) -> Recipe:
    """Fill in the defaults that follow the target. A reply leaves half of its positions to the prompt."""
    width, longest_reply = target.hidden_size, max(target.max_positions // 2, 2)
    recipe = recipe.with_defaults(
        {
            "data.max_new_tokens": min(reply_length(width, thinks), longest_reply),
            "data.max_length": sample_length(width, thinks),
            "drafter.depth": draft_depth(recipe, width, is_mixture),
            "eval.max_new_tokens": min(evaluation_length(width, thinks), longest_reply),
        }
    )
    recipe = recipe.with_value("data.max_length", min(recipe.data.max_length, target.max_positions))
    return recipe.sized_for(width, target.vocab_size)


def resolved(recipe: Recipe, given: Recipe) -> Recipe:
    """Fill in the method's defaults too, and mark every value that the `given` recipe left open as a default."""
    whole = recipe.with_method_defaults()
    for key in recipe.foreign_keys():
        whole = whole.with_value(key, recipe.value(key))
    filled = {key: whole.value(key) for key in FILLED_KEYS if not given.is_given(key)}
    return whole.marked({key: value for key, value in filled.items() if value is not None})
