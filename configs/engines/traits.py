"""How a refusal speaks of a drafter's traits, which are its departures from the plain method."""

from collections.abc import Collection
from typing import get_args

from drafthead.configs.methods import Norm

# For the traits whose names do not explain them.
MEANINGS = {
    "any_top_k": "a number of candidates that is no power of two",
    "mixed_causality": "causal layers beside others",
    "mixed_windows": "layers with different windows",
    "other_first_slot": "sample_from_anchor is not its method's usual one",
    "reduced_vocabulary": "a head for only some of the tokens",
    "scaled_ends": "a scale or a cap on its embedding or its logits",
    "separate_head": "a trained head in place of the target's",
}
# The recipe key that gives a new drafter each trait. Any trait may also come with the drafter of `drafter.init`.
RECIPE_KEYS = {
    **dict.fromkeys(get_args(Norm), "drafter.norms"),
    "any_top_k": "drafter.selector_top_k",
    "reduced_vocabulary": "drafter.reduced_head",
    "separate_head": "drafter.reduced_head",
    "tap_count": "drafter.taps",
}


def describe_traits(traits: Collection[str]) -> str:
    """Return the names of these traits, with the meaning of any that needs it."""
    return ", ".join(f"{trait} ({MEANINGS[trait]})" if trait in MEANINGS else trait for trait in sorted(traits))


def cure_for_traits(traits: Collection[str]) -> str:
    """Return how to train a drafter that has none of these traits."""
    keys = sorted({RECIPE_KEYS[trait] for trait in traits if trait in RECIPE_KEYS})
    return f"Train a drafter with {' and '.join([*keys, 'drafter.init'])} unset."
