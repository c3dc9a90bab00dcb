"""What `plan` says about how much data is enough: the run's own forecast, or else the sizes that others published."""

from drafthead.configs.methods import PUBLISHED_SIZES
from drafthead.files import read_versioned
from drafthead.run_dir import RunFolder
from drafthead.train.plan.meta_run import MetaRun

SMALL_SHARE = 0.1  # of the smallest published size


def data_size_note(run: MetaRun) -> str:
    """Return a note on the amount of training data."""
    forecast = RunFolder(run.recipe.output).forecast_result
    if forecast.exists() and read_versioned(forecast).get("measured"):
        return f"How much data is enough: see this run's forecast, in {forecast}."
    sizes = ", ".join(f"{count:,} ({name})" for name, count in PUBLISHED_SIZES.items())
    is_small = run.workload.train.samples < SMALL_SHARE * min(PUBLISHED_SIZES.values())
    caution = " This run has far fewer, so expect a weaker drafter." if is_small else ""
    return (
        f"Published drafters were trained on these numbers of conversations: {sizes}.{caution} "
        "`drafthead forecast` measures what more of your data would give."
    )
