"""The best static tree for a budget of nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from drafthead.models.tree import RANKS, Path, Tree


def count_paths(rank_rows: Iterable[Sequence[int]]) -> Counter[Path]:
    """How often the written text follows each path. Ranks at different depths go together, so they are counted so."""
    counts: Counter[Path] = Counter()
    for ranks in rank_rows:
        reach = next((level for level, rank in enumerate(ranks) if rank >= RANKS), len(ranks))
        counts.update(tuple(ranks[:length]) for length in range(1, reach + 1))
    return counts


def best_tree(counts: Counter[Path], nodes: int) -> Tree:
    """An anchor accepts one draft for each node on its path, so the commonest paths accept the most.

    No path is commoner than its parent, and ties go to the shallower: so they form a tree.
    """
    return Tree.of(sorted(counts, key=lambda path: (-counts[path], len(path), path))[:nodes] or [(0,)])
