"""The layout of a run folder, and the lock that lets only one run work in it at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from drafthead.errors import InputError
from drafthead.files import user_path

TRAINING_RECORD = "training.json"  # in the folder of the checkpoints
POSITION_FILE = "position.json"  # in each checkpoint
_LOCK_FILE = ".lock"


class RunFolder:
    """The paths at which a run keeps its recipe and the results of each stage. None of them need exist."""

    def __init__(self, root: str | Path) -> None:
        self.root = user_path(root)
        self.recipe = self.root / "recipe.yaml"
        self.metrics = self.root / "metrics.jsonl"
        self.data = self.root / "data"
        self.checkpoints = self.root / "checkpoints"
        self.drafter = self.root / "drafter"
        self.eval = self.root / "eval"
        self.export = self.root / "export"
        self.forecast = self.root / "forecast"
        self.replaced = self.root / "replaced"

    @property
    def forecast_result(self) -> Path:
        """The file that holds the run's latest forecast."""
        return self.forecast / "forecast.json"

    def parts(self) -> list[Path]:
        """Return the files and folders that a run writes directly under its root."""
        return [path for name, path in vars(self).items() if name != "root"]

    @staticmethod
    def containing(drafter: Path) -> "RunFolder":
        """Return the run that a drafter, a checkpoint or an export lies in. Any other folder is taken for the run."""
        folder = user_path(drafter).resolve()
        run_of_drafter = RunFolder(folder.parent)
        if run_of_drafter.drafter == folder:
            return run_of_drafter
        outer_run = RunFolder(folder.parent.parent)
        if folder.parent == outer_run.export or (folder.parent / TRAINING_RECORD).exists():
            return outer_run
        return RunFolder(drafter)


@contextmanager
def locked(output: str) -> Iterator[None]:
    """Hold the lock of a run folder, or refuse if another process holds it. Blocks may nest.

    The system releases the lock when its process dies, however that happens. The first rank holds it for all ranks,
    as the others write nothing before they have met the first.
    """
    if os.environ.get("RANK", "0") != "0":
        yield
        return
    run = RunFolder(output)
    root = run.root.resolve()
    new_folders = [folder for folder in (root, *root.parents) if not folder.exists()]
    root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(root / _LOCK_FILE, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        cure = "Wait for it, stop it, or pass output=ANOTHER_FOLDER."
        raise InputError(f"Another run is working in {run.root}", cure) from None
    try:
        yield
    finally:
        is_outermost_block = lock.lock_counter == 1
        if is_outermost_block and not (run.data / "manifest.json").exists():
            _remove_traces(root / _LOCK_FILE, new_folders)
        lock.release()


def _remove_traces(lock_file: Path, new_folders: list[Path]) -> None:
    """Remove what locking made, so that a run that was refused before it began leaves nothing behind."""
    with suppress(OSError):  # a folder that is not empty stays
        lock_file.unlink()
        for folder in new_folders:
            folder.rmdir()
