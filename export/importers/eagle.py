"""The checkpoints of the EAGLE authors' code, and any other with a plain Llama config.

Their configs leave much unsaid, so the stored tensors tell which parts a drafter has.
"""

from collections.abc import Sequence

from drafthead.configs.target_facts import TargetFacts
from drafthead.export.artifact import Artifact
from drafthead.export.state_dict import eagle
from drafthead.export.state_dict.adapter import StateDictAdapter, StateDictError
from drafthead.export.state_dict.vocabulary import OFFSET_MAP

SAVED_TARGET = r"target_model\..*"  # the trainer may save the target that it holds


def describe(artifact: Artifact, target: TargetFacts | None, nested_inputs: Sequence[int] = ()) -> StateDictAdapter:
    """Return the EAGLE-1 or EAGLE-3 drafter in these files.

    `nested_inputs` are the taps under `eagle_config` as layers' inputs, from a caller that knows their numbering.
    """
    keys = artifact.config
    switches = eagle.switches_with_tensors(
        artifact,
        own_embedding=r".*embed_tokens",
        fc_bias=r".*fc\.bias",
        qk_norm=r".*q_norm",
        attention_bias=r".*j\.bias",
    )
    taps: Sequence[int] = ()
    draft_vocab_size = None
    if artifact.method == "eagle3":
        switches |= eagle.norms_in_config(keys) | eagle.norms_with_tensors(artifact)
        taps = eagle.named_taps(keys) or nested_inputs or _unnamed_taps(artifact, target)
        draft_vocab_size = _draft_vocab_size(artifact)
    elif "lm_head.weight" in artifact.weights:
        switches.add("own_head")
    config = eagle.read_config(
        artifact,
        keys,
        taps=taps,
        switches=switches,
        draft_vocab_size=draft_vocab_size,
        window=eagle.sliding_window(keys),
        borrows_head=eagle.borrows_head(artifact, draft_vocab_size, keys["vocab_size"]),
    )
    return eagle.eagle_adapter(
        config,
        model_prefix="model." if artifact.has(r"model\.fc\.") else "",
        layer_prefix="midlayer." if artifact.has(r"(model\.)?midlayer\.") else "layers.0.",
        # SGLang's later layers have their first norm under the other name.
        later_norm="input_layernorm" if artifact.has(r".*layers\.1\.input_layernorm") else "hidden_norm",
        biased_projections="".join(initial for initial in "qkvo" if artifact.has(rf".*\.{initial}_proj\.bias")),
        ignored=f"{SAVED_TARGET}|{eagle.unused_tensors(artifact)}",
    )


def must_number_inputs(taps: Sequence[int], target: TargetFacts | None) -> bool:
    """Return whether these taps can only number layers' inputs, as no layer's output has the last one's number."""
    return target is not None and max(taps) == target.num_layers


def _unnamed_taps(artifact: Artifact, target: TargetFacts | None) -> Sequence[int]:
    """Return the taps of a config that names none at its top level. Their numbering is never guessed."""
    nested = eagle.nested_taps(artifact.config)
    if not nested:
        return eagle.default_taps(artifact, target)
    if must_number_inputs(nested, target):
        return nested
    raise StateDictError(
        "It names its taps only in eagle_config, where trainers number layers' outputs or their inputs",
        f"Give {eagle.TAPS} at the top level, as inputs: the output of layer i is the input of layer i + 1.",
    )


def _draft_vocab_size(artifact: Artifact) -> int | None:
    size: int | None = artifact.config.get("draft_vocab_size")
    if size is None and "lm_head.weight" in artifact.weights and OFFSET_MAP in artifact.weights:
        return artifact.weights.shape("lm_head.weight")[0]
    return size
