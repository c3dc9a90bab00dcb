"""The texts that an export holds beside the engine's files: its card, its manifests and its chat template."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from drafthead.configs.engines.base import Serving
from drafthead.export.deploy.kubernetes import render_manifests
from drafthead.export.deploy.launch import Launch
from drafthead.export.deploy.llama_cpp import llama_cpp_handover
from drafthead.export.deploy.model_card import Handover, render_model_card
from drafthead.export.deploy.places import CHAT_TEMPLATE, Places
from drafthead.export.engines.registry import get_engine
from drafthead.export.manifest import Manifest
from drafthead.export.provenance.local_paths import is_folder
from drafthead.export.provenance.ownership import CARD
from drafthead.export.publish import Publication
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter
from drafthead.models.files.license import License, read_license


def render_documents(
    drafter: TrainedDrafter,
    serving: Serving,
    manifest: Manifest,
    cautions: Sequence[str],
    publication: Publication | None,
) -> dict[str, str]:
    """Return the text of each document by its file name. `cautions` follow the engine's own on the card."""
    record = drafter.record
    fingerprint = drafter.fingerprint
    pod = Places.in_a_pod(record, serving.settings, fingerprint)
    fits_one_pod = serving.parallelism.machines == 1
    deployment = get_engine(serving.engine.name).deployment(record, serving, pod) if fits_one_pod else None

    places = Places.on_the_card(record, serving.settings, fingerprint)
    if publication is None:
        launch = get_engine(serving.engine.name).launch(drafter, serving, places)
    else:
        launch = _launch_from_hub(drafter, serving, publication, places, fingerprint)
        cautions = [*cautions, *publication.cautions(record, serving.engine.name)]
    launch = replace(launch, cautions=[*launch.cautions, *cautions])

    download, local = _download(publication, places, fingerprint) if publication else (None, places)
    llama_cpp = llama_cpp_handover(drafter.network.config, record, serving.drafting, local, download)

    handover = Handover(
        launch=launch,
        places=places,
        deployment=deployment,
        pod=pod,
        publication=publication,
        llama_cpp=llama_cpp,
        rope_override_flag=serving.engine.config_override_flag if serving.has_lookup_rope else None,
    )
    documents = {CARD: render_model_card(manifest, handover, _target_license(record, publication))}
    if deployment:
        documents |= render_manifests(record, serving, deployment)
    if record.chat_template:
        documents[CHAT_TEMPLATE] = record.chat_template
    return documents


def _target_license(record: Record, publication: Publication | None) -> License | None:
    """Return the recorded licence. A missing one is looked for only where the export needs no more network for that."""
    if record.target_license is None and (publication or is_folder(record.target.model)):
        return read_license(record.target)
    return record.target_license


def _launch_from_hub(
    drafter: TrainedDrafter, serving: Serving, publication: Publication, places: Places, fingerprint: str
) -> Launch:
    """Return commands that name the repository. If they need more of it than the drafter, they first download it."""
    engine = get_engine(serving.engine.name)
    needs_other_files = drafter.record.adapter or drafter.record.chat_template or engine.wheels(serving)
    if engine.loads_from_hub and not needs_other_files:
        return engine.launch(drafter, serving, replace(places, export=publication.repository))

    download, downloaded = _download(publication, places, fingerprint)
    launch = engine.launch(drafter, serving, downloaded)
    other_commands = {caption: f"{download} && {command}" for caption, command in launch.other_commands.items()}
    return replace(launch, command=f"{download} && {launch.command}", other_commands=other_commands)


def _download(publication: Publication, places: Places, fingerprint: str) -> tuple[str, Places]:
    """Return the command that downloads a published export, and the places after it."""
    folder = f"./{publication.name}"
    command = shlex.join(["hf", "download", publication.repository, "--local-dir", folder])
    return command, replace(places, export=folder, work=f"{folder}-{fingerprint[:8]}-work")
