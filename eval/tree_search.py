"""The best static tree for a budget of nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from drafthead.models.tree import RANKS, Path, Tree

CANDIDATES = 4  # paths tried for each node of a packed tree


def count_paths(rank_rows: Iterable[Sequence[int]]) -> Counter[Path]:
    """How often the written text follows each path. Ranks at different depths go together, so they are counted so."""
    counts: Counter[Path] = Counter()
    for ranks in rank_rows:
        reach = next((level for level, rank in enumerate(ranks) if rank >= RANKS), len(ranks))
        counts.update(tuple(ranks[:length]) for length in range(1, reach + 1))
    return counts


def best_tree(counts: Counter[Path], nodes: int, packed: bool = False) -> Tree:
    """An anchor accepts one draft for each node on its path, so the commonest paths accept the most.

    No path is commoner than its parent, and ties go to the shallower: so they form a tree. A `packed` one passes over
    each path that would not fit with the nodes that packing adds.
    """
    ranked = sorted(counts, key=lambda path: (-counts[path], len(path), path))
    if not packed:
        return Tree.of(ranked[:nodes] or [(0,)])
    tree = Tree.chain(1)
    for path in ranked[: CANDIDATES * nodes]:
        if path[:-1] in tree.nodes and len(larger := Tree.of([*tree.paths, path]).packed()) <= nodes:
            tree = larger
    return tree
