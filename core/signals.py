"""SIGTERM and Ctrl-C. Most work can stop anywhere, as its files appear whole; a training step is finished first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Stopped(BaseException):
    """A signal has stopped the command.

    This is not an `Exception`, which a library could catch and take for a fault of its input.
    """

    def __init__(self, number: int, kept: str = "All that was finished is kept") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {kept}: run the same command to go on.")
        self.exit_code = 128 + number


@dataclass
class PendingSignal:
    """The signal that is waiting to be acted on. Its number is 0 until one arrives."""

    number: int = 0


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Raise `Stopped` inside the block as soon as a signal arrives."""

    def stop(number: int) -> None:
        raise Stopped(number)

    with _handled_by(stop):
        yield


@contextmanager
def stopping_later() -> Iterator[PendingSignal]:
    """Record a signal in the yielded object, so that the block can stop where it is safe.

    A second Ctrl-C stops at once. A second SIGTERM does not, as a scheduler and a launcher may each pass one on.
    """
    pending = PendingSignal()

    def record(number: int) -> None:
        if number == signal.SIGINT and pending.number == signal.SIGINT:
            raise Stopped(number, "The last checkpoint is kept")
        pending.number = number

    with _handled_by(record):
        yield pending


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    """Install the handler for the length of the block. Python allows that only in the main thread."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[stop_signal] = signal.signal(stop_signal, lambda number, frame: handler(number))
    try:
        yield
    finally:
        for stop_signal, previous in previous_handlers.items():
            signal.signal(stop_signal, previous)
