"""The trials of a W&B sweep, which all start from one recipe but must not share its run folder."""

import os

from drafthead.configs.schema import Recipe
from drafthead.run_dir import RunFolder

TRIALS_FOLDER = "trials"


def for_trial(recipe: Recipe) -> Recipe:
    """Return the recipe with a run folder for this trial and data for all, if a sweep's agent started this process."""
    trial = os.environ.get("WANDB_RUN_ID")
    if not (trial and os.environ.get("WANDB_SWEEP_ID")):
        return recipe
    if trial in recipe.output:  # the user has seen to it, or this is the trial's saved recipe
        return recipe
    run = RunFolder(recipe.output)
    data = recipe.data.with_nones_filled(folder=str(run.data))
    return recipe.changed(output=str(run.root / TRIALS_FOLDER / trial), data=data)
