"""Trees as NxDI takes them: Medusa's as paths of ranks, and EAGLE-1's as each node's children."""

import heapq
from typing import Any

from drafthead.models.decoding.tree import RANKS, Tree

MEDUSA_TREE, EAGLE_TREE = "medusa_tree.json", "token_tree.json"
TREE_PATHS = 15

Paths = list[list[int]]


def medusa_paths(searched: Paths | None, heads: int) -> Paths:
    """NxDI runs every head, so the tree must be as deep as there are heads."""
    return list(map(list, Tree.of([*(searched or default_tree(heads)), *Tree.chain(heads).paths]).paths))


def adjacency(paths: Paths) -> dict[str, list[str]]:
    return {str(node): list(map(str, found)) for node, found in enumerate(Tree.of(paths).children) if found}


def default_tree(depth: int) -> Paths:
    """The chain of best guesses, and the paths that are likeliest if hits fall with rank and depth as is usual."""
    tree = [[0] * length for length in range(1, depth + 1)]
    frontier: list[tuple[float, list[int]]] = [(-1.0, [])]
    while len(tree) < min(max(TREE_PATHS, 2 * depth), RANKS * depth):
        negated, path = heapq.heappop(frontier)
        tree += [path] if path and path not in tree else []
        for rank in range(RANKS if len(path) < depth else 0):
            heapq.heappush(frontier, (negated * 0.5 * 0.7 ** len(path) / (rank + 1) ** 1.7, [*path, rank]))
    return sorted(tree, key=lambda path: (len(path), path))


def tree_problem(tree: Any, depth: int) -> str | None:
    if not isinstance(tree, list) or not tree or not all(isinstance(path, list) and path for path in tree):
        return "is not a list of paths"
    if not all(type(rank) is int and 0 <= rank < RANKS for path in tree for rank in path):
        return f"has a rank outside 0 to {RANKS - 1}"
    if any(len(path) > 1 and path[:-1] not in tree for path in tree) or len(set(map(tuple, tree))) < len(tree):
        return "has a path twice, or one without its parent"
    deepest = max(map(len, tree))
    return None if deepest == depth else f"is {deepest} deep, and there are {depth} heads"
