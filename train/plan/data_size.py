"""What `plan` says about how much data is enough: the run's own forecast, or else the sizes that others published."""

from drafthead.run_dir import RunFolder
from drafthead.train.plan.meta_run import MetaRun

# Conversations that published drafters were trained on, by their authors' papers and model cards.
PUBLISHED_SIZES = {"EAGLE": 68_000, "EAGLE-3": 532_000, "speculators' for Qwen3-8B": 508_000}
SMALL_SHARE = 0.1  # of the smallest published size


def data_size_note(run: MetaRun) -> str:
    """Return a note on the amount of training data."""
    forecast = RunFolder(run.recipe.output).forecast_result
    if forecast.exists():
        return f"How much data is enough: see this run's forecast, in {forecast}."
    sizes = ", ".join(f"{count:,} ({name})" for name, count in PUBLISHED_SIZES.items())
    is_small = run.workload.train.samples < SMALL_SHARE * min(PUBLISHED_SIZES.values())
    caution = " This run has far fewer, so expect a weaker drafter." if is_small else ""
    return (
        f"Published drafters were trained on these numbers of conversations: {sizes}.{caution} "
        "`drafthead forecast` measures what more of your data would give."
    )
