"""The NeuronConfig of each mode."""

from typing import Any

from drafthead.configs.engines import Serving
from drafthead.configs.methods import Method
from drafthead.export.engines.nxdi.trees import Paths, adjacency
from drafthead.models.decoding.tree import RANKS

NEURON_CONFIG = "neuron_config.json"
RULED_OUT: dict[Method, tuple[str, ...]] = {
    "eagle3": ("is_medusa", "is_prefix_caching", "token_tree_config"),
    "eagle": ("is_medusa", "is_eagle3", "enable_eagle_draft_input_norm"),
    "medusa": ("enable_fused_speculation", "enable_eagle_speculation", "async_mode"),
    "draft_model": ("is_medusa", "is_eagle3", "enable_eagle_speculation"),
}


def mode_settings(method: Method, depth: int, tree: Paths | None = None) -> dict[str, Any]:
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
