"""Find the static draft tree that accepts the most for a budget of nodes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from drafthead.models.decoding.tree import RANKS, RankPath, Tree

CANDIDATES_PER_NODE = 4  # the paths that are tried for each node of a packed tree


def count_paths(rank_rows: Iterable[Sequence[int]]) -> Counter[RankPath]:
    """Return how often the target's text follows each path, given the rank of its token at each anchor and depth.

    Whole paths are counted, because the ranks at different depths are correlated.
    """
    counts: Counter[RankPath] = Counter()
    for ranks in rank_rows:
        for depth, rank in enumerate(ranks, start=1):
            if rank >= RANKS:  # no tree holds so unlikely a guess
                break
            counts[tuple(ranks[:depth])] += 1
    return counts


def best_tree(counts: Counter[RankPath], nodes: int) -> Tree:
    """Return the tree of at most `nodes` nodes that accepts the most drafts.

    An anchor accepts one draft for each node on its path, so the most common paths accept the most. They form a tree,
    because no path is more common than its parent and ties go to the shallower.
    """
    if not counts:
        return Tree.chain(1)
    most_common_first = sorted(counts, key=lambda path: (-counts[path], len(path), path))
    return Tree.of(most_common_first[:nodes])


def best_packed_tree(counts: Counter[RankPath], nodes: int) -> Tree:
    """Return a good tree of at most `nodes` nodes, among those that `Tree.packed` leaves as they are.

    The search is greedy. The tree is at least two levels deep if it can be.
    """
    longest_path = max((len(path) for path in counts), default=1)
    max_depth = min(nodes, longest_path)
    min_depth = min(2, max_depth)
    trees = [_grow_packed_tree(counts, nodes, depth) for depth in range(min_depth, max_depth + 1)]
    return max(trees, key=lambda tree: sum(counts[path] for path in tree.paths))


def _grow_packed_tree(counts: Counter[RankPath], nodes: int, depth: int) -> Tree:
    """Start from the chain of this depth, and add the most valuable paths while the budget allows.

    In a packed tree a path brings a chain down to the full depth with it, so its value is its count per added node.
    """
    value = {path: count / (depth - len(path) + 1) for path, count in counts.items() if len(path) <= depth}
    most_valuable_first = sorted(value, key=lambda path: (-value[path], len(path), path))
    tree = Tree.chain(depth)
    for path in most_valuable_first[: CANDIDATES_PER_NODE * nodes]:
        path_and_ancestors = [path[:length] for length in range(1, len(path) + 1)]
        larger = Tree.of([*tree.paths, *path_and_ancestors]).packed()
        if len(larger) <= nodes:
            tree = larger
    return tree
