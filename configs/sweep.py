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
    trials = RunFolder(run.root / TRIALS_FOLDER)
    # A run that is there has replies already. Without one, its `data` must stay free for a run that comes later.
    shares_with_run = run.recipe.exists() and run.data.is_dir() and not trials.data.exists()
    data = recipe.data.with_nones_filled(folder=str(run.data if shares_with_run else trials.data))
    return recipe.changed(output=str(trials.root / trial), data=data)
