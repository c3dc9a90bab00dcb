"""Write to the terminal. Results go to stdout and all else to stderr, and only the first rank prints."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console
from rich.text import Text

from drafthead.progress import Advance, Progress

HIGHLIGHT = "green"  # the colour of accepted drafts, and of the tokens that are trained on
LOG_INTERVAL_SECONDS = 20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(stderr: bool = False, every_rank: bool = False) -> Console:
    """Return a console that does not wrap lines, so that a command can be copied, and reads no markup in the text."""
    is_first_rank = os.environ.get("RANK", "0") == "0"
    quiet = not (is_first_rank or every_rank)
    return Console(stderr=stderr, quiet=quiet, soft_wrap=True, markup=False, highlight=False, emoji=False)


def safe_text(text: str, style: str = "") -> Text:
    """Return a user's or a model's text in this style, without the control characters that would drive the terminal."""
    return Text(_CONTROL_CHARACTER.sub("\ufffd", text), style)


def print_json(value: object) -> None:
    """Print a command's result as JSON on stdout."""
    console().print(json.dumps(value, indent=2))


class TerminalProgress(Progress):
    """Shows progress as a bar on a terminal, and as a line now and then in a log file."""

    def __init__(self) -> None:
        self.console = console(stderr=True)

    def note(self, message: str) -> None:
        self.console.print(safe_text(message))

    @contextmanager
    def task(self, name: str, total: float, done: float = 0) -> Iterator[Advance]:
        bar = self._make_bar()
        task_id = bar.add_task(name, total=total, completed=int(done), status="")
        (task,) = bar.tasks
        last_logged = time.monotonic()

        def advance(amount: float, status: str) -> None:
            nonlocal last_logged
            bar.update(task_id, advance=amount, status=status)
            if not self.console.is_terminal and time.monotonic() - last_logged > LOG_INTERVAL_SECONDS:
                last_logged = time.monotonic()
                if task.time_remaining is None:  # it takes two recent advances to know the speed
                    self._log(task, f"after {_duration(task.elapsed)}")
                else:
                    self._log(task, f"{_duration(task.time_remaining)} left")

        if self.console.is_terminal:
            with bar:
                yield advance
        else:  # the bar is never drawn, but it still keeps the times
            yield advance
            self._log(task, f"took {_duration(task.elapsed)}")

    def _make_bar(self) -> rich.progress.Progress:
        return rich.progress.Progress(
            rich.progress.TextColumn("{task.description:<16}"),
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=self.console,
            speed_estimate_period=120,
            refresh_per_second=2,
        )

    def _log(self, task: rich.progress.Task, timing: str) -> None:
        line = f"{task.description}: {task.percentage:.0f}%, {timing}"
        if status := task.fields["status"]:
            line += f", {status}"
        self.note(line)


def _duration(seconds: float | None) -> timedelta:
    return timedelta(seconds=round(seconds or 0))
