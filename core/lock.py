"""One run at a time in a folder. The system releases the lock when its process dies, however that happens."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile

from filelock import FileLock, Timeout

from drafthead.errors import InputError
from drafthead.run_dir import RunFolder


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
