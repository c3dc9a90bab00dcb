"""The checkpoints of the EAGLE authors' code, and any other with a plain Llama config. Tensors say what it has."""

from collections.abc import Sequence

from drafthead.configs.engines import TargetFacts
from drafthead.export.artifact import Artifact
from drafthead.export.state_dict import eagle as llama
from drafthead.export.state_dict.adapter import StateDictAdapter, StateDictError


def describe(artifact: Artifact, target: TargetFacts | None, taps: Sequence[int] = ()) -> StateDictAdapter:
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
    if eagle3:
        switches |= llama.norms_on(keys) | llama.norms_stored(artifact)
    elif has_head:
        switches.add("own_head")
    taps = (llama.named_taps(keys) or taps) if eagle3 else ()
    if eagle3 and not taps and (taps := llama.nested_taps(keys)) and not are_inputs(taps, target):
        raise StateDictError(
            "It names its taps only in eagle_config, where trainers number layers' outputs or their inputs",
            f"Give {llama.TAPS} at the top level, as inputs: the output of layer i is the input of layer i + 1.",
        )
    size = keys.get("draft_vocab_size") if eagle3 else None
    if eagle3 and size is None and has_head and "d2t" in artifact.weights:
        size = artifact.weights.shape("lm_head.weight")[0]
    config = llama.read_config(
        artifact,
        keys,
        taps=taps or llama.default_taps(artifact, target),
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
        # The trainer may save the target that it holds.
        ignored=r"t2d|target_model\..*|.*rotary_emb\..*" + llama.idle_token_map(artifact),
    )


def are_inputs(taps: Sequence[int], target: TargetFacts | None) -> bool:
    """Return whether these ids must number layers' inputs, as no layer's output has the last of them."""
    return target is not None and max(taps) == target.num_layers
