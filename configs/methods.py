"""The methods, and the defaults that follow them."""

from typing import Literal, NamedTuple

# Best first: an unset method is the first that the engines serve.
Method = Literal["eagle3", "eagle", "medusa", "draft_model"]
Norm = Literal["norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"]  # vLLM's names and meanings


class MethodDefaults(NamedTuple):
    rate_at_unit_width: float
    keys: tuple[str, ...]  # those that it takes, of the recipe keys that not every method does
    teacher_temperature: float = 0.5
    unroll_depth: int | None = None  # if not the drafter's depth
    regression_weight: float = 0.0
    feature_noise: float = 0.0
    optimizer: str = "adamw"


_EAGLE_KEYS = ("train.unroll_depth", "train.feature_noise")
METHOD_DEFAULTS: dict[Method, MethodDefaults] = {
    "eagle3": MethodDefaults(0.025, (*_EAGLE_KEYS, "drafter.taps", "drafter.norms"), optimizer="muon"),
    "eagle": MethodDefaults(
        0.025,
        (*_EAGLE_KEYS, "train.regression_weight"),
        teacher_temperature=1.0,
        unroll_depth=1,
        regression_weight=10.0,
        feature_noise=0.1,
        optimizer="muon",
    ),
    "medusa": MethodDefaults(0.075, ("train.joint",)),
    "draft_model": MethodDefaults(0.001, ("train.lora",), teacher_temperature=1.0, unroll_depth=1),
}
# The keys whose defaults follow the method.
METHOD_KEYS = (
    "train.optimizer",
    "train.loss",
    "train.teacher_temperature",
    "train.unroll_depth",
    "train.regression_weight",
    "train.feature_noise",
    "train.joint.recipe",
    "train.joint.head_weight",
    "train.joint.learning_rate",
    "train.joint.heads_first",
)
