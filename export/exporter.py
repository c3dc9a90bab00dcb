"""The export stage: write, check, read back, compare, and only then rename into place."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from drafthead.configs.engines import Serving
from drafthead.configs.schema import Engine, ExportSettings
from drafthead.errors import CheckError, InputError
from drafthead.export import formats, kubernetes, merged_target
from drafthead.export.artifact import NXDI_HEADS, Artifact
from drafthead.export.card import card
from drafthead.export.check import check_files
from drafthead.export.findings import Finding
from drafthead.export.launch import CHAT_TEMPLATE, MERGED, Launch
from drafthead.export.manifest import MANIFEST, Manifest, Measurement
from drafthead.export.neuron_config import NEURON_CONFIG
from drafthead.export.neuron_trees import EAGLE_TREE, MEDUSA_TREE
from drafthead.export.opening import load_export
from drafthead.export.proof import require_same_proposals
from drafthead.export.served import choose_drafting, drafting_cautions
from drafthead.files import read_text, remove, staged, user_path, write_text
from drafthead.models.adapter import FOLDER as ADAPTER
from drafthead.models.identity import sample
from drafthead.models.target_files import TargetFiles
from drafthead.models.trained import CONFIG, WEIGHTS, TrainedDrafter

CARD = "README.md"
SERVE_MERGED = (
    f"It drafts for the target with an adapter merged in, which is in `{MERGED}`. `{ADAPTER}` holds that alone."
)
FILES = {
    MANIFEST,
    CARD,
    CONFIG,
    WEIGHTS,
    CHAT_TEMPLATE,
    NEURON_CONFIG,
    NXDI_HEADS,
    MEDUSA_TREE,
    EAGLE_TREE,
    MERGED,
    ADAPTER,
    *kubernetes.MANIFESTS.values(),
}


@dataclass(frozen=True)
class Export:
    folder: Path
    serve_command: str
    cautions: list[str]


def export_drafter(
    drafter: TrainedDrafter,
    engine: Engine,
    output: str | Path,
    *,
    settings: ExportSettings | None = None,
    target: str | None = None,
    measured: Measurement | None = None,
) -> Export:
    """Write the folder that `engine` serves. An earlier export there is replaced whole.

    `target` takes the place of the recorded one, which may have moved. `measured` decides the depth or the tree, and
    goes on the model card.
    """
    drafter, folder = _serving_with(drafter, target), user_path(output)
    serving, launch = _plan(drafter, engine, settings, folder, measured)
    _require_replaceable(folder)
    weights = {name: tensor.cpu() for name, tensor in drafter.network.state_dict().items()}
    with staged(folder) as partial:
        partial.mkdir()
        if drafter.adapter:
            merged_target.write(drafter, partial)
        lender = cache(lambda: _lender(drafter, partial))
        formats.ENGINES[engine].write(drafter.network.config, weights, lender, serving, partial)
        _complete(partial, drafter, _manifest(drafter, serving, measured, Artifact(partial)), launch)
        if flaw := _flaw(written := Artifact(partial)):
            raise CheckError(f"The export failed its check, and was not written: {flaw.problem}", flaw.cure)
        require_same_proposals(drafter.network, load_export(written).network)
    return Export(folder, launch.command, launch.cautions)


def kept_export(
    drafter: TrainedDrafter, engine: Engine, folder: Path, settings: ExportSettings, measured: Measurement
) -> Export | None:
    """The export in this folder, if it is sound and of this drafter."""
    serving, launch = _plan(drafter, engine, settings, folder, measured)
    try:
        artifact = Artifact(folder.resolve())
        stored, manifest = artifact.manifest, _manifest(drafter, serving, measured, artifact)
        if stored is None or stored.model_copy(update={"measured": manifest.measured}) != manifest or _flaw(artifact):
            return None
        text = read_text(folder / CARD) if (folder / CARD).exists() else ""
    except InputError:
        return None
    # The user's edits stay, unless the folder has moved and left the card's command wrong.
    if launch.command not in text or (stored != manifest and text == card(drafter, stored, launch)):
        remove(folder / CARD)
    _complete(folder, drafter, manifest, launch)
    return Export(folder, launch.command, launch.cautions)


def _flaw(artifact: Artifact) -> Finding | None:
    assert artifact.manifest is not None
    return next((found for found in check_files(artifact, artifact.manifest.engine) if found.severity == "error"), None)


def _lender(drafter: TrainedDrafter, export: Path) -> TargetFiles:
    """The target whose tensors are copied. The proof could not tell another model's from the right ones."""
    files = drafter.record.target_files(str(export / MERGED) if drafter.adapter else None)
    drafter.compare(files.identity(with_embedding=True))
    return files


