"""The shape of a drafter: all that is needed to build its network. It is stored beside the weights."""

from typing import ClassVar, Self

from pydantic import BaseModel, model_validator
from transformers import PreTrainedConfig

from drafthead.configs.engines.base import DrafterShape
from drafthead.configs.methods import METHODS, MethodName, MethodSpec
from drafthead.configs.sections.base import MAX_DEPTH, Count, Natural
from drafthead.configs.sections.drafter import DrafterSettings


class DrafterConfig(BaseModel, frozen=True, extra="forbid"):
    """The fields that every method has. A method's subclass adds its own, and overrides the traits that differ."""

    # Whether it reads the target's hidden states. If not, it suits any target with the same tokenizer.
    reads_hidden_states: ClassVar[bool] = True
    # Whether it looks tokens up in the target's embedding, of which some exports then need a copy.
    reads_embedding: ClassVar[bool] = True
    # Whether unrolling fewer anchors takes less memory, so that a long document is worth training in pieces.
    unrolls_in_pieces: ClassVar[bool] = True
    # What `switches` may hold.
    allowed_switches: ClassVar[tuple[str, ...]] = ("own_embedding",)

    method: MethodName
    depth: Count  # the drafts per round that it is meant for
    hidden_size: Count
    vocab_size: Count  # the target's
    draft_vocab_size: Count
    borrows_head: bool = False  # it proposes through the target's head, and so from the whole vocabulary
    taps: tuple[Natural, ...] = ()  # the target layers whose inputs it reads, ascending
    switches: tuple[str, ...] = ()  # its departures from the plain method, each of which an engine must support

    @model_validator(mode="after")
    def _check_switches(self) -> Self:
        for switch in self.switches:
            if switch not in self.allowed_switches:
                raise ValueError(f"{self.method} has no switch {switch}")
        return self

    @classmethod
    def of_language_model(cls, method: str, depth: int, model_config: PreTrainedConfig) -> Self:
        """Return the shape of a drafter that starts from this causal LM, for a method whose spec says that it does."""
        raise NotImplementedError(f"{method} does not start from a language model.")

    @property
    def spec(self) -> MethodSpec:
        """The method's row in the table of methods."""
        return METHODS[self.method]

    @property
    def max_depth(self) -> int:
        """The greatest depth that it can draft to."""
        return self.depth if self.spec.fixed_depth else MAX_DEPTH

    @property
    def max_trainable_depth(self) -> int:
        """The greatest depth that a warm start can train it for."""
        return self.max_depth

    @property
    def placeholder_tokens(self) -> tuple[int, ...]:
        """The tokens that stand for no text, whose rows another trainer may have trained in a copy of the embedding."""
        return ()

    @property
    def max_anchors(self) -> int | None:
        """The most anchors of a document that one training step uses, or None for all of them."""
        return None

    @property
    def tokens_per_anchor(self) -> int | None:
        """What an anchor counts towards train.micro_batch_tokens, if it holds far more memory than a row does."""
        return None

    @property
    def depths_interact(self) -> bool:
        """Whether a depth's drafts change with the number of depths in the round, so that each needs its own unroll."""
        return False

    @property
    def shape(self) -> DrafterShape:
        """All that an engine must support beyond the plain method."""
        return DrafterShape(set(self.switches), self.taps)

    def loss_vocab_size(self, settings: DrafterSettings) -> int:
        """Return how many tokens it is taught, if it is trained with these settings."""
        return settings.vocab_size or self.vocab_size

    def recipe_settings(self) -> dict[str, object]:
        """Return the keys of the recipe's `drafter` section that this config holds, with their values."""
        settings: dict[str, object] = {"method": self.method, "taps": list(self.taps) or None}
        for name in self.spec.settings.model_fields:
            settings[name] = getattr(self, name)
        return settings

    def as_first_released(self, target: PreTrainedConfig) -> Self:
        """Return the shape that the first release gave this drafter, whose checkpoints do not record theirs."""
        return self

    def continued(self, settings: DrafterSettings) -> Self:
        """Return the config with which a warm start goes on: this one, with the recipe's depth and training keys."""
        keys = ("depth", *self.spec.settings.training_keys)
        return self.model_copy(update={key: settings.value(key) for key in keys})
