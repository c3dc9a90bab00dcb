"""The NeuronConfig of each method, and how to tell one that does not fit its drafter.

NxDI takes Medusa's tree as paths of ranks, and EAGLE-1's as each node's children.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from drafthead.configs.engines.base import Drafting, Serving
from drafthead.configs.engines.nxdi import NEURON_CONFIG, compiled_length
from drafthead.configs.engines.registry import refusal
from drafthead.export.artifact import Artifact
from drafthead.export.findings import Finding, error
from drafthead.export.state_dict.adapter import RESTORE
from drafthead.models.decoding.tree import RANKS, Tree


class NeuronFlags(NamedTuple):
    """The keys of a NeuronConfig that one method needs on, and those that it needs off."""

    on: tuple[str, ...]
    off: tuple[str, ...]


FLAGS = {
    "eagle3": NeuronFlags(
        on=("enable_eagle_speculation", "is_eagle3", "enable_eagle_draft_input_norm", "sequence_parallel_enabled"),
        off=("is_medusa", "is_prefix_caching", "token_tree_config"),
    ),
    "eagle": NeuronFlags(
        on=("enable_eagle_speculation",), off=("is_medusa", "is_eagle3", "enable_eagle_draft_input_norm")
    ),
    "medusa": NeuronFlags(
        on=("is_medusa",), off=("enable_fused_speculation", "enable_eagle_speculation", "async_mode")
    ),
    "draft_model": NeuronFlags(on=(), off=("is_medusa", "is_eagle3", "enable_eagle_speculation")),
}


def speculation_keys(method: str, drafting: Drafting) -> dict[str, Any]:
    """Return the keys of a NeuronConfig that turn this method on."""
    flags = dict.fromkeys(FLAGS[method].on, True)
    if method == "medusa":
        keys: dict[str, Any] = {**flags, "num_medusa_heads": drafting.depth}
        if drafting.tree:
            keys["medusa_speculation_length"] = _round_length(drafting)
            keys["medusa_tree"] = drafting.tree
        return keys
    keys = {"speculation_length": _round_length(drafting), "enable_fused_speculation": True}
    if drafting.tree:
        keys["token_tree_config"] = children_by_node(drafting.tree)
    return keys | flags


def neuron_config(serving: Serving) -> dict[str, Any]:
    """Return NeuronConfig's arguments for one sequence at a time, of which half is the prompt."""
    length = compiled_length(serving)
    degree = serving.tensor_parallel
    context_length = length // 2 // degree * degree
    sampling = {"top_k": RANKS, "global_topk": RANKS} if serving.method == "medusa" else {"top_k": 1}
    return {
        "torch_dtype": "bfloat16",
        "tp_degree": degree,
        "batch_size": 1,
        "max_context_length": context_length,
        "seq_len": length,
        # The last round's drafts need room in the cache too.
        "max_new_tokens": length - context_length - _round_length(serving.drafting),
        "on_device_sampling_config": sampling,
        **speculation_keys(serving.method, serving.drafting),
    }


def neuron_config_findings(artifact: Artifact, serving: Serving, required: dict[str, Any]) -> Iterator[Finding]:
    """Yield where the stored NeuronConfig lacks the `required` values, or has some that the method cannot run with."""
    stored = artifact.repository.json_object(NEURON_CONFIG)
    if not stored:
        if artifact.manifest:
            yield error("missing", f"It lacks {NEURON_CONFIG}", RESTORE)
        return
    for key, value in (dict.fromkeys(FLAGS[serving.method].off, False) | required).items():
        if (stored.get(key) or False) != value:
            yield error("settings", f"{NEURON_CONFIG} has {key} {stored.get(key)}, where {value} belongs", RESTORE)
    if stored.get("on_device_sampling_config") is None:
        yield error("settings", f"{NEURON_CONFIG} lacks the on_device_sampling_config that speculation needs", RESTORE)
    degree = stored.get("tp_degree")
    if not isinstance(degree, int) or degree < 1:
        return
    if problem := refusal(serving.with_settings(tensor_parallel=degree), trained=True):
        yield error("engine", problem.cause, problem.cure)


def children_by_node(paths: list[list[int]]) -> dict[str, list[str]]:
    """Return a tree as NxDI takes it for EAGLE-1: the children of each node that has any, by their numbers."""
    all_children = Tree.of(paths).children
    return {str(node): list(map(str, children)) for node, children in enumerate(all_children) if children}


def medusa_tree_problem(tree: Any, num_heads: int) -> str | None:
    """Return what is wrong with the JSON of a Medusa tree, as a sentence without its subject, or None."""
    if not isinstance(tree, list) or not tree or not all(isinstance(path, list) and path for path in tree):
        return "is not a list of paths"
    ranks = [rank for path in tree for rank in path]
    if not all(type(rank) is int and 0 <= rank < RANKS for rank in ranks):
        return f"has a rank outside 0 to {RANKS - 1}"
    has_orphan = any(len(path) > 1 and path[:-1] not in tree for path in tree)
    has_repeat = len(set(map(tuple, tree))) < len(tree)
    if has_orphan or has_repeat:
        return "has a path twice, or one without its parent"
    depth = max(map(len, tree))
    return None if depth == num_heads else f"is {depth} deep, and there are {num_heads} heads"


def _round_length(drafting: Drafting) -> int:
    """Return the tokens of a round as NxDI counts them: the drafts, and the token that the target has just written."""
    num_drafts = len(drafting.tree) if drafting.tree else drafting.depth
    return num_drafts + 1
