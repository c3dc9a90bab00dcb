"""The base class of the keys that a method adds to the recipe's `drafter` section."""

from typing import ClassVar

from drafthead.configs.sections.base import Section


class MethodSettings(Section):
    """The keys that one method adds to the recipe's `drafter` section.

    Each needs a default, and a field or property of the same name in the method's `DrafterConfig`.
    """

    # The keys that say only how it is trained, so that a warm start may change them. The weights fix all others.
    training_keys: ClassVar[tuple[str, ...]] = ()

    @property
    def switches(self) -> tuple[str, ...]:
        """The departures from the plain method that these settings ask for, each of which an engine must support."""
        return ()

    @property
    def teaches_all_tokens(self) -> bool:
        """Whether the loss covers the target's whole vocabulary, whatever `drafter.vocab_size` says."""
        return False

    @property
    def traits(self) -> tuple[str, ...]:
        """All that an engine must support of these settings: the switches, and what other fields of the config hold."""
        return self.switches
