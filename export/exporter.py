"""The export stage: write, check, read back, compare, and only then rename into place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from drafthead.configs.engines import Serving
from drafthead.configs.sections.export import Engine, ExportSettings
from drafthead.errors import CheckError, InputError, listed
from drafthead.export import merge_lora as merged_target
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.deploy import kubernetes
from drafthead.export.deploy.launch import CHAT_TEMPLATE, MERGED, Launch, Places
from drafthead.export.deploy.model_card import card
from drafthead.export.engines import registry as formats
from drafthead.export.engines.drafting import choose_drafting, drafting_cautions
from drafthead.export.findings import Finding
from drafthead.export.manifest import MANIFEST, Manifest, Measurement
from drafthead.export.opening import doubts, load_export
from drafthead.export.provenance import ownership, served_target
from drafthead.export.provenance.local_paths import public_place, remove_paths_from_configs, without_paths
from drafthead.export.provenance.ownership import CARD
from drafthead.export.provenance.stored import given_measurement, stored_measurement, stored_settings
from drafthead.export.roundtrip import require_same_proposals
from drafthead.files import staged, user_path, write_text
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.fingerprint import sample
from drafthead.models.target.lora import FOLDER as ADAPTER

SERVE_MERGED = (
    f"It drafts for the target with an adapter merged in, which is in `{MERGED}`. `{ADAPTER}` holds that alone."
)
KEPT_WITH_PATHS = (
    "This older export was left as it is, as you have changed it. Its card has the old figures, and its files name "
    "local folders: to publish it, export to a new folder."
)
TARGET_MISSING = "The target is not where the command says: export again with --target."


@dataclass(frozen=True)
class Export:
    folder: Path
    serve_command: str
    cautions: list[str]
    baseline_command: str  # serves the target without the drafter


@dataclass(frozen=True)
class _Plan:
    drafter: TrainedDrafter
    serving: Serving
    measured: Measurement | None
    cautions: list[str]  # beyond those of the engine's command

    def launch(self, places: Places) -> Launch:
        launch = formats.ENGINES[self.serving.engine].launch(self.drafter, self.serving, places)
        return replace(launch, cautions=[*launch.cautions, *self.cautions])

    def result(self, folder: Path, notes: Sequence[str]) -> Export:
        """`notes` are about this machine, and so are not on the card."""
        record = self.drafter.record
        launch = self.launch(Places.on_this_machine(record, folder.resolve()))
        missing = [TARGET_MISSING] if served_target.is_missing(record) else []
        return Export(folder, launch.command, [*launch.cautions, *missing, *notes], launch.baseline_command)


def export_drafter(
    drafter: TrainedDrafter,
    engine: Engine,
    output: str | Path,
    *,
    settings: ExportSettings | None = None,
    target: str | None = None,
    evaluation: str | Path | None = None,
    measured: Measurement | None = None,
) -> Export:
    """Write the folder that `engine` serves. An earlier export there is replaced, and no change of the user's is lost.

    `target` takes the place of the recorded one, which may have moved. The settings and the evaluation are by default
    those of the run or export that the drafter was opened from. `evaluation` names the folder of another, and
    `measured` gives its figures directly. They decide the depth or the tree, and go on the model card.
    """
    if engine not in formats.ENGINES:
        raise InputError(
            f"There is no export for the engine `{engine}`", f"Choose one of: {', '.join(formats.ENGINES)}."
        )
    ownership.require_replaceable(folder := user_path(output))
    if evaluation is not None:
        measured = given_measurement(drafter, engine, user_path(evaluation))
    drafter, measured, cautions = served_target.confirm(
        drafter, target, measured or stored_measurement(drafter, engine)
    )
    plan = _plan(drafter, engine, settings or stored_settings(drafter, engine), measured, [*cautions, *doubts(drafter)])
    with staged(folder) as partial:
        _write(plan, partial)
        if flaw := _flaw(written := Artifact(partial)):
            raise CheckError(f"The export failed its check, and was not written: {flaw.problem}", flaw.cure)
        require_same_proposals(drafter.network, load_export(written).network)
        ownership.require_replaceable(folder)  # again, as merging a large target takes a while
        saved = ownership.save_edits(folder)
    notes = [f"The earlier export is kept in {saved}, with any edits of yours."]
    return plan.result(folder, notes if saved else [])


def kept_export(
    drafter: TrainedDrafter, engine: Engine, folder: Path, settings: ExportSettings, measured: Measurement | None
) -> Export | None:
    """Return the export in this folder, if it is sound and of this drafter, whose run has just read its target.

    Its card and manifests are brought up to date, except for those that the user has edited.
    """
    served_target.note_as_loaded(drafter.record.target)
    plan = _plan(drafter, engine, settings, measured, [])
    try:
        artifact = Artifact(folder.resolve())
        stored, manifest = artifact.manifest, _manifest(plan, artifact)
        if stored is None or _essentials(stored) != _essentials(manifest) or _flaw(artifact):
            return None
    except InputError:
        return None
    foreign, papers = ownership.foreign_files(folder), _papers(plan, manifest)
    edited = [name for name in papers if name in foreign]
    notes = [f"Your edits to {listed(edited)} were kept. Delete a file to have it written with the present figures."]
    if stored.files is None:
        if edited or ownership.added_files(folder):
            return plan.result(folder, [KEPT_WITH_PATHS])
        return None  # it is written anew, with checksums and without local paths
    refreshed = _write_papers(folder, {name: text for name, text in papers.items() if name not in foreign})
    manifest.model_copy(update={"files": stored.files | refreshed}).write(folder / MANIFEST)
    return plan.result(folder, notes if edited else [])


def _plan(
    drafter: TrainedDrafter, engine: Engine, settings: ExportSettings, measured: Measurement | None, cautions: list[str]
) -> _Plan:
    config, record = drafter.network.config, drafter.record
    own = ExportSettings.model_validate({"engines": [engine], engine: settings.of(engine)})
    serving = Serving(engine, own, config.method, record.target, config.shape, record.generation.temperature > 0)
    if refusal := serving.obstacle(trained=True):
        raise refusal
    serving = replace(serving, drafting=choose_drafting(serving, config.depth, measured))
    if record.adapter:
        about_target = [SERVE_MERGED, *([str(drafter.drift)] if drafter.drift else [])]
    else:
        about_target = list(map(str, formats.ENGINES[engine].target_findings(record.target_files, serving)))
    if record.target_quantization:
        about_target.append(
            f"It was trained and measured on the target in {record.target_quantization}, and the command serves the "
            "target unquantised, where acceptance may differ."
        )
    return _Plan(drafter, serving, measured, [*cautions, *drafting_cautions(serving, measured), *about_target])


def _write(plan: _Plan, folder: Path) -> None:
    drafter, serving = plan.drafter, plan.serving
    folder.mkdir()
    if drafter.adapter:
        merged_target.write(drafter, folder)
    weights = {name: tensor.cpu() for name, tensor in drafter.network.state_dict().items()}
    lender = cache(lambda: _lender(drafter, folder))
    formats.ENGINES[serving.engine].write(drafter.network.config, weights, lender, serving, folder)
    remove_paths_from_configs(folder)
    manifest = _manifest(plan, Artifact(folder))
    _write_papers(folder, _papers(plan, manifest))
    manifest.model_copy(update={"files": ownership.checksums(folder)}).write(folder / MANIFEST)


def _flaw(artifact: Artifact) -> Finding | None:
    assert artifact.manifest is not None
    return next((found for found in check_files(artifact, artifact.manifest.engine) if found.severity == "error"), None)


def _lender(drafter: TrainedDrafter, export: Path) -> TargetFiles:
    """The target whose tensors are copied. The proof could not tell another model's from the right ones."""
    files = drafter.record.target_files(str(export / MERGED) if drafter.adapter else None)
    drafter.compare(files.identity(with_embedding=True))
    return files


