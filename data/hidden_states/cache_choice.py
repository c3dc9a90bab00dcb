"""Whether `data.features=auto` trains faster from a cache on disk, or with the target's passes in every step."""

from dataclasses import dataclass

from drafthead.data.hidden_states.speeds import Speeds

AUTO_SHARE = 0.5  # of the free disk
PAGE_CACHE_SHARE = 0.5  # of the host's memory. The system keeps files of up to this size there
CROWDED = 0.5  # of a GPU. A larger target may leave no room to train beside it
SMALL_CACHE = 1e9  # bytes that any disk writes in seconds


@dataclass(frozen=True)
class CacheCase:
    """What a run would do with and without a cache. A row is the features of one token."""

    row_bytes: float
    pass_flops: float  # of the target, for one row
    step_flops: float  # of the drafter's training, for one row
    rows: float  # that the cache holds
    unwritten: float  # the rows that are not on the disk yet
    uncomputed: float  # those of them that writing replies does not give for free
    trained: float  # the rows of all training steps
    caching_share: float  # of the ranks that compute features for the cache. Of a spread target's, only one does
    crowded: bool  # whether the target leaves a rank little room, and cannot be sharded

    @property
    def saves_passes(self) -> bool:
        """Whether the target would read fewer rows for a cache than for live features."""
        return self.uncomputed < self.trained

    @property
    def needs_speeds(self) -> bool:
        """Whether the choice depends on the machine. If not, it is `saves_passes`."""
        return self.saves_passes and not self.crowded and self.rows * self.row_bytes > SMALL_CACHE

    def reading_seconds(self, speeds: Speeds) -> float:
        """Return how long training would read the cache. That goes on beside the steps."""
        in_memory = self.rows * self.row_bytes <= PAGE_CACHE_SHARE * speeds.host_memory
        return 0 if in_memory else self.trained * self.row_bytes / speeds.read

    def writing_seconds(self, speeds: Speeds) -> float:
        """Return how long the rest of the cache would take to write."""
        return self.unwritten * self.row_bytes / speeds.write

    def is_faster(self, speeds: Speeds) -> bool:
        """Return whether making the cache and training from it takes less time than training on live features."""
        steps = self.trained * self.step_flops / speeds.flops
        live = steps + self.trained * self.pass_flops / speeds.flops
        making = self.uncomputed * self.pass_flops / (self.caching_share * speeds.flops) + self.writing_seconds(speeds)
        return making + max(steps, self.reading_seconds(speeds)) < live
