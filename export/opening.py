"""Open a drafter from any folder that holds one."""

import shlex
from pathlib import Path

from drafthead.errors import InputError
from drafthead.export.exporter import RECORD, load_export
from drafthead.layout import RunFolder
from drafthead.models.trained import CONFIG, TrainedDrafter


def open_drafter(path: str | Path) -> TrainedDrafter:
    """`path` is a run folder, the drafter folder inside one, or an export."""
    run = RunFolder(path)
    if (run.root / RECORD).exists():
        return load_export(run.root)
    for folder in (run.drafter, run.root):
        if (folder / CONFIG).exists():
            return TrainedDrafter.load(folder)
    if run.recipe.exists():
        command = shlex.join(["drafthead", "run", str(run.recipe), f"output={run.root}"])
        raise InputError(f"The run in {path} has no drafter yet", f"Finish it: {command}")
    raise InputError(
        f"{path} holds no drafter" if run.root.exists() else f"{path}: no such folder",
        "Name a run folder, the drafter folder inside one, or an export.",
    )
