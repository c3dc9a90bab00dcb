"""The forward passes that a round is made of, and the interface of whatever says how long they take."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from drafthead.models.drafters.base import DraftPass, SideStep

TARGET = -1  # the `depth_index` of a pass of the target


class Pass(NamedTuple):
    """One forward pass of the target or the drafter, over a batch of sequences that are all alike."""

    depth_index: int  # as in `DraftPass`, or TARGET
    num_sequences: int
    context_length: int  # this and the next two are for each sequence
    num_tokens: int  # that go through the layers
    num_scored: int  # that go through the head
    is_own_launch: bool = True  # this and the next two are as in `DraftPass`
    num_rows: int = 0
    side_steps: tuple[SideStep, ...] = ()

    @staticmethod
    def of_target(*, num_sequences: int, context_length: int, num_tokens: int, num_scored: int) -> "Pass":
        """Return a pass of the target."""
        return Pass(TARGET, num_sequences, context_length, num_tokens, num_scored)

    @staticmethod
    def of_drafter(draft_pass: DraftPass, *, num_sequences: int, context_length: int) -> "Pass":
        """Return one of the drafter's own passes, run for a batch of sequences."""
        return Pass(num_sequences=num_sequences, context_length=context_length, **draft_pass._asdict())

    @property
    def is_target(self) -> bool:
        """Whether the target runs this pass, and not the drafter."""
        return self.depth_index == TARGET

    def for_one_sequence(self) -> DraftPass:
        """Return this pass of the drafter as the drafter itself describes it."""
        return DraftPass._make(getattr(self, name) for name in DraftPass._fields)


class CostModel(Protocol):
    """Says how long passes take on some hardware. `Roofline` estimates that, and `Timing` measures it."""

    device: str  # the hardware in words, such as "one H100"
    estimated: bool
    error: float  # the share by which a true speed-up may lie below or above the predicted one
    max_concurrency: int  # the number of sequences whose caches fit

    def next_concurrency(self, concurrency: int) -> int | None:
        """Return the concurrency to look at after this one, or None to stop. This one's passes are priced already."""

    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        """Return how long each of these passes takes. They all have the same number of sequences."""
