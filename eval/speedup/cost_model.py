"""The passes of which a round is made, and what it takes to price them."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

SERVED_BYTES = 2  # engines hold weights and caches in half precision
TARGET = -1


class Pass(NamedTuple):
    level: int  # of the drafter, or TARGET
    sequences: int
    context: int  # this and the next two are for each sequence
    tokens: int
    scored: int  # the tokens that go through the head


class Costs(Protocol):
    device: str
    estimated: bool
    error: float  # the share by which a true speed-up may lie below or above the predicted one
    most: int  # the sequences whose caches fit

    def next_load(self, load: int) -> int | None:
        """The next concurrency to look at, if the device can hold it."""

    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        """What each takes. They all have the same number of sequences."""
