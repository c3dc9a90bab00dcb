"""The recipe's `drafter` section."""

from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from drafthead.configs.methods import Method, Norm
from drafthead.configs.sections.base import (
    Depth,
    Natural,
    Place,
    Section,
    as_list,
    ascending,
    without_nulls,
)


class DrafterSettings(Section):
    method: Method = "eagle3"
    """`eagle` is EAGLE-1. [Methods](methods.md) compares them. Default: that of `drafter.init`, else the first that
    `export.engines` serve."""
    depth: Depth = 3
    """Tokens drafted per round, 1 to 15. Default: that of `drafter.init`; else 3 if small or a mixture of experts; else
    5, and 4 for `medusa`."""
    vocab_size: Annotated[int, Field(ge=2)] | None = None
    """The drafter is taught this many of the most frequent reply tokens, and proposes only those. `eagle` uses the
    target's head, and so proposes any token. Default: 8,192 if small, else 32,000."""
    taps: Annotated[list[Natural], Field(min_length=1), AfterValidator(ascending)] | None = None
    """The layers whose inputs `eagle3` reads, of the target's L. Default: 2, L/2, L-3."""
    norms: Annotated[list[Norm], BeforeValidator(as_list), AfterValidator(ascending)] = []
    """For `eagle3`: see [Levers](methods.md#levers)."""
    init: Place | None = None
    """A drafter to [continue](methods.md#warm-start), or the small LM that a draft model starts from."""
    rebuild_vocabulary: bool = False
    """Choose its draft vocabulary anew from this data."""

    @model_validator(mode="before")
    @classmethod
    def _unset_by_null(cls, value: object) -> object:
        return without_nulls(value, "depth")
