"""The recipe keys of the block drafters, and those of their defaults that follow the target."""

from typing import Literal

from drafthead.configs.sections.base import SMALL_WIDTH, Count, Natural, Positive
from drafthead.configs.sections.method import MethodSettings
from drafthead.configs.target_facts import default_taps

PUBLISHED_LAYERS = 5
SMALL_TARGET_LAYERS = 2
PUBLISHED_RANK = 256


class BlockSettings(MethodSettings):
    """The recipe keys that all block drafters take."""

    training_keys = ("anchors", "depth_weighting", "decay_length")

    layers: Count | None = None
    """The number of layers of a [block drafter](block-drafters.md). Default: 2 for a small target, else 5."""
    plain_rope: bool | None = None
    """Gives a block drafter the base of the target's RoPE without its scaling, which llama.cpp may lack.
    Default: the target's RoPE."""
    window: Count | None = None
    """A block drafter's slot sees only what lies fewer than this many positions from it. Default: it sees all."""
    causal: bool = False
    """Hide the later slots of a block from the earlier ones."""
    mask_token_id: Natural | None = None
    """The token whose embedding fills a block's slots after the first. Default: one that ends a text."""
    anchors: Count = 512
    """The most blocks of one document that a step trains on. They are drawn anew each time."""
    depth_weighting: Literal["dpace", "decay"] = "dpace"
    """How a block's depths are [weighted in the loss](block-drafters.md#how-they-are-trained)."""
    decay_length: Positive = 4.0
    """With `depth_weighting: decay`, the weights fall by a factor of e over this many depths."""

    @property
    def teaches_all_tokens(self) -> bool:
        return True

    @property
    def traits(self) -> tuple[str, ...]:
        return ("sliding_window",) if self.window else ()


class DFlashSettings(BlockSettings):
    """The recipe keys of DFlash."""

    reduced_head: bool = False
    """Gives `dflash` or `dspark` a [head of its own](block-drafters.md#a-reduced-head) for `drafter.vocab_size` tokens.
    It is cheaper to train and to run, and fewer engines serve it."""

    @property
    def teaches_all_tokens(self) -> bool:
        return not self.reduced_head

    @property
    def traits(self) -> tuple[str, ...]:
        return (*super().traits, "separate_head", "reduced_vocabulary") if self.reduced_head else super().traits


class DFlash2Settings(BlockSettings):
    """The recipe keys of DFlash2."""

    selector_rank: Count | None = None
    """The width of the tables of the `dflash2` selector. Default: 256, or less for a target narrower than 1,024."""
    selector_top_k: Count = 16
    """The number of candidates for each slot that the `dflash2` selector chooses from."""

    @property
    def traits(self) -> tuple[str, ...]:
        return (*super().traits, *selector_traits(self.selector_top_k))


class DSparkSettings(DFlashSettings):
    """The recipe keys of DSpark."""

    markov_rank: Count | None = None
    """The width of the tables of the `dspark` Markov head. Default: 256, or less for a target narrower than 1,024."""


def selector_traits(top_k: int) -> tuple[str, ...]:
    """Return what an engine must support of a selector with so many candidates."""
    return () if top_k.bit_count() == 1 else ("any_top_k",)


def block_layers(hidden_size: int) -> int:
    """Return the default of `drafter.layers`. Five layers would cost too much beside a small target."""
    return SMALL_TARGET_LAYERS if hidden_size <= SMALL_WIDTH else PUBLISHED_LAYERS


def block_taps(num_layers: int, num_target_layers: int) -> tuple[int, ...]:
    """Return the default taps: one for each layer, spread as DFlash's authors do, but at least EAGLE-3's three."""
    if num_layers <= 3 or num_target_layers < num_layers + 3:
        return default_taps(num_target_layers)
    step = (num_target_layers - 4) / (num_layers - 1)
    return tuple(round(1 + index * step) + 1 for index in range(num_layers))


def table_rank(hidden_size: int) -> int:
    """Return the default width of the tables with a row for each token: a power of two, up to a quarter of a state."""
    return min(PUBLISHED_RANK, 1 << (max(hidden_size // 4, 1).bit_length() - 1))
