"""Every format stores Medusa as numbered blocks and heads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from drafthead.export.state_dict.adapter import StateDictAdapter
from drafthead.models.drafters.base import DrafterConfig


class MedusaNames(NamedTuple):
    block: str
    head: str


VLLM = MedusaNames("blocks.{head}.layers.{block}", "lm_heads.{head}")
ORIGINAL = MedusaNames("{head}.{block}.linear", "{head}.{blocks}")
NXDI = MedusaNames("medusa_head_{head}.{block}.linear", "medusa_head_{head}.{blocks}")


def medusa_layout(own: Mapping[str, Any], names: MedusaNames, bias: bool = True, **rest: Any) -> StateDictAdapter:
    """`own` holds the fields of the drafter's config."""
    config = DrafterConfig.model_validate({"method": "medusa", "draft_vocab_size": own["vocab_size"], **own})

    def name_of(ours: str) -> str | None:
        if ours == "vocabulary":
            return "token_map" if config.draft_vocab_size < config.vocab_size else None
        part, index, kind = ours.split(".")
        if part == "heads":
            return f"{names.head.format(head=index, blocks=config.blocks)}.{kind}"
        head, block = divmod(int(index), config.blocks)
        return f"{names.block.format(head=head, block=block)}.{kind}" if bias or kind == "weight" else None

    return StateDictAdapter(config, name_of, **rest)
