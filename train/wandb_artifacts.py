"""Drafters and exports as W&B artifacts: what each holds, what it is called, and which one a drafter is."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drafthead.export.deploy.places import MERGED_TARGET_FOLDER
from drafthead.export.manifest import MANIFEST, Manifest
from drafthead.export.provenance.local_paths import public_name, without_paths
from drafthead.export.wandb_reference import artifact_in
from drafthead.files import read_text
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS, TrainedDrafter, read_model
from drafthead.models.target import lora
from drafthead.train.shareable import shareable_config
from drafthead.train.wandb_run import WandbRun

if TYPE_CHECKING:
    import wandb


def upload_drafter(run: WandbRun, drafter: TrainedDrafter, folder: Path) -> None:
    """Upload the drafter that is saved in this folder. Its files are added one by one, as others there are private."""
    config = shareable_config(json.loads(read_text(folder / CONFIG)))
    with run.new_model(_drafter_name(drafter), describe_drafter(drafter), [_alias(drafter)]) as artifact:
        artifact.add_file(str(folder / WEIGHTS), name=WEIGHTS)
        if not _has_joint_adapter(drafter):
            _add_json(artifact, CONFIG, config | {"adapter": None})
            return
        adapter_weights = f"{lora.FOLDER}/{lora.WEIGHTS}"
        adapter_config = f"{lora.FOLDER}/{lora.CONFIG}"
        artifact.add_file(str(folder / adapter_weights), name=adapter_weights)
        _add_json(artifact, CONFIG, config)
        _add_json(artifact, adapter_config, without_paths(json.loads(read_text(folder / adapter_config))))


def upload_export(run: WandbRun, drafter: TrainedDrafter, folder: Path) -> str:
    """Upload the files that drafthead wrote into an export of this drafter, and return the artifact's name and alias.

    The target's weights stay here, whether they are merged or are the user's own adapter.
    """
    manifest = read_model(Manifest, folder / MANIFEST)
    withheld = {MERGED_TARGET_FOLDER} if _has_joint_adapter(drafter) else {MERGED_TARGET_FOLDER, lora.FOLDER}
    files = [file for file in [*(manifest.files or {}), MANIFEST] if file.partition("/")[0] not in withheld]
    name = f"{_drafter_name(drafter)}-{manifest.engine}"
    with run.new_model(name, describe_drafter(drafter) | {"engine": manifest.engine}, [_alias(drafter)]) as artifact:
        for file in files:
            artifact.add_file(str(folder / file), name=file)
    return f"{name}:{_alias(drafter)}"


def use_drafter(run: WandbRun, drafter: TrainedDrafter) -> None:
    """Record a drafter as an input of the run, if it came from an artifact or was uploaded to the run's project."""
    if not run.is_online:  # W&B cannot look an artifact up then
        return
    source = artifact_in(drafter.folder) if drafter.folder else None
    if source:
        run.use_model(source)
    elif drafter.record.training:
        run.use_model(f"{_drafter_name(drafter)}:{_alias(drafter)}")


def describe_drafter(drafter: TrainedDrafter) -> dict[str, Any]:
    """Return what identifies a drafter to W&B. It tells the lineage where no input could be recorded, as offline."""
    description: dict[str, Any] = {
        "fingerprint": drafter.fingerprint,
        "method": drafter.network.config.method,
        "depth": drafter.network.config.depth,
        "target": public_name(drafter.record.target.model),
    }
    if training := drafter.record.training:
        description |= {
            "training": training.id,
            "steps": training.steps,
            "validation_acceptance_length": training.validation_acceptance_length,
            "init_fingerprint": training.settings.get("drafter.init"),
        }
    return {key: value for key, value in description.items() if value is not None}


def _drafter_name(drafter: TrainedDrafter) -> str:
    """Return the name that all versions of a training's drafter share. Someone else's goes by its fingerprint."""
    training = drafter.record.training
    return f"drafter-{training.id if training else drafter.fingerprint}"


def _alias(drafter: TrainedDrafter) -> str:
    """Return the alias of the version that has these weights. A training that is continued has several."""
    return f"weights-{drafter.fingerprint}"


def _has_joint_adapter(drafter: TrainedDrafter) -> bool:
    """Return whether the drafter's adapter was trained with it. Any other is the user's fine-tune of the target."""
    training = drafter.record.training
    return bool(drafter.adapter and training and training.settings.get("train.joint"))


def _add_json(artifact: "wandb.Artifact", name: str, values: dict[str, Any]) -> None:
    with artifact.new_file(name, encoding="utf-8") as file:
        json.dump(values, file, indent=2)
