"""What a tracker is told before the first step: the settings that were chosen, and the size of the data."""

from drafthead.configs.schema import Recipe
from drafthead.data.context import RunContext
from drafthead.data.prepare import SELF_WRITTEN_SAMPLES, PreparedData
from drafthead.data.splits.splitter import measured_count
from drafthead.models.device import process_state
from drafthead.train.sampler import micro_batch_tokens


def resolved_recipe(context: RunContext) -> Recipe:
    """Return the recipe with those defaults too that a saved one leaves open, as they follow the data or machine."""
    recipe = context.recipe
    split = context.selection.split
    if recipe.data.sources:
        data = recipe.data.with_nones_filled(
            max_samples=len(split.train), validation_samples=len(split.validation), held_out_samples=len(split.held_out)
        )
    else:
        num_samples = recipe.data.max_samples or SELF_WRITTEN_SAMPLES
        data = recipe.data.with_nones_filled(
            max_samples=num_samples, validation_samples=measured_count(None, num_samples), held_out_samples=0
        )
    return recipe.changed(
        target=recipe.target.with_nones_filled(revision=context.target.files.facts.revision),
        data=data,
        drafter=recipe.drafter.with_nones_filled(taps=list(context.drafter.taps) or None),
        train=recipe.train.changed(micro_batch_tokens=micro_batch_tokens(recipe.train, process_state().device)),
    )


def data_statistics(data: PreparedData) -> dict[str, float]:
    """Return the numbers that describe prepared data. The reasons for skipping are left out, as they quote files."""
    counts = data.counts
    statistics = {name: value for name, value in counts.model_dump().items() if isinstance(value, int | float)}
    return statistics | {
        "written_replies": data.written_replies,
        "skipped": sum(counts.skipped.values()),
        "documents": len(data.train),
        "longest_document": max(data.train.lengths, default=0),
        "validation_documents": len(data.validation),
        "validation_tokens": sum(data.validation.lengths),
    }