def _manifest(plan: _Plan, written: Artifact) -> Manifest:
    drafter, serving, measured = plan.drafter, plan.serving, plan.measured
    config = formats.view(written, serving).config
    if measured and measured.prompt_set:
        measured = measured.model_copy(update={"prompt_set": Path(measured.prompt_set).name})
    manifest = Manifest(
        engine=serving.engine,
        settings=serving.settings,
        record=drafter.record,
        measured=measured,
        drafter=config.model_copy(update={"depth": drafter.network.config.depth}),
        drafting=serving.drafting,
        samples={name: sample(tensor) for name, tensor in written.weights.items()},
        merged_target=merged_target.fingerprint(written.repository),
        target_key=served_target.key_for(drafter.record),
    )
    return _publishable(manifest)


def _publishable(manifest: Manifest) -> Manifest:
    record = served_target.renamed(manifest.record, public_place(manifest.record.target.model))
    return Manifest.model_validate(without_paths(manifest.model_copy(update={"record": record}).model_dump()))


def _essentials(manifest: Manifest) -> dict[str, object]:
    """Return what cannot change without writing the export anew."""
    return _publishable(manifest).model_dump(exclude={"measured", "target_key", "files"})


def _papers(plan: _Plan, manifest: Manifest) -> dict[str, str]:
    """Return the text of the card, the Kubernetes manifests and the chat template, by their file names."""
    drafter, record = plan.drafter, plan.drafter.record
    launch = plan.launch(Places.on_the_card(drafter))
    papers = {CARD: card(drafter, manifest, launch)}
    if launch.deployment:
        papers |= kubernetes.manifests(record, launch.deployment)
    if record.chat_template:
        papers[CHAT_TEMPLATE] = record.chat_template
    return papers


def _write_papers(folder: Path, papers: dict[str, str]) -> dict[str, str]:
    """Write the files, and return their checksums."""
    for name, text in papers.items():
        write_text(folder / name, text)
    return {name: ownership.checksum(folder / name) for name in papers}
