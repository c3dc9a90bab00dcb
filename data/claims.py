"""Claims on pieces of work in a folder that several runs share, so that only one of them does each piece.

A claim is a lock on one byte of a file. The system drops it when its process dies, however that happens.
"""

import errno
import fcntl
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeVar

from drafthead.errors import InputError
from drafthead.files import digest

POLL_SECONDS = 0.2  # between two tries for a claim that another process holds
_OFFSETS = 2**62

Item = TypeVar("Item")


class Claims:
    """This process's claims in one file. Any thread may use it. Get it from `claims_in`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None  # open while any claim is held
        self._held: set[str] = set()  # the system's locks do not keep out the process's own threads
        self._lock = threading.Lock()

    def take(self, name: str) -> bool:
        """Claim the work of this name, and return whether that succeeded. It never waits."""
        with self._lock:
            if name in self._held:
                return False
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("ab")
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _offset(name))
                self._held.add(name)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    cure = "Put data.folder on a disk that has file locks."
                    raise InputError(f"{self._path} cannot be locked ({error.strerror})", cure) from None
            finally:
                self._close_if_idle()
            return name in self._held

    def release(self, name: str) -> None:
        """Give up a claim, if this process holds it."""
        with self._lock:
            if self._file and name in self._held:
                self._held.remove(name)
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _offset(name))
                self._close_if_idle()

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Wait for a claim, and hold it while the block runs."""
        while not self.take(name):
            time.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            self.release(name)

    def each(self, items: Sequence[Item], name_of: Callable[[Item], str]) -> Generator[Item, None, None]:
        """Yield each item while holding its claim. Those that another process holds come last, and are waited for."""
        postponed = []
        for item in items:
            name = name_of(item)
            if not self.take(name):
                postponed.append(item)
                continue
            try:
                yield item
            finally:
                self.release(name)
        for item in postponed:
            with self.holding(name_of(item)):
                yield item

    def _close_if_idle(self) -> None:
        if self._file and not self._held:
            self._file.close()
            self._file = None


def claims_in(folder: Path) -> Claims:
    """Return the claims in this folder. A process has one such object, as closing any handle drops all its locks."""
    return _claims_at(folder.resolve() / ".claims")


_claims_at = cache(Claims)


def _offset(name: str) -> int:
    return int(digest(name), 16) % _OFFSETS
