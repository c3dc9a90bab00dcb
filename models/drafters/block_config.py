"""The shape of a block drafter, as DFlash has it. DFlash2 and DSpark add fields of their own."""

import copy
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import Field
from transformers import LlamaConfig

from drafthead.configs.engines.base import DrafterShape
from drafthead.configs.engines.parallelism import AttentionHeads
from drafthead.configs.sections.base import MAX_DEPTH, Count, Natural, Positive
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.models.drafters.config import DrafterConfig


class Visibility(NamedTuple):
    """What the slots of a block see in one layer."""

    window: Count | None = None  # a slot sees the keys that lie fewer than so many positions from its own
    causal: bool = False  # it does not see the slots after it


class BlockConfig(DrafterConfig, frozen=True):
    """The shape of a DFlash drafter."""

    # Only other trainers' drafters have these.
    allowed_switches: ClassVar[tuple[str, ...]] = ("own_embedding", "own_head", "attention_bias")

    layer: dict[str, Any]  # the sizes and RoPE settings of its layers, as keys of a Llama config
    plain_rope: bool | None = None  # as its recipe had it; `layer` holds the outcome
    visibility: tuple[Visibility, ...] = Field(min_length=1)  # of each layer
    mask_token_id: Natural  # whose embedding fills the slots after the root's
    sample_from_anchor: bool = False  # the root's slot gives the first draft; otherwise it gives none

    # How it is trained, as the recipe's keys say.
    anchors: Count = 512
    depth_weighting: Literal["dpace", "decay"] = "dpace"
    decay_length: Positive = 4.0

    @property
    def layers(self) -> int:
        """The number of its layers."""
        return len(self.visibility)

    @property
    def window(self) -> int | None:
        """The window of those layers that have one."""
        return max((layer.window for layer in self.visibility if layer.window), default=None)

    @property
    def causal(self) -> bool:
        """Whether no slot sees a later one, in any layer."""
        return all(layer.causal for layer in self.visibility)

    @property
    def reduced_head(self) -> bool:
        """Whether it trains a head of its own, and so may have a smaller vocabulary than the target."""
        return not self.borrows_head and "own_head" not in self.switches

    @property
    def block_size(self) -> int:
        """The number of slots at its trained depth."""
        return self.num_slots(self.depth)

    def num_slots(self, depth: int) -> int:
        """Return the size of the block that gives so many drafts."""
        return depth if self.sample_from_anchor else depth + 1

    @property
    def depths_interact(self) -> bool:
        return not self.causal

    @property
    def max_trainable_depth(self) -> int:
        return MAX_DEPTH  # no weight belongs to one depth

    @property
    def placeholder_tokens(self) -> tuple[int, ...]:
        return (self.mask_token_id,)

    @property
    def max_anchors(self) -> int:
        return self.anchors

    @property
    def tokens_per_anchor(self) -> int:
        return self.block_size

    @property
    def shape(self) -> DrafterShape:
        has_trait = {
            "sliding_window": self.window is not None,
            "mixed_windows": len({layer.window for layer in self.visibility}) > 1,
            "mixed_causality": len({layer.causal for layer in self.visibility}) > 1,
            "separate_head": self.reduced_head,
            "reduced_vocabulary": self.draft_vocab_size < self.vocab_size,
            # DFlash's root slot usually gives no draft, and DSpark's does.
            "other_first_slot": self.sample_from_anchor != type(self).model_fields["sample_from_anchor"].default,
        }
        traits = {*self.switches, *(trait for trait, has in has_trait.items() if has)}
        heads = AttentionHeads(self.layer["num_attention_heads"], self.layer["num_key_value_heads"])
        return DrafterShape(traits, self.taps, heads=heads, window=self.window, layer=self.layer)

    def loss_vocab_size(self, settings: DrafterSettings) -> int:
        # Nothing ties its states to the target's, so a token that the loss left out would soon outscore all others.
        return super().loss_vocab_size(settings) if self.reduced_head else self.vocab_size

    def llama(self) -> LlamaConfig:
        """Return the transformers config of its layers, which are Llama's with a norm on queries and keys."""
        return LlamaConfig(hidden_size=self.hidden_size, num_hidden_layers=self.layers, **copy.deepcopy(self.layer))