def _serving_with(drafter: TrainedDrafter, target: str | None) -> TrainedDrafter:
    if target is None:
        return drafter
    files = drafter.record.target_files(target)
    own, given = drafter.record.target, files.identity(with_embedding=files.repository.is_local and bool(files.weights))
    drafter.compare(given)
    moved = own.model_copy(update=files.facts.model_dump())
    return replace(drafter, record=drafter.record.model_copy(update={"target": moved}))


def _plan(
    drafter: TrainedDrafter, engine: Engine, settings: ExportSettings | None, folder: Path, measured: Measurement | None
) -> tuple[Serving, Launch]:
    if engine not in formats.ENGINES:
        raise InputError(
            f"There is no export for the engine `{engine}`", f"Choose one of: {', '.join(formats.ENGINES)}."
        )
    config, record = drafter.network.config, drafter.record
    own = ExportSettings.model_validate({"engines": [engine], engine: (settings or ExportSettings()).of(engine)})
    serving = Serving(engine, own, config.method, record.target, config.shape, record.generation.temperature > 0)
    if refusal := serving.obstacle(trained=True):
        raise refusal
    serving = replace(serving, drafting=choose_drafting(serving, config.depth, measured))
    launch = formats.ENGINES[engine].launch(drafter, serving, folder.resolve())
    if record.adapter:
        cautions = [SERVE_MERGED, *([str(drafter.drift)] if drafter.drift else [])]
    else:
        cautions = list(map(str, formats.ENGINES[engine].target_findings(record.target_files, serving)))
    return serving, replace(launch, cautions=[*launch.cautions, *drafting_cautions(serving, measured), *cautions])


def _manifest(drafter: TrainedDrafter, serving: Serving, measured: Measurement | None, written: Artifact) -> Manifest:
    config = formats.view(written, serving).config
    return Manifest(
        engine=serving.engine,
        settings=serving.settings,
        record=drafter.record,
        # The name alone, as the manifest may be published.
        measured=measured
        and measured.model_copy(update={"prompt_set": measured.prompt_set and Path(measured.prompt_set).name}),
        drafter=config.model_copy(update={"depth": drafter.network.config.depth}),
        drafting=serving.drafting,
        samples={name: sample(tensor) for name, tensor in written.weights.items()},
        merged_target=merged_target.fingerprint(written.repository),
    )


def _complete(folder: Path, drafter: TrainedDrafter, manifest: Manifest, launch: Launch) -> None:
    """Write the manifest, and whichever of the other papers are missing."""
    papers = kubernetes.manifests(drafter.record, launch.deployment) if launch.deployment else {}
    papers |= {CHAT_TEMPLATE: drafter.record.chat_template} if drafter.record.chat_template else {}
    for name, text in (papers | {CARD: card(drafter, manifest, launch)}).items():
        if not (folder / name).exists():
            write_text(folder / name, text)
    manifest.write(folder / MANIFEST)


def _require_replaceable(folder: Path) -> None:
    if folder.resolve() == Path.cwd():
        raise InputError("An export is renamed into place, so it cannot be the working directory", "Name a subfolder.")
    names = {path.name for path in folder.iterdir()} - {".DS_Store"} if folder.is_dir() else set()
    if folder.is_file() or (names and not (MANIFEST in names and names <= FILES)):
        raise InputError(
            f"{folder} holds files that are not part of an export, and they would be lost",
            "Move them away, or export to a new folder.",
        )
