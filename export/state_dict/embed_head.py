"""Copies of the target's embedding and head, for engines that do not lend them."""

from collections.abc import Callable

from torch import Tensor

from drafthead.models.drafters.base import DrafterConfig
from drafthead.models.target.files import TargetFiles

Parts = tuple[DrafterConfig, dict[str, Tensor]]


def with_embedding(config: DrafterConfig, weights: dict[str, Tensor], target: Callable[[], TargetFiles]) -> Parts:
    if "own_embedding" in config.switches:
        return config, weights
    config = config.model_copy(update={"switches": (*config.switches, "own_embedding")})
    return config, weights | {"own_embedding": target().embedding()}


def with_head(config: DrafterConfig, weights: dict[str, Tensor], target: Callable[[], TargetFiles]) -> Parts:
    if not config.borrows_head:
        return config, weights
    head, switches = target().head(), (*config.switches, *["own_head"] * (config.method == "eagle"))
    names = {
        "eagle": ["own_head"],
        "eagle3": ["lm_head.weight"],
        "medusa": [f"heads.{i}.weight" for i in range(config.depth)],
    }
    config = config.model_copy(update={"borrows_head": False, "switches": switches})
    return config, weights | {
        name: head.clone() for name in names[config.method]
    }  # a file may not hold one tensor twice
