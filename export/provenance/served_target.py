"""The target that an export is for: where it is, and whether it still has the weights that were trained for."""

from dataclasses import replace
from pathlib import Path

import torch

from drafthead.configs.sections.target import TargetSettings
from drafthead.export.manifest import Manifest, Measurement
from drafthead.export.provenance import known_targets
from drafthead.export.provenance.known_targets import KnownTarget
from drafthead.export.provenance.local_paths import PLACEHOLDER, is_folder, public_name
from drafthead.files import digest
from drafthead.models.drafters.checkpoint import CONFIG, Record, TrainedDrafter, read_model
from drafthead.models.files.hub import Repository
from drafthead.models.files.weights import Weights
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.fingerprint import TargetIdentity, sample
from drafthead.models.target.model import load_target
from drafthead.run_dir import RunFolder

MEASURE_AGAIN = "Run `drafthead eval --output DIR` with this target, and export again with `--evaluation DIR`."


def renamed(record: Record, model: str) -> Record:
    """Return the record with another name or place for its target."""
    return record.model_copy(update={"target": record.target.model_copy(update={"model": model})})


def is_missing(record: Record) -> bool:
    return is_folder(record.target.model) and not Path(record.target.model).exists()


def located(manifest: Manifest, export: Path) -> Record:
    """Return an export's record, with the place of its local target if this user's notes or its run know it."""
    record = manifest.record
    if not record.target.model.startswith(PLACEHOLDER):
        return record
    known = known_targets.recall(manifest.target_key)
    places = [known.folder] if known else []
    run = RunFolder.holding(export)
    if run.export == export.parent and (run.drafter / CONFIG).exists():
        trained_for = read_model(Record, run.drafter / CONFIG).target
        if trained_for.fingerprint == record.target.fingerprint:
            places.append(trained_for.model)
    existing = [place for place in places if Path(place).exists()]
    return renamed(record, [*existing, *places, f"/{record.target.model}"][0])


def key_for(record: Record) -> str | None:
    """Return the key by which an export finds its local target again."""
    folder = record.target.model
    if not is_folder(folder) or is_missing(record):
        return None
    return known_targets.key_of(folder) or known_targets.remember(KnownTarget(folder=folder))


def note_as_loaded(identity: TargetIdentity) -> None:
    """Note the fingerprints of a local model that was just loaded, so that no later export loads it to compare."""
    if is_folder(identity.model) and (weights := Weights(Repository(identity.model))):
        fingerprints = sorted(_fingerprints(identity))
        known_targets.remember(
            KnownTarget(folder=identity.model, files=weights.fingerprint(), fingerprints=fingerprints)
        )


def moved_to(drafter: TrainedDrafter, target: str) -> TrainedDrafter:
    """Return the drafter with `target` in the place of its recorded one. Another model is refused."""
    files = drafter.record.target_files(target)
    _require_kin(drafter, files)
    moved = drafter.record.target.model_copy(update=files.facts.model_dump())
    return replace(drafter, record=drafter.record.model_copy(update={"target": moved}))


def confirm(
    drafter: TrainedDrafter, target: str | None, measured: Measurement | None
) -> tuple[TrainedDrafter, Measurement | None, list[str]]:
    """Compare the target as it is now with the one that was trained for, and with the one that was measured.

    Return the drafter for that target, the measurement if it holds for it, and cautions.
    """
    recorded = drafter.record.target
    if target:
        drafter = moved_to(drafter, target)
    served, name = drafter.record.target, public_name(drafter.record.target.model)
    trained_for = _fingerprints(recorded)
    measured_on = {measured.target_fingerprint} if measured and measured.target_fingerprint else trained_for
    present = _present_fingerprints(drafter.record) if measured_on else set()
    if present and not present & trained_for:
        _require_kin(drafter, TargetFiles(served.model))
    elif present and not served.remote_code:  # the same weights may have been given another tokenizer
        drafter.compare(TargetFiles(served.model).identity())
    if not present and (served.model, served.revision) == (recorded.model, recorded.revision):
        present = trained_for  # a revision on the Hub never changes, and a missing folder tells nothing

    cautions = []
    if present & trained_for:
        present |= trained_for
    elif trained_for:
        how = "differ from" if present else "were not compared with"
        cautions.append(
            f"The weights of {name} {how} those that this drafter was trained for. "
            "Output stays correct, but acceptance may be lower."
        )
    # An export with an adapter serves the model that it merges itself, and only from the right weights.
    if measured is None or drafter.adapter:
        return drafter, measured, cautions
    if present & measured_on or (not present and public_name(measured.target) == name):
        return drafter, measured, cautions
    cautions.append(f"Its evaluation is left out, as it is not known to be of these weights. {MEASURE_AGAIN}")
    return drafter, None, cautions


def _require_kin(drafter: TrainedDrafter, files: TargetFiles) -> None:
    drafter.compare(files.identity(with_embedding=files.repository.is_local and bool(files.weights)))


def _fingerprints(identity: TargetIdentity) -> set[str]:
    return {found for found in (identity.fingerprint, identity.float16_fingerprint) if found}


def _present_fingerprints(record: Record) -> set[str]:
    """Return those that the target would have if it were loaded now, or none if its weights are not on this machine."""
    model = record.target.model
    if not is_folder(model) or not (weights := Weights(Repository(model))):
        return set()
    known = known_targets.recall(known_targets.key_of(model))
    noted = set(known.fingerprints) if known and known.files == weights.fingerprint() else set()
    noted = noted if noted & _fingerprints(record.target) else set()  # others may be of another dtype or quantisation
    if noted and record.target.remote_code:  # opening it would need that code
        return noted
    files = TargetFiles(model)
    stored = set() if record.target_quantization else _fingerprints_of_files(files)
    if stored or noted:
        return stored or noted
    quantization = None if files.is_quantized else record.target_quantization
    settings = {"model": model, "dtype": record.target_dtype, "quantization": quantization}
    identity = load_target(TargetSettings.model_validate(settings), files).identity
    note_as_loaded(identity)
    return _fingerprints(identity)


def _fingerprints_of_files(files: TargetFiles) -> set[str]:
    """Return them from a few values of each stored tensor, or none if transformers converts tensors as it loads."""
    shapes = {name: tuple(weight.shape) for name, weight in files.skeleton.named_parameters()}
    stored = {name: files.weights.shape(name) for name in files.weights}
    if files.is_quantized or not shapes.items() <= stored.items():
        return set()
    casts = (None, torch.float16)
    samples = [[sample(tensor, cast=cast) for cast in casts] for tensor in map(files.weights.__getitem__, shapes)]
    return {digest(sorted(by_cast)) for by_cast in zip(*samples, strict=True)}
