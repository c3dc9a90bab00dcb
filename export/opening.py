"""Open a drafter from any folder or Hub repository that holds one."""

import shlex
from dataclasses import replace
from pathlib import Path

from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.check import embedding_findings, value_findings
from drafthead.export.engines.registry import exported_serving, read_as_author, read_as_engine
from drafthead.export.importers.mask_embedding import with_mask_embedding
from drafthead.export.importers.registry import describe
from drafthead.export.manifest import MANIFEST
from drafthead.export.provenance import served_target
from drafthead.export.provenance.local_paths import PLACEHOLDER
from drafthead.export.state_dict.adapter import OUR_LIMIT, StateDictAdapter, StateDictError
from drafthead.export.state_dict.causal_lm import CausalLMAdapter
from drafthead.export.state_dict.eagle import EagleAdapter
from drafthead.export.wandb_reference import downloaded
from drafthead.files import user_path
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS, Record, TrainedDrafter
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.files.hub import Repository
from drafthead.models.files.license import read_license
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.lora import fetch_adapter
from drafthead.run_dir import POSITION_FILE, RunFolder


def open_drafter(
    path: str | Path, target: str | None = None, revision: str | None = None, *, target_embedding: bool = False
) -> TrainedDrafter:
    """Open a run folder, a drafter or checkpoint inside one, an export, a W&B artifact, or anyone's checkpoint.

    `target` is needed for a checkpoint that does not name its own, and where a local target is not found.
    With `target_embedding`, a checkpoint's own embedding is left out, and the target's is used.
    """
    place = downloaded(path)
    if folder := trained_folder(place):
        drafter = _load_trained(folder)
    else:
        drafter = open_artifact(Artifact(place), target, revision, target_embedding=target_embedding)
    if target and served_target.is_missing(drafter.record) and user_path(target).is_dir():
        return served_target.with_moved_target(drafter, target)
    return drafter


def import_cautions(drafter: TrainedDrafter) -> list[str]:
    """Return notes on where someone else's checkpoint could mean something other than it was taken to."""
    config = drafter.network.config
    is_imported = drafter.record.training is None
    may_be_ambiguous = config.method == "eagle3" or isinstance(config, BlockConfig)
    if drafter.folder is None or not is_imported or not may_be_ambiguous:
        return []
    return [str(doubt) for doubt in read_as_author(Artifact(drafter.folder), drafter.record.target).doubts]


def open_artifact(
    artifact: Artifact, target: str | None, revision: str | None = None, *, target_embedding: bool = False
) -> TrainedDrafter:
    """Return the drafter in an export or in someone else's checkpoint. The arguments are those of `open_drafter`."""
    try:
        if artifact.manifest:
            return load_export(artifact, target_embedding=target_embedding)
        return _import(artifact, _open_target(artifact, target, revision), target_embedding=target_embedding)
    except StateDictError as problem:
        raise InputError(f"{artifact.place} cannot be read. {problem.cause}", problem.cure) from None


def trained_folder(path: str | Path) -> Path | None:
    """Return the folder in drafthead's own training format that `path` is or holds, or None if there is none."""
    run = RunFolder(path)
    if (run.drafter / CONFIG).exists():
        return run.drafter
    repository = Repository.at(path)
    if "format_version" in repository.json_object(CONFIG):
        fetch_adapter(repository)
        weights_file = repository.find(WEIGHTS)
        return weights_file.parent if weights_file else run.root
    if (run.root / POSITION_FILE).exists() and (run.root / WEIGHTS).exists():
        raise InputError(
            f"The checkpoint {path} has no {CONFIG}. The first release wrote none, "
            "and joint training writes one only for a step that it has validated",
            "Let the run go on, and name a later checkpoint or the run itself.",
        )
    if run.recipe.exists() and not repository.find(CONFIG):
        command = shlex.join(["drafthead", "run", str(run.recipe), f"output={run.root}"])
        latest = max(run.checkpoints.glob(f"step-*/{CONFIG}"), default=None)
        name_checkpoint = f"Name its latest checkpoint, {latest.parent}, or wait. " if latest else ""
        raise InputError(f"The run in {path} has no drafter yet", f"{name_checkpoint}Finish it: {command}")
    return None


def load_export(artifact: Artifact, *, target_embedding: bool = False) -> TrainedDrafter:
    """Return the drafter in one of drafthead's exports, as its engine would read it."""
    manifest = artifact.manifest
    assert manifest is not None
    adapter = read_as_engine(artifact, exported_serving(manifest))
    if target_embedding:
        adapter = _without_embedding(adapter)
    fetch_adapter(artifact.repository)
    folder = _local_folder(artifact, MANIFEST)
    record = served_target.with_located_target(manifest, folder)
    _require_fit(adapter.config, record.target, artifact.place)
    network = adapter.load(artifact.weights, artifact.place)
    return TrainedDrafter(network, record, record.read_adapter(folder), folder)


