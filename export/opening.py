"""Open a drafter from any folder or hub repository that holds one."""

import shlex
from dataclasses import replace
from pathlib import Path

from drafthead.configs.engines import Serving, TargetFacts
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.check import EMBEDDING, embedding_findings, value_findings
from drafthead.export.engines import registry as formats
from drafthead.export.importers import registry as published
from drafthead.export.manifest import MANIFEST
from drafthead.export.provenance import served_target
from drafthead.export.state_dict import causal_lm as language_model
from drafthead.export.state_dict.adapter import OUR_LIMIT, StateDictAdapter, StateDictError
from drafthead.files import user_path
from drafthead.models.drafters.base import Drafter
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS, Record, TrainedDrafter
from drafthead.models.files.hub import Repository
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.lora import fetch_adapter
from drafthead.run_dir import RunFolder


def open_drafter(
    path: str | Path, target: str | None = None, revision: str | None = None, *, target_embedding: bool = False
) -> TrainedDrafter:
    """`path` is a run folder, the drafter folder inside one, an export, or someone else's checkpoint or hub id.

    `target` is needed for a checkpoint that does not name its own, and where a local target is not found.
    With `target_embedding`, a checkpoint's own embedding is left out, and the target's is used.
    """
    if folder := trained_folder(path):
        drafter = TrainedDrafter.load(folder.resolve())
    else:
        drafter = open_artifact(Artifact(path), target, revision, target_embedding)
    if target and served_target.is_missing(drafter.record) and user_path(target).is_dir():
        return served_target.moved_to(drafter, target)
    return drafter


def doubts(drafter: TrainedDrafter) -> list[str]:
    """Return notes on where someone else's checkpoint could mean something other than it was taken to."""
    if drafter.folder is None or drafter.record.training or drafter.network.config.method != "eagle3":
        return []
    return list(map(str, published.describe(Artifact(drafter.folder), drafter.record.target).doubts))


def open_artifact(
    artifact: Artifact, target: str | None, revision: str | None = None, target_embedding: bool = False
) -> TrainedDrafter:
    try:
        if artifact.manifest:
            return load_export(artifact, target_embedding)
        return _import(artifact, target, revision, target_embedding)
    except StateDictError as error:
        raise InputError(f"{artifact.place} cannot be read. {error.cause}", error.cure) from None


def trained_folder(path: str | Path) -> Path | None:
    """The folder in drafthead's own format that `path` is or holds."""
    run = RunFolder(path)
    if (run.drafter / CONFIG).exists():
        return run.drafter
    repository = Repository.at(path)
    if "format_version" in repository.json_object(CONFIG):
        fetch_adapter(repository)
        return (repository.find(WEIGHTS) or run.root / WEIGHTS).parent
    if run.recipe.exists() and not repository.find(CONFIG):
        command = shlex.join(["drafthead", "run", str(run.recipe), f"output={run.root}"])
        raise InputError(f"The run in {path} has no drafter yet", f"Finish it: {command}")
    return None


def load_export(artifact: Artifact, target_embedding: bool = False) -> TrainedDrafter:
    """As its engine would read it."""
    manifest = artifact.manifest
    assert manifest is not None
    layout = formats.view(
        artifact, Serving(manifest.engine, manifest.settings, artifact.method, manifest.record.target)
    )
    fetch_adapter(artifact.repository)
    folder = _folder(artifact, MANIFEST)
    record = served_target.located(manifest, folder)
    network = _load(_without_embedding(layout) if target_embedding else layout, artifact, record.target)
    return TrainedDrafter(network, record, record.read_adapter(folder), folder)


def _import(artifact: Artifact, target: str | None, revision: str | None, target_embedding: bool) -> TrainedDrafter:
    name = target or published.describe(artifact, None).target
    if not name or not isinstance(name, str):
        raise InputError(f"{artifact.place} does not say which model it drafts for", "Name it with --target.")
    try:
        identity = (files := TargetFiles(name, revision)).identity()
    except InputError as error:
        raise error if target else InputError(error.cause, "Name this drafter's target with --target.") from None
    layout = published.describe(artifact, identity)
    if layer := layout.config.layer:  # trainers write the length that they trained on
        limit = {"max_position_embeddings": max(layer["max_position_embeddings"], identity.max_positions)}
        layout = replace(layout, config=layout.config.model_copy(update={"layer": layer | limit}))
    if layout.config.language_model:
        layout = language_model.padded_for(layout, artifact, files)
    if target_embedding:
        layout = _without_embedding(layout)
    network = _load(layout, artifact, identity)
    _require_sound_values(artifact, layout, files)
    record = Record(target=identity, training=None, imported_from=artifact.repository.public_name)
    return TrainedDrafter(network, record, folder=_folder(artifact, artifact.weights.file))


def _folder(artifact: Artifact, file: str) -> Path:
    """Return where this file of the artifact lies, which for a hub id is in the cache."""
    return Path(str(artifact.repository.find(file))).parent


def _without_embedding(layout: StateDictAdapter) -> StateDictAdapter:
    if "own_embedding" not in layout.config.switches:
        return layout
    switches = tuple(switch for switch in layout.config.switches if switch != "own_embedding")
    config = layout.config.model_copy(update={"switches": switches})
    return replace(layout, config=config, ignored=f"{layout.ignored}|.*{EMBEDDING}")


def _require_sound_values(artifact: Artifact, layout: StateDictAdapter, target: TargetFiles) -> None:
    """Refuse the tensors that `check` would."""
    names = artifact.weights if layout.config.language_model else layout.shapes()
    findings = list(value_findings(artifact, names))
    if "own_embedding" in layout.config.switches and target.weights:
        findings += embedding_findings(artifact, target)
    if findings:
        raise InputError(f"{artifact.place} cannot be used. {findings[0].problem}", findings[0].cure)


def _load(layout: StateDictAdapter, artifact: Artifact, target: TargetFacts) -> Drafter:
    config = layout.config
    width = config.hidden_size if config.language_model else target.hidden_size
    if (config.hidden_size, config.vocab_size) != (width, target.vocab_size):
        ours, theirs = (f"width {own.hidden_size} and {own.vocab_size} tokens" for own in (config, target))
        raise InputError(
            f"{artifact.place} is for a model of {ours}, and {target.model} has {theirs}", "Name its own with --target."
        )
    if config.taps and config.taps[-1] > target.num_layers:
        raise InputError(
            f"The taps {list(config.taps)} of {artifact.place} pass the {target.num_layers} layers of {target.model}",
            "Check the drafter's config and its target.",
        )
    if config.taps and config.taps[-1] == target.num_layers:
        raise InputError(
            f"Of the taps {list(config.taps)} of {artifact.place}, the last is the output of the target's last layer, "
            "and drafthead reads only layers' inputs",
            OUR_LIMIT,
        )
    return layout.load(artifact.weights, artifact.place)
