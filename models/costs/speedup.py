"""A predicted speed-up as `eval.json` stores it, and the rules that are applied to one.

`eval/speedup/` makes the prediction, and `export/` chooses by it what to serve. Both start from `served_tree`, and the
verdict is for that. An export leaves it only for a tree that is predicted to be faster still.
"""

from collections.abc import Sequence

from pydantic import BaseModel

from drafthead.configs.accelerators import AcceleratorChoice
from drafthead.configs.engines.base import Serving
from drafthead.models.decoding.tree import Tree

Range = tuple[float, float]  # the low end and the high end


def format_speedup(speedup: float, bounds: Range) -> str:
    """Return a speed-up with its range, such as "1.77x (1.59 to 1.95)"."""
    low, high = bounds
    return f"{speedup:.2f}x ({low:.2f} to {high:.2f})"


def fastest_tree_index(speedups: Sequence[float], node_counts: Sequence[int]) -> int:
    """Return the index of the tree with the highest speed-up. Of two that are equally fast, the larger wins."""
    ranking = list(zip(speedups, node_counts, strict=True))
    return ranking.index(max(ranking))


def served_tree(
    serving: Serving, *, trained_depth: int, best_depth: int | None, fastest_paths: Sequence[Sequence[int]] | None
) -> Tree:
    """Return the chain or tree that an export drafts, given what an evaluation predicted to be fastest.

    An engine that runs all heads gets the fastest tree, with a chain through every head. Any other gets a chain.
    """
    chain = Tree.chain(serving.chain_depth(trained_depth=trained_depth, best_depth=best_depth))
    if serving.runs_all_heads and fastest_paths and serving.mode and serving.mode.trees:
        return Tree.of([*fastest_paths, *chain.paths])
    return chain


class SpeedupFigures(BaseModel, frozen=True):
    """The speed-ups of one chain or tree at one concurrency. End to end includes the prefill, and per token not."""

    per_token: float
    per_token_range: Range
    end_to_end: float
    end_to_end_range: Range

    @property
    def low_end(self) -> float:
        """The least speed-up that can be counted on, per token or end to end."""
        return min(self.per_token_range[0], self.end_to_end_range[0])

    @property
    def pays(self) -> bool:
        """Whether speculation beats plain decoding even at the low end of both ranges."""
        return self.low_end > 1


class SpeedupAtLoad(BaseModel, frozen=True):
    """The speed-ups of every scored chain at one concurrency. Each list has an entry for each depth, from 1."""

    concurrency: int
    per_token: list[float]
    per_token_range: list[Range]
    end_to_end: list[float]
    end_to_end_range: list[Range]
    best_depth: int
    ngram_per_token: float

    def chain(self, depth: int) -> SpeedupFigures:
        """Return the speed-ups of the chain of this depth."""
        depth_index = depth - 1
        return SpeedupFigures(
            per_token=self.per_token[depth_index],
            per_token_range=self.per_token_range[depth_index],
            end_to_end=self.end_to_end[depth_index],
            end_to_end_range=self.end_to_end_range[depth_index],
        )


class ServedSpeedup(SpeedupFigures, frozen=True):
    """The speed-up of what an export drafts. A setting or the engine may make that differ from the best chain."""

    depth: int
    nodes: int | None  # None for a chain
    all_heads: bool  # the engine runs every head, so no setting gives another depth
    acceptance_length: float
    ci95: Range
    pays_at: list[int]  # the concurrencies in `Speedup.by_load` at which both low ends are above 1

    @property
    def drafts_label(self) -> str:
        """What is drafted, in words: "a tree of 15" or "depth 3"."""
        return f"a tree of {self.nodes}" if self.nodes else f"depth {self.depth}"


class Speedup(BaseModel, frozen=True):
    """The predicted speed-up of one drafter on one kind of hardware. Its own figures are the best chain's."""

    device: str
    accelerator: AcceleratorChoice | None = None  # None if it was timed, or is the engine's usual hardware
    engine: str | None  # None if drafthead's own decoder was timed
    estimated: bool  # False if it was timed
    calibrated: bool = False  # the estimate was scaled to a saved A/B test
    error: float  # the share by which the true speed-up per token may be lower or higher
    concurrency: int  # at which the depth and the tree are chosen
    best_depth: int
    per_token: float
    per_token_range: Range
    end_to_end: float
    end_to_end_range: Range
    pays: bool  # even at the low end of both ranges
    pays_up_to: int | None  # the highest concurrency in `by_load` at which the best depth pays
    stops_paying_at: int | None  # the next one
    served: ServedSpeedup  # what the verdict is for
    by_load: list[SpeedupAtLoad]
    trees_per_token: list[float]  # for each of the evaluation's trees
    drafter_bytes: int
    drafter_kv_tokens: int  # the tokens of the target's KV cache that those bytes would hold
    kv_overhead: float  # the drafter's own cache, as a share of the target's

    @property
    def chosen_load(self) -> SpeedupAtLoad:
        """The speed-ups at the concurrency for which the depth was chosen."""
        return next(load for load in self.by_load if load.concurrency == self.concurrency)

    @property
    def serves_best_chain(self) -> bool:
        """Whether an export drafts the chain of the best depth."""
        return self.served.nodes is None and self.served.depth == self.best_depth

    @property
    def hardware_label(self) -> str:
        """The hardware and the kind of prediction, in words: "one H100 (an estimate)"."""
        if self.calibrated:
            return f"{self.device} (calibrated by `bench`)"
        kind = "an estimate" if self.estimated else "drafthead's own decoder, timed"
        return f"{self.device} ({kind})"

    def range_of(self, per_token: float) -> Range:
        """Return the range around any speed-up per token on this hardware."""
        return per_token * (1 - self.error), per_token * (1 + self.error)

    def with_range(self, per_token: float) -> str:
        """Return any speed-up per token on this hardware with its range, in words."""
        return format_speedup(per_token, self.range_of(per_token))
