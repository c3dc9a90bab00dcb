"""`drafthead data`: prepare a recipe's data, and show or save it."""

from pathlib import Path
from typing import Annotated

import typer

from drafthead.cli import flags
from drafthead.cli.terminal import TerminalProgress, print_json
from drafthead.configs.loader import load_recipe
from drafthead.files import user_path
from drafthead.run_dir import RunFolder, locked
from drafthead.signals import stopping_at_once


def data(
    name: flags.RecipeName,
    overrides: flags.Overrides = None,
    show: Annotated[
        int, typer.Option(min=0, help="Print this many samples, with the tokens that the drafter learns from marked.")
    ] = 0,
    save_dataset: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Also save the conversations there, as a `datasets` dataset.")
    ] = None,
    force: flags.Force = False,
    as_json: flags.AsJson = False,
) -> None:
    """Read the prompts and have the target answer them."""
    recipe = load_recipe(name, overrides or [])
    dataset_folder = user_path(save_dataset) if save_dataset else None
    progress = TerminalProgress()
    with stopping_at_once(), locked(recipe.output):
        from drafthead.cli import summaries
        from drafthead.data import saved_dataset
        from drafthead.data.prepare import planned_shards, prepare_data
        from drafthead.models import ranks
        from drafthead.train.warm_start import plan_run

        if dataset_folder:
            saved_dataset.require_free(recipe, dataset_folder)
        context = plan_run(recipe)
        prepared = prepare_data(context, force, progress)
        if dataset_folder:
            pool, jobs = planned_shards(context)
            ranks.run_on_first_rank(lambda: saved_dataset.save_dataset(context, pool, jobs, dataset_folder))
            progress.note(f"The dataset is in {dataset_folder}.")
    summaries.show_samples(prepared, show, stderr=as_json)
    if as_json:
        print_json(prepared.counts.model_dump() | {"written_replies": prepared.written_replies})
    else:
        summaries.show_data(prepared, RunFolder(recipe.output))
