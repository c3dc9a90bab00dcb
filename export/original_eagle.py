"""The checkpoints of the EAGLE authors' code, and any other with a plain Llama config. Tensors say what it has."""

from collections.abc import Sequence

from drafthead.configs.engines import TargetFacts
from drafthead.export import llama_config as llama
from drafthead.export.artifact import Artifact
from drafthead.export.layout import Layout, LayoutError


def describe(artifact: Artifact, target: TargetFacts | None, taps: Sequence[int] = ()) -> Layout:
    """`taps` are those that the config nests, from a format that knows how they are numbered."""
    keys, eagle3, has_head = artifact.config, artifact.method == "eagle3", "lm_head.weight" in artifact.weights
    biased = "".join(part for part in "qkvo" if artifact.has(rf".*\.{part}_proj\.bias"))
    switches = llama.switches_stored(
        artifact,
        own_embedding=r".*embed_tokens",
        fc_bias=r".*fc\.bias",
        qk_norm=r".*q_norm",
        attention_bias=r".*j\.bias",
    )
    switches |= llama.norms_on(keys) if eagle3 else {"own_head"} if has_head else set()
    if eagle3 and not taps and not keys.get(llama.TAPS) and llama.nested_keys(keys).get(llama.TAPS):
        raise LayoutError(
            "It names its taps only in eagle_config, where trainers number layers' outputs or their inputs",
            f"Give {llama.TAPS} at the top level, as inputs: the output of layer i is the input of layer i + 1.",
        )
    size = keys.get("draft_vocab_size") if eagle3 else None
    config = llama.read_config(
        artifact,
        keys,
        taps=(eagle3 and keys.get(llama.TAPS)) or taps or llama.default_taps(artifact, target),
        switches=switches,
        draft_vocab_size=size,
        window=llama.window_of(keys),
        borrows_head=llama.lacks_head(artifact, size, keys["vocab_size"]),
    )
    return llama.eagle_layout(
        config,
        layer="midlayer." if artifact.has(r"(model\.)?midlayer\.") else "layers.0.",
        prefix="model." if artifact.has(r"model\.fc\.") else "",
        biased=biased,
        # The trainer saves a token map even for the full vocabulary, and may save the target it holds.
        ignored=r"t2d|d2t|target_model\..*|.*rotary_emb\..*",
    )
