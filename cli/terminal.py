"""What reaches the terminal. Results go to stdout and all else to stderr; only the first rank speaks."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from drafthead.progress import Advance, Progress

LOG_SECONDS = 20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(stderr: bool = False, every_rank: bool = False) -> Console:
    """It neither wraps, so that a command can be copied, nor reads markup in users' text."""
    quiet = not every_rank and os.environ.get("RANK", "0") != "0"
    return Console(stderr=stderr, quiet=quiet, soft_wrap=True, markup=False, highlight=False, emoji=False)


def plain(text: str, style: str = "") -> Text:
    """Text from a user or a model, without the control characters that would drive the terminal."""
    return Text(_CONTROL.sub("\ufffd", text), style)


def print_json(value: object) -> None:
    console().print(json.dumps(value, indent=2))


class TerminalProgress(Progress):
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self.console = console(stderr=True)

    def note(self, message: str) -> None:
        self.console.print(plain(message))

    @contextmanager
    def task(self, name: str, total: float, done: float = 0) -> Iterator[Advance]:
        display = bars.Progress(
            bars.TextColumn("{task.description:<16}"),
            bars.BarColumn(bar_width=12),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            bars.TextColumn("{task.fields[status]}"),
            console=self.console,
            speed_estimate_period=120,
            refresh_per_second=2,
        )
        task_id = display.add_task(name, total=total, completed=int(done), status="")
        task, logged = display.tasks[0], time.monotonic()

        def log(timing: str, seconds: float | None) -> None:
            parts = [f"{name}: {task.percentage:.0f}%", timing.format(timedelta(seconds=round(seconds or 0)))]
            self.note(", ".join(filter(None, [*parts, task.fields["status"]])))

        def advance(amount: float, status: str) -> None:
            nonlocal logged
            display.update(task_id, advance=amount, status=status)
            if not self.console.is_terminal and time.monotonic() - logged > LOG_SECONDS:
                logged = time.monotonic()
                log("{} left", task.time_remaining)

        if self.console.is_terminal:
            with display:
                yield advance
        else:
            yield advance
            log("took {}", task.elapsed)
