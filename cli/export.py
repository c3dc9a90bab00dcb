"""`drafthead export`: write any drafter for an engine, with the settings and the evaluation that came with it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from drafthead.cli.reporting import Reporter
from drafthead.configs.loader import override_export
from drafthead.configs.wandb_mode import wandb_mode
from drafthead.errors import InputError
from drafthead.export.exporter import Export, export_drafter
from drafthead.export.opening import open_drafter
from drafthead.export.provenance.stored import stored_settings
from drafthead.export.publish import Publication, require_publishable
from drafthead.export.wandb_reference import PREFIX
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.train.wandb_artifacts import describe_drafter, upload_export, use_drafter
from drafthead.train.wandb_run import WandbRun


def open_and_export(
    path: str,
    engine: str,
    output: Path,
    *,
    overrides: Sequence[str],
    target: str | None,
    evaluation: Path | None,
    target_embedding: bool,
    publication: Publication | None,
    push_to_wandb: bool = False,
) -> Export:
    """Export the drafter at `path`. `overrides` change the `export` settings that are stored with it."""
    if publication:
        require_publishable(publication)  # before any work
    reporter = _reporter_for_push(path) if push_to_wandb else None
    drafter = open_drafter(path, target, target_embedding=target_embedding)
    settings = override_export(stored_settings(drafter, engine), overrides)
    export = export_drafter(
        drafter, engine, output, settings=settings, target=target, evaluation=evaluation, publication=publication
    )
    if reporter is None:
        return export
    note = reporter.send(lambda run: _push(run, drafter, export.folder))
    return replace(export, cautions=[*export.cautions, str(note)])


def _reporter_for_push(path: str) -> Reporter:
    """Return where the export is uploaded to. The flag asks for that even if the drafter's run logged nothing."""
    reporter = Reporter.for_drafter(path, "export", choice=None)
    if reporter.settings.wandb == "off":
        reporter = Reporter.for_drafter(path, "export", choice="auto")
    if wandb_mode(reporter.settings.wandb) is None:
        raise InputError(
            "--push-to-wandb needs W&B, which is disabled or has no login",
            "Run `wandb login`, and set WANDB_MODE to `online` or `offline`.",
        )
    return reporter


def _push(run: WandbRun, drafter: TrainedDrafter, folder: Path) -> str:
    """Upload the export in a folder, and return the sentence that tells the user so."""
    run.set_config({"exported": describe_drafter(drafter)})
    use_drafter(run, drafter)
    name = upload_export(run, drafter, folder)
    if run.is_online:
        return f"It is in W&B as {PREFIX}{run.run.entity}/{run.run.project}/{name}."
    return f"It will be in W&B as {name} once you have run `wandb sync`."
