"""The recipe's `eval` section."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from drafthead.configs.accelerators import Hardware, as_listed
from drafthead.configs.sections.base import MAX_CONCURRENCY, Count, Nodes, Place, Section, as_list, ascending

Drafts = Literal["greedy", "sampled"]


class EvalSettings(Section):
    prompts: Place | None = None
    """A [source's](sources.md) path. Its prompts are removed from the training data. Default: held-out or shipped."""
    max_new_tokens: Annotated[int, Field(ge=2)] | None = None
    """The longest reply. Default: 128 if small and not thinking, else 2,048."""
    limit: Count | None = None
    """Use only the first prompts. Default: all."""
    turns: Count | None = None
    """Use only the first turns of each. Default: all."""
    drafts: Drafts = "greedy"
    """[How the drafter proposes](evaluation.md#sampling) above temperature 0. vLLM's command follows it."""
    trees: Annotated[list[Nodes], BeforeValidator(as_list), AfterValidator(ascending)] = [7, 15, 31]
    """The node budgets of the [trees](evaluation.md#trees) to search, up to 255. `[]` searches none."""
    accelerator: Annotated[Hardware | None, BeforeValidator(as_listed)] = None
    """What the [speed-up](speedup.md) is estimated for. `local` times drafthead's own decoder on this machine.
    Default: the hardware that the first export's manifests ask for."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 1
    """The load for which the depth and the tree are chosen."""
