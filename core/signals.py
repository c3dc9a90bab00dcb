"""SIGTERM and Ctrl-C. Most work can stop anywhere, as its files appear whole; a training step is finished first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Stopped(BaseException):
    """Not an `Exception`, which a library could catch and take for a fault of its input."""

    def __init__(self, number: int, kept: str = "All that was finished is kept") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {kept}: run the same command to go on.")
        self.exit_code = 128 + number


@dataclass
class Pending:
    number: int = 0  # of the signal that has come, if one has


@contextmanager
def stopping_at_once() -> Iterator[None]:
    def stop(number: int) -> None:
        raise Stopped(number)

    with _handled_by(stop):
        yield


@contextmanager
def stopping_later() -> Iterator[Pending]:
    """Only a second Ctrl-C does not wait: schedulers and launchers may each pass on one SIGTERM."""
    pending = Pending()

    def remember(number: int) -> None:
        if number == pending.number == signal.SIGINT:
            raise Stopped(number, "The last checkpoint is kept")
        pending.number = number

    with _handled_by(remember):
        yield pending


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda found, _: handler(found)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