def _load_trained(folder: Path) -> TrainedDrafter:
    """Return a drafter in drafthead's own format. One that was uploaded knows a local target only by its last name."""
    drafter = TrainedDrafter.load(folder.resolve())
    model = drafter.record.target.model
    if not model.startswith(PLACEHOLDER):
        return drafter
    # An absolute path, so that it is reported as missing wherever the command runs.
    return replace(drafter, record=served_target.with_target_name(drafter.record, f"/{model}"))


def _open_target(artifact: Artifact, target: str | None, revision: str | None) -> TargetFiles:
    """Return the files of the target that the user names, or else of the one that the checkpoint names."""
    if target:
        return TargetFiles(target, revision)
    name = describe(artifact, None).target
    if not name or not isinstance(name, str):
        raise InputError(f"{artifact.place} does not say which model it drafts for", "Name it with --target.")
    try:
        files = TargetFiles(name, revision)
        files.identity()  # which fails if the files are not there
    except InputError as problem:
        raise InputError(problem.cause, "Name this drafter's target with --target.") from None
    return files


def _import(artifact: Artifact, target: TargetFiles, *, target_embedding: bool) -> TrainedDrafter:
    identity = target.identity()
    adapter = describe(artifact, identity)
    if isinstance(adapter, EagleAdapter):
        adapter = _with_position_limit(adapter, identity.max_positions)
    if isinstance(adapter, CausalLMAdapter):
        adapter = adapter.padded_for(target, artifact.place)
    if target_embedding:
        adapter = _without_embedding(adapter)
    _require_fit(adapter.config, identity, artifact.place)
    network = adapter.load(artifact.weights, artifact.place)
    _require_sound_values(artifact, adapter, target)
    network = with_mask_embedding(network, artifact, target)
    record = Record(
        target=identity,
        target_license=read_license(identity),
        training=None,
        imported_from=artifact.repository.public_name,
    )
    return TrainedDrafter(network, record, folder=_local_folder(artifact, artifact.weights.file))


def _local_folder(artifact: Artifact, file: str) -> Path:
    """Return the folder in which this file of the artifact lies. For a Hub id, that is in the cache."""
    return Path(str(artifact.repository.find(file))).parent


def _with_position_limit(adapter: EagleAdapter, max_positions: int) -> EagleAdapter:
    """Raise the drafter's position limit to the target's. Trainers write the length that they trained on."""
    layer = dict(adapter.config.layer)
    layer["max_position_embeddings"] = max(layer["max_position_embeddings"], max_positions)
    return replace(adapter, config=adapter.config.model_copy(update={"layer": layer}))


def _without_embedding(adapter: StateDictAdapter) -> StateDictAdapter:
    if "own_embedding" not in adapter.config.switches:
        return adapter
    switches = tuple(switch for switch in adapter.config.switches if switch != "own_embedding")
    config = adapter.config.model_copy(update={"switches": switches})
    stored_embedding = adapter.stored_name("own_embedding")
    return replace(adapter, config=config, ignored=f"{adapter.ignored}|{stored_embedding}")


def _require_sound_values(artifact: Artifact, adapter: StateDictAdapter, target: TargetFiles) -> None:
    """Refuse the tensors that `check` would, and a config that leaves too much open."""
    names = artifact.weights if isinstance(adapter, CausalLMAdapter) else adapter.stored_shapes()
    findings = [doubt for doubt in adapter.doubts if doubt.severity == "error"]
    findings += value_findings(artifact, names)
    if "own_embedding" in adapter.config.switches and target.weights:
        findings += embedding_findings(artifact, target)
    if findings:
        raise InputError(f"{artifact.place} cannot be used. {findings[0].problem}", findings[0].cure)


def _require_fit(config: DrafterConfig, target: TargetFacts, place: str) -> None:
    """Refuse a drafter whose sizes or taps do not suit the target."""
    width_differs = config.reads_hidden_states and config.hidden_size != target.hidden_size
    if width_differs or config.vocab_size != target.vocab_size:
        raise InputError(
            f"{place} is for a model of width {config.hidden_size} and {config.vocab_size} tokens, "
            f"and {target.model} has width {target.hidden_size} and {target.vocab_size} tokens",
            "Name its own with --target.",
        )
    if config.taps and config.taps[-1] > target.num_layers:
        raise InputError(
            f"The taps {list(config.taps)} of {place} pass the {target.num_layers} layers of {target.model}",
            "Check the drafter's config and its target.",
        )
    if config.taps and config.taps[-1] == target.num_layers:
        raise InputError(
            f"Of the taps {list(config.taps)} of {place}, the last is the output of the target's last layer, "
            "and drafthead reads only layers' inputs",
            OUR_LIMIT,
        )
