"""Where a run keeps what."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from drafthead.errors import InputError
from drafthead.files import user_path

TRAINING_RECORD = "training.json"  # among the checkpoints


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = user_path(root)
        self.recipe = self.root / "recipe.yaml"
        self.metrics = self.root / "metrics.jsonl"
        self.data = self.root / "data"
        self.checkpoints = self.root / "checkpoints"
        self.drafter = self.root / "drafter"
        self.eval = self.root / "eval"
        self.export = self.root / "export"
        self.replaced = self.root / "replaced"

    def parts(self) -> list[Path]:
        return [path for name, path in vars(self).items() if name != "root"]

    @staticmethod
    def holding(drafter: Path) -> "RunFolder":
        """The run that a drafter folder or an export lies in. Any other folder is taken for the run itself."""
        folder = user_path(drafter).resolve()
        if (run := RunFolder(folder.parent)).drafter == folder:
            return run
        run = RunFolder(folder.parent.parent)
        return run if run.export == folder.parent else RunFolder(drafter)


# One run at a time in a folder. The system releases the lock when its process dies, however that happens.


@contextmanager
def locked(output: str) -> Iterator[None]:
    """Blocks may nest. The first rank holds the lock for all, as the others write nothing before it is with them."""
    if os.environ.get("RANK", "0") != "0":
        yield
        return
    run = RunFolder(output)
    root = run.root.resolve()
    made = list(takewhile(lambda folder: not folder.exists(), [root, *root.parents]))
    root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path := root / ".lock", blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is working in {run.root}", "Wait for it, stop it, or pass output=ANOTHER_FOLDER."
        ) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1 and not run.data.joinpath("manifest.json").exists():  # refused: leave no trace
            with suppress(OSError):
                path.unlink()
                for folder in made:
                    folder.rmdir()
        lock.release()
