"""What SGLang's class for each target lends to a drafter, and how it numbers the taps.

`scripts/sglang_support.py` writes the table from SGLang's source.
"""

from collections.abc import Sequence
from importlib.resources import files
from typing import Literal

from pydantic import BaseModel

from drafthead.configs.target_facts import TargetFacts

# A config's ids usually number layers' outputs. Two families take them for inputs in some cases, which these name.
TapNumbering = Literal["outputs", "outputs_if_first_is_1", "outputs_unless_last_is_depth"]


class TargetClass(BaseModel, frozen=True):
    """One of SGLang's model classes. It is "unknown" in whatever its source does not show plainly."""

    model_types: list[str]  # those of transformers that have a class of its name
    eagle: Literal["yes", "no", "unknown"]
    taps: TapNumbering | Literal["no", "wrong", "unknown"]  # "wrong" if it captures other states than layers' inputs
    dflash: Literal["yes", "no", "unknown"]  # and DFlash2
    dspark: Literal["yes", "no", "scaled", "unknown"]  # "scaled" if it would get the embedding times a factor

    def support(self, method: str) -> str:
        """Return "no", "wrong", "scaled" or "unknown" unless it is known to have the hooks that this method needs."""
        of_blocks = {"dflash": self.dflash, "dflash2": self.dflash, "dspark": self.dspark}
        return {"eagle": self.eagle, "eagle3": self.taps, **of_blocks}.get(method, "yes")


class _Table(BaseModel, frozen=True):
    version: str
    targets: dict[str, TargetClass]


_TABLE = _Table.model_validate_json(files("drafthead.configs.engines").joinpath("sglang_targets.json").read_bytes())
VERSION = _TABLE.version


def target_class(target: TargetFacts) -> TargetClass | None:
    """Return SGLang's own class for a target, or None if it has none."""
    if target.architecture:
        return _TABLE.targets.get(target.architecture)
    return next((row for row in _TABLE.targets.values() if target.model_type in row.model_types), None)


def captured_taps(layer_ids: Sequence[int], target: TargetFacts | None) -> list[int]:
    """Return the layers whose inputs the target captures for these ids of a drafter's config, in order."""
    row = target_class(target) if target else None
    are_inputs = False
    if row and row.taps == "outputs_if_first_is_1":
        are_inputs = layer_ids[0] != 1
    if target and row and row.taps == "outputs_unless_last_is_depth":
        are_inputs = max(layer_ids) == target.num_layers
    return sorted(layer_ids if are_inputs else [layer + 1 for layer in layer_ids])


def layer_ids_for(taps: Sequence[int], target: TargetFacts | None) -> list[int] | None:
    """Return the ids for which the target captures these taps, or None if there are none.

    Tap 0, the embedding, is the output of layer -1.
    """
    candidates = ([tap - 1 for tap in taps], list(taps))
    return next((layer_ids for layer_ids in candidates if captured_taps(layer_ids, target) == list(taps)), None)
