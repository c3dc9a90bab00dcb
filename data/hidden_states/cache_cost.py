"""Whether a run trains faster from a cache on disk, or with a pass of the target in every step.

This is the arithmetic behind `data.features=auto`, which the data stage and `drafthead plan` share. A row is the hidden
states of one token.
"""

from dataclasses import dataclass

from drafthead.data.hidden_states.speeds import Speeds
from drafthead.models.costs.text import Text

MAX_DISK_SHARE = 0.5  # of the free disk, that a cache may take unasked
PAGE_CACHE_SHARE = 0.5  # of the host's memory. The system keeps files of up to this size there
CROWDED_GPU_SHARE = 0.5  # a target that takes more of a GPU may leave no room to train beside it
SMALL_CACHE_BYTES = 1e9  # any disk writes this in seconds
# The choice depends little on the text, so FLOPs are counted for a row in the reply of a middling document.
TYPICAL_ROW = Text(rows=1, anchors=1, length=512)


@dataclass(frozen=True, kw_only=True)
class CacheCost:
    """The work that a run would do with and without a cache."""

    row_bytes: float
    target_flops_per_row: float  # of one forward pass
    drafter_flops_per_row: float  # of its training
    cached_rows: float  # that the whole cache holds
    unwritten_rows: float  # those that are not on the disk yet
    uncomputed_rows: float  # those of the unwritten that generating the replies does not give for free
    trained_rows: float  # of all training steps together
    caching_share: float  # of the ranks, that compute the cache. Only one does if the target is spread over devices
    crowded: bool  # whether the target leaves a rank little room, and cannot be sharded

    @property
    def saves_passes(self) -> bool:
        """Whether the target would read fewer rows for a cache than for live hidden states."""
        return self.uncomputed_rows < self.trained_rows

    @property
    def needs_speeds(self) -> bool:
        """Whether the choice depends on the machine. If so, ask `is_faster`; if not, ask `saves_passes`."""
        return self.saves_passes and not self.crowded and self.cached_rows * self.row_bytes > SMALL_CACHE_BYTES

    def reading_seconds(self, speeds: Speeds) -> float:
        """Return how long training would spend reading the cache, which it does alongside the steps."""
        if self.cached_rows * self.row_bytes <= PAGE_CACHE_SHARE * speeds.host_memory:
            return 0
        return self.trained_rows * self.row_bytes / speeds.read

    def writing_seconds(self, speeds: Speeds) -> float:
        """Return how long the rest of the cache would take to write."""
        return self.unwritten_rows * self.row_bytes / speeds.write

    def is_faster(self, speeds: Speeds) -> bool:
        """Return whether making the cache and training from it takes less time than training on live hidden states."""
        step_seconds = self.trained_rows * self.drafter_flops_per_row / speeds.flops
        live_seconds = step_seconds + self.trained_rows * self.target_flops_per_row / speeds.flops
        computing_seconds = self.uncomputed_rows * self.target_flops_per_row / (self.caching_share * speeds.flops)
        filling_seconds = computing_seconds + self.writing_seconds(speeds)
        return filling_seconds + max(step_seconds, self.reading_seconds(speeds)) < live_seconds
