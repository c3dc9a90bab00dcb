"""How a stage tells its caller what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with the work done since the last call, and a short status to show beside the bar.
Advance = Callable[[float, str], None]


class Progress:
    """A receiver of progress that shows nothing. The command line overrides it to draw bars."""

    @contextmanager
    def task(self, name: str, total: float, done: float = 0) -> Iterator[Advance]:
        """Track a task of `total` units of work, of which `done` are finished. Yield the function that advances it."""
        yield lambda amount, status: None

    def note(self, message: str) -> None:
        """Tell the user something that does not stop the work."""


SILENT = Progress()
