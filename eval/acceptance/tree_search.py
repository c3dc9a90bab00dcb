"""The best static tree for a budget of nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from drafthead.models.decoding.tree import RANKS, Path, Tree

CANDIDATES = 4  # paths tried for each node of a packed tree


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


def best_packed_tree(counts: Counter[Path], nodes: int) -> Tree:
    """A good one among those that `Tree.packed` leaves as they are, and two levels deep if it can be."""
    deepest = min(nodes, max(map(len, counts), default=1))
    trees = (_grown(counts, nodes, depth) for depth in range(min(2, deepest), deepest + 1))
    return max(trees, key=lambda tree: sum(counts[path] for path in tree.paths))


def _grown(counts: Counter[Path], nodes: int, depth: int) -> Tree:
    """A path brings a chain down to the full depth with it, so paths are taken by their count for each node."""
    worth = {path: count / (depth - len(path) + 1) for path, count in counts.items() if len(path) <= depth}
    tree = Tree.chain(depth)
    for path in sorted(worth, key=lambda path: (-worth[path], len(path), path))[: CANDIDATES * nodes]:
        larger = Tree.of([*tree.paths, *(path[:length] for length in range(1, len(path) + 1))]).packed()
        tree = larger if len(larger) <= nodes else tree
    return tree
