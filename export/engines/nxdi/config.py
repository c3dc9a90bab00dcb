"""The NeuronConfig of each mode."""

import heapq
from typing import Any

from drafthead.configs.engines import Serving
from drafthead.models.decoding.tree import RANKS, Tree

# Trees as NxDI takes them: Medusa's as paths of ranks, and EAGLE-1's as each node's children.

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


NEURON_CONFIG = "neuron_config.json"
RULED_OUT: dict[str, tuple[str, ...]] = {
    "eagle3": ("is_medusa", "is_prefix_caching", "token_tree_config"),
    "eagle": ("is_medusa", "is_eagle3", "enable_eagle_draft_input_norm"),
    "medusa": ("enable_fused_speculation", "enable_eagle_speculation", "async_mode"),
    "draft_model": ("is_medusa", "is_eagle3", "enable_eagle_speculation"),
}


def mode_settings(method: str, depth: int, tree: Paths | None = None) -> dict[str, Any]:
    """The keys that turn the method on."""
    if method == "medusa":
        sizes = {"medusa_speculation_length": len(tree) + 1, "medusa_tree": tree} if tree else {}
        return {"is_medusa": True, "num_medusa_heads": depth, **sizes}
    # The length counts the token that the target has just written.
    keys: dict[str, Any] = {"speculation_length": (len(tree) if tree else depth) + 1, "enable_fused_speculation": True}
    keys |= {"token_tree_config": adjacency(tree)} if tree else {}
    keys |= {"enable_eagle_speculation": True} if method.startswith("eagle") else {}
    eagle3 = ("is_eagle3", "enable_eagle_draft_input_norm", "sequence_parallel_enabled")
    return keys | dict.fromkeys(eagle3 if method == "eagle3" else (), True)


def neuron_config(serving: Serving) -> dict[str, Any]:
    """NeuronConfig's arguments for one sequence at a time, half of it prompt."""
    medusa, length, degree = serving.method == "medusa", serving.max_model_len, serving.tensor_parallel
    mode = mode_settings(serving.method, serving.drafting.depth, serving.drafting.tree)
    context = length // 2 // degree * degree
    return {
        "torch_dtype": "bfloat16",
        "tp_degree": degree,
        "batch_size": 1,
        "max_context_length": context,
        "seq_len": length,
        # The last round's drafts need room in the cache too.
        "max_new_tokens": length - context - mode["medusa_speculation_length" if medusa else "speculation_length"],
        "on_device_sampling_config": {"top_k": RANKS, "global_topk": RANKS} if medusa else {"top_k": 1},
        **mode,
    }
