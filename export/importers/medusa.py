"""The checkpoints of the Medusa authors' code, and other Medusa heads. Tensors say how many: configs often err."""

from itertools import count

from drafthead.configs.engines import TargetFacts
from drafthead.export.artifact import MEDUSA_TENSOR, Artifact
from drafthead.export.state_dict import medusa as medusa_names
from drafthead.export.state_dict.adapter import RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.medusa import MedusaNames, medusa_layout

SCHEMES = [
    MedusaNames(prefix + names.block, prefix + names.head)
    for prefix in ("", "medusa_head.", "medusa_heads.")
    for names in (medusa_names.ORIGINAL, medusa_names.VLLM, medusa_names.NXDI)
]


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    weights, keys = artifact.weights, artifact.config

    def stored(scheme: MedusaNames, head: int = 0, block: int = 0, kind: str = "weight") -> bool:
        return f"{scheme.block.format(head=head, block=block)}.{kind}" in weights

    names = next(filter(stored, SCHEMES), None)
    if names is None:
        raise StateDictError("It lacks the first block of its first head", RESTORE)
    heads = next(head for head in count() if not stored(names, head))
    blocks = next(block for block in count() if not stored(names, 0, block))
    if keys.get("original_lm_head") and "lm_head.weight" in weights:
        names = names._replace(head="lm_head")
    elif keys.get("original_lm_head"):
        names = names._replace(head=names.head.replace("{head}", "0"))
    # The authors' first trainer stores only the blocks, and reads them through the target's head.
    first_head = f"{names.head.format(head=0, blocks=blocks)}.weight"
    rows = weights.shape(first_head)[0] if first_head in weights else None
    whole = keys.get("vocab_size") or (target.vocab_size if target else rows or 1)
    own = {
        "depth": heads,
        "blocks": blocks,
        "hidden_size": weights.shape(f"{names.block}.weight".format(head=0, block=0))[0],
    }
    own |= {"vocab_size": whole, "borrows_head": rows is None and "linear" in names.block}
    own |= {"draft_vocab_size": rows} if rows and "token_map" in weights else {}
    # Heads that lie inside a model, or beside one, are that model's.
    inside = "num_attention_heads" in keys and (artifact.has(r"model\.") or weights.file.endswith("heads.pt"))
    return medusa_layout(
        own,
        names,
        bias=stored(names, kind="bias"),
        ignored=rf"(?!{MEDUSA_TENSOR.pattern}).*" if inside else "",
        target=artifact.repository.name if inside else keys.get("base_model_name_or_path"),
    )
