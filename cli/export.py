"""`drafthead export`: any drafter, with the settings and the evaluation that came with it."""

from collections.abc import Sequence
from pathlib import Path

from drafthead.configs.loader import override_export
from drafthead.configs.sections.export import Engine
from drafthead.export.exporter import Export, export_drafter
from drafthead.export.opening import open_drafter
from drafthead.export.provenance.stored import stored_settings


def convert(
    path: str,
    engine: Engine,
    output: Path,
    overrides: Sequence[str],
    target: str | None,
    evaluation: Path | None,
    target_embedding: bool = False,
) -> Export:
    drafter = open_drafter(path, target, target_embedding=target_embedding)
    settings = override_export(stored_settings(drafter, engine), overrides)
    return export_drafter(drafter, engine, output, settings=settings, target=target, evaluation=evaluation)
