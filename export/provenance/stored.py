"""The settings and the evaluation that come with a drafter: those of its export, or of the run that it lies in."""

from pathlib import Path

from drafthead.configs.loader import read_recipe
from drafthead.configs.sections.export import Engine, ExportSettings
from drafthead.errors import InputError
from drafthead.export.manifest import Manifest, Measurement
from drafthead.export.provenance.measured import EVALUATION, read_measurement
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.files.hub import Repository
from drafthead.run_dir import RunFolder

UNPREDICTED: dict[str, object] = {
    **dict.fromkeys(["best_depth", "prediction", "tree_prediction", "pays", "heads_prediction"]),
    "chain_predictions": [],
}


def stored_settings(drafter: TrainedDrafter, engine: Engine) -> ExportSettings:
    manifest = _manifest(drafter)
    if manifest and manifest.engine == engine:
        return manifest.settings
    # A recipe.yaml beside someone else's checkpoint is another tool's.
    if drafter.folder and drafter.record.training and (recipe := RunFolder.holding(drafter.folder).recipe).exists():
        return read_recipe(recipe).export
    return ExportSettings()


def stored_measurement(drafter: TrainedDrafter, engine: Engine) -> Measurement | None:
    """Return the drafter's figures, with a predicted speed only if that is known to be for this engine's hardware."""
    if drafter.folder is None:
        return None
    manifest = _manifest(drafter)
    exported = manifest.measured if manifest else None
    if manifest and manifest.engine == engine and exported and exported.pays is not None:
        return exported
    evaluated = read_measurement(RunFolder.holding(drafter.folder).eval, drafter.fingerprint, engine)
    return evaluated or (exported.model_copy(update=UNPREDICTED) if exported else None)


def given_measurement(drafter: TrainedDrafter, engine: Engine, evaluation: Path) -> Measurement:
    """`evaluation` is an `eval.json`, or its folder."""
    folder = evaluation.parent if evaluation.name == EVALUATION else evaluation
    if measured := read_measurement(folder, drafter.fingerprint, engine):
        return measured
    raise InputError(f"{evaluation} holds no evaluation of this drafter", "Write one with `drafthead eval --output`.")


def _manifest(drafter: TrainedDrafter) -> Manifest | None:
    return Manifest.of(Repository(str(drafter.folder.resolve()))) if drafter.folder else None
