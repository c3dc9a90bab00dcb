"""The checkpoints of the Medusa authors' code, and other Medusa heads.

Their configs often give the wrong number of heads, so the stored tensors are counted.
"""

from itertools import count, product

from drafthead.configs.target_facts import TargetFacts
from drafthead.export.artifact import MEDUSA_TENSOR, Artifact
from drafthead.export.state_dict.adapter import RESTORE, StateDictAdapter, StateDictError
from drafthead.export.state_dict.medusa import NXDI_NAMES, ORIGINAL_NAMES, VLLM_NAMES, MedusaNames, medusa_adapter
from drafthead.export.state_dict.vocabulary import ID_MAP
from drafthead.models.drafters.medusa import MedusaConfig

PREFIXES = ("", "medusa_head.", "medusa_heads.")


def describe(artifact: Artifact, target: TargetFacts | None) -> StateDictAdapter:
    """Return the Medusa drafter in these files."""
    names = _tensor_names(artifact)
    config = _read_config(artifact, names, target)
    has_bias = _block_tensor(names, kind="bias") in artifact.weights
    if _lies_with_its_model(artifact):
        not_medusa = rf"(?!{MEDUSA_TENSOR.pattern}).*"
        return medusa_adapter(config, names, has_bias=has_bias, ignored=not_medusa, target=artifact.repository.name)
    return medusa_adapter(config, names, has_bias=has_bias, target=artifact.config.get("base_model_name_or_path"))


def _tensor_names(artifact: Artifact) -> MedusaNames:
    for prefix, scheme in product(PREFIXES, [ORIGINAL_NAMES, VLLM_NAMES, NXDI_NAMES]):
        names = scheme.with_prefix(prefix)
        if _block_tensor(names) in artifact.weights:
            return _with_shared_head(names, artifact) if artifact.config.get("original_lm_head") else names
    raise StateDictError("It lacks the first block of its first head", RESTORE)


def _with_shared_head(names: MedusaNames, artifact: Artifact) -> MedusaNames:
    """Return names by which every depth reads the same stored head."""
    if "lm_head.weight" in artifact.weights:
        return names._replace(head="lm_head")
    return names._replace(head=names.head.replace("{head}", "0"))


def _read_config(artifact: Artifact, names: MedusaNames, target: TargetFacts | None) -> MedusaConfig:
    weights = artifact.weights
    num_heads = next(head for head in count() if _block_tensor(names, head=head) not in weights)
    num_blocks = next(block for block in count() if _block_tensor(names, block=block) not in weights)
    first_head = f"{names.head.format(head=0, num_blocks=num_blocks)}.weight"
    head_rows = weights.shape(first_head)[0] if first_head in weights else None
    default_vocab_size = target.vocab_size if target else head_rows
    vocab_size = artifact.config.get("vocab_size") or default_vocab_size or 1
    return MedusaConfig(
        method="medusa",
        depth=num_heads,
        blocks=num_blocks,
        hidden_size=weights.shape(_block_tensor(names))[0],
        vocab_size=vocab_size,
        draft_vocab_size=head_rows if head_rows and ID_MAP in weights else vocab_size,
        # The authors' first trainer stores only the blocks, and reads them through the target's head.
        borrows_head=head_rows is None and "linear" in names.block,
    )


def _lies_with_its_model(artifact: Artifact) -> bool:
    """Return whether the heads lie inside a whole model's weights or beside them, which makes that their target."""
    if "num_attention_heads" not in artifact.config:
        return False
    return artifact.has(r"model\.") or artifact.weights.file.endswith("heads.pt")


def _block_tensor(names: MedusaNames, *, head: int = 0, block: int = 0, kind: str = "weight") -> str:
    return f"{names.block.format(head=head, block=block)}.{kind}"
