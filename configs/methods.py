"""The table of drafting methods: for each, its recipe keys, its defaults, its checks and where its network lives.

Nothing here imports torch, so a recipe is checked at once. The other half of a method is its network, which follows
the contract in `models/drafters/base.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from drafthead.configs.block_settings import BlockSettings, DFlash2Settings, DFlashSettings, DSparkSettings
from drafthead.configs.sections.base import as_list, ascending
from drafthead.configs.sections.method import MethodSettings
from drafthead.errors import InputError

if TYPE_CHECKING:
    from drafthead.configs.schema import Recipe

Norm = Literal["norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"]  # vLLM's names and meanings
# With this base, a quarter of a head's dimensions tell positions, and the rest match tokens at any distance.
LOOKUP_ROPE = {"rope_type": "default", "rope_theta": 1e16}


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """One row of the table of methods."""

    name: str  # the value of drafter.method
    title: str | None = None  # what a model card calls it, if not by its name
    network: str | type  # its `Drafter` class, or "module:Class" to put off importing torch
    settings: type[MethodSettings] = MethodSettings
    optional_keys: tuple[str, ...] = ()  # those of OPTIONAL_KEYS that it takes
    check: Callable[["Recipe"], None] | None = None  # raises InputError for a recipe that it cannot follow

    fixed_depth: bool = False  # it cannot draft beyond the depth that it was trained for
    starts_from_language_model: bool = False  # it needs a drafter.init, which may be a plain causal LM
    has_llama_layer: bool = False  # it has a layer like the target's, whose heads an engine's degree must suit
    has_lookup_rope: bool = False  # a new one has LOOKUP_ROPE in that layer, whatever the target has

    # Defaults of the recipe.
    base_learning_rate: float = 0.025  # it is divided by the square root of the target's hidden size
    large_target_depth: int = 5
    optimizer: Literal["adamw", "muon"] = "adamw"
    teacher_temperature: float = 0.5
    unroll_depth: int | None = None  # None stands for drafter.depth
    regression_weight: float = 0.0
    feature_noise: float = 0.0


# The keys of the common sections that a method takes only if it lists them.
OPTIONAL_KEYS = (
    "drafter.taps",
    "train.feature_noise",
    "train.joint",  # only for a method that reads no taps, and trains on all anchors
    "train.lora",
    "train.regression_weight",
    "train.unroll_depth",
)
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


class Eagle3Settings(MethodSettings):
    """The recipe keys of EAGLE-3."""

    norms: Annotated[list[Norm], BeforeValidator(as_list), AfterValidator(ascending)] = []
    """The optional norms of an `eagle3` drafter. See [Methods](methods.md#settings-that-change-what-is-learnt)."""

    @property
    def switches(self) -> tuple[str, ...]:
        return tuple(self.norms)


def _require_start(recipe: "Recipe") -> None:
    if not recipe.drafter.init:
        raise InputError(
            "A draft model starts from a small language model",
            "Name one that shares the target's tokenizer in drafter.init.",
        )


def _block_method(name: str, title: str, settings: type[BlockSettings]) -> MethodSpec:
    return MethodSpec(
        name=name,
        title=title,
        network=f"drafthead.models.drafters.{name}:{title}",
        settings=settings,
        optional_keys=("drafter.taps", "train.feature_noise"),
        fixed_depth=True,
        has_llama_layer=True,
        large_target_depth=7,
        optimizer="muon",
    )


# In order of preference: an unset drafter.method is the first that the engines serve.
_BUILT_IN = (
    MethodSpec(
        name="eagle3",
        title="EAGLE-3",
        network="drafthead.models.drafters.eagle3:Eagle3",
        settings=Eagle3Settings,
        optional_keys=("drafter.taps", "train.unroll_depth", "train.feature_noise"),
        has_llama_layer=True,
        has_lookup_rope=True,
        optimizer="muon",
    ),
    MethodSpec(
        name="eagle",
        title="EAGLE-1",
        network="drafthead.models.drafters.eagle:Eagle",
        optional_keys=("train.unroll_depth", "train.feature_noise", "train.regression_weight"),
        has_llama_layer=True,
        optimizer="muon",
        teacher_temperature=1.0,
        unroll_depth=1,
        regression_weight=10.0,
        feature_noise=0.1,
    ),
    MethodSpec(
        name="medusa",
        title="Medusa",
        network="drafthead.models.drafters.medusa:Medusa",
        optional_keys=("train.joint",),
        fixed_depth=True,
        base_learning_rate=0.075,
        large_target_depth=4,
    ),
    _block_method("dspark", "DSpark", DSparkSettings),
    _block_method("dflash2", "DFlash2", DFlash2Settings),
    _block_method("dflash", "DFlash", DFlashSettings),
    MethodSpec(
        name="draft_model",
        title="Small-model",
        network="drafthead.models.drafters.draft_model:DraftModel",
        optional_keys=("train.lora",),
        check=_require_start,
        starts_from_language_model=True,
        base_learning_rate=0.001,
        teacher_temperature=1.0,
        unroll_depth=1,
    ),
)
METHODS: dict[str, MethodSpec] = {spec.name: spec for spec in _BUILT_IN}


def register_method(spec: MethodSpec) -> None:
    """Add a method, so that recipes and stored drafters may name it in this process."""
    if spec.name in METHODS:
        raise ValueError(f"A method named {spec.name} is registered already.")
    METHODS[spec.name] = spec


def unregister_method(name: str) -> None:
    """Remove a method that `register_method` added."""
    del METHODS[name]


def method_settings_classes() -> list[type[MethodSettings]]:
    """Return the classes whose fields are further keys of the recipe's `drafter` section."""
    return list(dict.fromkeys(spec.settings for spec in METHODS.values()))


def _require_registered(name: object) -> object:
    if not isinstance(name, str) or name not in METHODS:
        *others, last = map(repr, METHODS)
        raise ValueError(f"Input should be {', '.join(others)} or {last}")
    return name


MethodName = Annotated[str, BeforeValidator(_require_registered)]


# The conversations that published drafters were trained on, as their authors give them.
PUBLISHED_SIZES = {"EAGLE": 68_000, "EAGLE-3": 532_000, "speculators' for Qwen3-8B": 508_000}
