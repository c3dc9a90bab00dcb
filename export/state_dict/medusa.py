"""Medusa's tensors in other formats, all of which store numbered blocks and heads."""

from typing import NamedTuple

from drafthead.export.state_dict.adapter import StateDictAdapter
from drafthead.export.state_dict.vocabulary import ID_MAP, TokenMapAdapter
from drafthead.models.drafters.medusa import MedusaConfig


class MedusaNames(NamedTuple):
    """A format's templates for the names of a residual block and of a head, without `.weight` or `.bias`."""

    block: str  # of `head` and `block`, which are indices
    head: str  # of `head`, and of `num_blocks` where the head is numbered as the last part of a sequence

    def with_prefix(self, prefix: str) -> "MedusaNames":
        """Return these names inside a module."""
        return MedusaNames(block=prefix + self.block, head=prefix + self.head)


ORIGINAL_NAMES = MedusaNames(block="{head}.{block}.linear", head="{head}.{num_blocks}")
VLLM_NAMES = MedusaNames(block="blocks.{head}.layers.{block}", head="lm_heads.{head}")
NXDI_NAMES = ORIGINAL_NAMES.with_prefix("medusa_head_")


def medusa_adapter(
    config: MedusaConfig, names: MedusaNames, *, has_bias: bool = True, ignored: str = "", target: str | None = None
) -> StateDictAdapter:
    """Return the adapter for a Medusa drafter that is stored under these names."""

    def stored_name(name: str) -> str | None:
        if name == "vocabulary":
            return ID_MAP if config.draft_vocab_size < config.vocab_size else None
        module, index, kind = name.split(".")
        if module == "heads":
            return f"{names.head.format(head=index, num_blocks=config.blocks)}.{kind}"
        if kind == "bias" and not has_bias:
            return None
        head, block = divmod(int(index), config.blocks)
        return f"{names.block.format(head=head, block=block)}.{kind}"

    return TokenMapAdapter(config=config, stored_name=stored_name, ignored=ignored, target=target)


def head_names(config: MedusaConfig) -> list[str]:
    """Return the names of the heads in the state dict of a Medusa drafter that has its own."""
    return [f"heads.{depth_index}.weight" for depth_index in range(config.depth)]
