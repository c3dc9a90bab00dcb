"""`drafthead export`: any drafter, with the settings and the evaluation that came with it."""

from collections.abc import Sequence
from pathlib import Path

from drafthead.cli.evaluating import measurement, recipe_of
from drafthead.configs.loader import override_export
from drafthead.configs.schema import Engine, ExportSettings
from drafthead.errors import InputError
from drafthead.eval.result import FILE_NAME, Evaluation
from drafthead.export.exporter import Export, export_drafter
from drafthead.export.manifest import Manifest, Measurement
from drafthead.export.opening import open_drafter
from drafthead.layout import RunFolder
from drafthead.models.repository import Repository
from drafthead.models.trained import TrainedDrafter


def convert(
    path: str, engine: Engine, output: Path, overrides: Sequence[str], target: str | None, evaluation: Path | None
) -> Export:
    drafter, run = open_drafter(path, target), RunFolder.holding(Path(path))
    manifest, recipe = Manifest.of(Repository.at(path)), recipe_of(run)
    settings = recipe.export if recipe else ExportSettings()
    settings = manifest.settings if manifest and manifest.engine == engine else settings
    if evaluation is None:
        measured = manifest.measured if manifest else _measurement(drafter, run.eval)
    elif not (measured := _measurement(drafter, evaluation.parent if evaluation.name == FILE_NAME else evaluation)):
        raise InputError(
            f"{evaluation} holds no evaluation of this drafter", "Write one with `drafthead eval --output`."
        )
    settings = override_export(settings, overrides)
    return export_drafter(drafter, engine, output, settings=settings, target=target, measured=measured)


def _measurement(drafter: TrainedDrafter, folder: Path) -> Measurement | None:
    stored = Evaluation.load(folder, drafter.fingerprint)
    return measurement(stored) if stored else None
