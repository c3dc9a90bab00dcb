"""How a stage tells its caller what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Called with the work done since the last call, and a short status to show beside the bar.
Advance = Callable[[float, str], None]


class Progress:
    """Says nothing. The command line overrides it to draw bars."""

    @contextmanager
    def task(self, name: str, total: float, done: float = 0) -> Iterator[Advance]:
        yield lambda amount, status: None

    def note(self, message: str) -> None:
        """Something that the user should know and that does not stop the work."""


SILENT = Progress()
