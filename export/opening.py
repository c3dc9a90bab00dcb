"""Open a drafter from any folder or hub repository that holds one."""

import shlex
from dataclasses import replace
from pathlib import Path

from drafthead.configs.engines import Serving, TargetFacts
from drafthead.errors import InputError
from drafthead.export import formats, language_model, published
from drafthead.export.artifact import Artifact
from drafthead.export.layout import Layout, LayoutError
from drafthead.export.manifest import MANIFEST
from drafthead.layout import RunFolder
from drafthead.models.adapter import fetch_adapter
from drafthead.models.drafter import Drafter
from drafthead.models.repository import Repository
from drafthead.models.target_files import TargetFiles
from drafthead.models.trained import CONFIG, WEIGHTS, Record, TrainedDrafter


def open_drafter(path: str | Path, target: str | None = None, revision: str | None = None) -> TrainedDrafter:
    """`path` is a run folder, the drafter folder inside one, an export, or someone else's checkpoint or hub id.

    `target` is needed for a checkpoint that does not name its own.
    """
    if folder := trained_folder(path):
        return TrainedDrafter.load(folder)
    return open_artifact(Artifact(path), target, revision)


def open_artifact(artifact: Artifact, target: str | None, revision: str | None = None) -> TrainedDrafter:
    try:
        return load_export(artifact) if artifact.manifest else _import(artifact, target, revision)
    except LayoutError as error:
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


def load_export(artifact: Artifact) -> TrainedDrafter:
    """As its engine would read it."""
    manifest = artifact.manifest
    assert manifest is not None
    layout = formats.view(
        artifact, Serving(manifest.engine, manifest.settings, artifact.method, manifest.record.target)
    )
    fetch_adapter(artifact.repository)
    adapter = manifest.record.read_adapter(Path(str(artifact.repository.find(MANIFEST))).parent)
    return TrainedDrafter(_load(layout, artifact, manifest.record.target), manifest.record, adapter)


def _import(artifact: Artifact, target: str | None, revision: str | None) -> TrainedDrafter:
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
    record = Record(target=identity, training=None, imported_from=artifact.repository.public_name)
    return TrainedDrafter(_load(layout, artifact, identity), record)


def _load(layout: Layout, artifact: Artifact, target: TargetFacts) -> Drafter:
    config = layout.config
    width = config.hidden_size if config.language_model else target.hidden_size
    if (config.hidden_size, config.vocab_size) != (width, target.vocab_size):
        ours, theirs = (f"width {own.hidden_size} and {own.vocab_size} tokens" for own in (config, target))
        raise InputError(
            f"{artifact.place} is for a model of {ours}, and {target.model} has {theirs}", "Name its own with --target."
        )
    if config.taps and config.taps[-1] >= target.num_layers:
        raise InputError(
            f"{artifact.place} reads layers {list(config.taps)}, and drafthead taps only the inputs of the "
            f"{target.num_layers} layers of {target.model}",
            "Check the drafter's config and its target.",
        )
    return layout.load(artifact.weights, artifact.place)
