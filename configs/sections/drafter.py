"""The recipe's `drafter` section: the keys that methods share, and beside them those of the chosen method."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from drafthead.configs.methods import METHODS, Eagle3Settings, MethodName, MethodSpec
from drafthead.configs.sections.base import Depth, Natural, PathOrHubId, Section, ascending, without_nulls
from drafthead.configs.sections.method import MethodSettings


class DrafterSettings(Section):
    """What drafter to train.

    The keys of a method's `MethodSettings` are held as pydantic's extra fields, so that they outlast a change of
    `method`: an unset method is chosen only once the target or `drafter.init` has been read.
    """

    model_config = ConfigDict(extra="allow")

    method: MethodName = "eagle3"
    """The drafting method. `eagle` is EAGLE-1, and [Methods](methods.md) compares them all.
    Default: that of `drafter.init`, else the first that `export.engines` serve."""
    depth: Depth = 3
    """The number of tokens drafted per round, from 1 to 15. Default: that of `drafter.init`; else 3 for a small target
    or a mixture of experts; else 5 (4 for `medusa`, 7 for a block drafter)."""
    vocab_size: Annotated[int, Field(ge=2)] | None = None
    """The drafter is taught this many of the most frequent reply tokens, and proposes only those. `eagle` uses the
    target's head, and so proposes any token. A block drafter is taught all tokens, unless `reduced_head` is set.
    Default: 8,192 for a small target, else 32,000."""
    taps: Annotated[list[Natural], Field(min_length=1), AfterValidator(ascending)] | None = None
    """The target layers whose inputs `eagle3` or a block drafter reads. Default: 2, L/2 and L-3 of the target's L
    layers; for a block drafter of over three layers, one for each, from 2 to L-2."""
    init: PathOrHubId | None = None
    """A drafter to [continue](methods.md#continuing-a-drafter), or the small LM that a draft model starts from."""
    rebuild_vocabulary: bool = False
    """Choose the draft vocabulary of `drafter.init` anew from this run's data."""

    @model_validator(mode="before")
    @classmethod
    def _unset_by_null(cls, value: object) -> object:
        return without_nulls(value, "depth")

    @model_validator(mode="after")
    def _validate_method_keys(self) -> Self:
        """Validate each extra key by a method that has it. `Recipe.check_method` refuses those of other methods."""
        by_class: dict[type[MethodSettings], dict[str, Any]] = {}
        for name, value in self._method_values.items():
            by_class.setdefault(self._settings_class(name), {})[name] = value
        for settings_class, values in by_class.items():
            validated = settings_class.model_validate(values)
            self._method_values.update(validated.model_dump(include=set(values)))
        return self

    @property
    def spec(self) -> MethodSpec:
        """The chosen method's row in the table of methods."""
        return METHODS[self.method]

    @property
    def method_settings(self) -> MethodSettings:
        """The values of the chosen method's own keys, with their defaults."""
        names = self.spec.settings.model_fields
        values = {name: value for name, value in self._method_values.items() if name in names}
        return self.spec.settings.model_validate(values)

    def foreign_method_keys(self) -> list[str]:
        """Return the names of other methods' own keys that are set to something else than their default."""
        names = []
        for name, value in self._method_values.items():
            # Several methods may have a key of one name, each with a default of its own.
            takers = [spec.settings for spec in METHODS.values() if name in spec.settings.model_fields]
            if self.spec.settings not in takers and all(value != getattr(taker(), name) for taker in takers):
                names.append(name)
        return names

    def with_method_defaults(self) -> Self:
        """Return a copy with every key of the chosen method filled in, and without the keys of other methods."""
        section = self
        for name in self._method_values:
            section = section.without(name)
        # The record of every stored training has EAGLE-3's keys, whatever its method, and a resumed run must match it.
        return section.changed(**Eagle3Settings().model_dump() | self.method_settings.model_dump())

    def value(self, key: str) -> Any:
        if key in type(self).model_fields:
            return super().value(key)
        default = getattr(self.spec.settings(), key, None)
        return self._method_values.get(key, default)

    def is_given(self, key: str) -> bool:
        return key in self.model_fields_set and self.value(key) is not None

    def without(self, key: str) -> Self:
        if key in type(self).model_fields:
            return super().without(key)
        section = self.model_copy()
        section._method_values.pop(key, None)
        section.model_fields_set.discard(key)
        return section

    @property
    def _method_values(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    def _settings_class(self, name: str) -> type[MethodSettings]:
        """Return the class that defines a key. If none does, return the chosen method's, which will refuse it."""
        for spec in (self.spec, *METHODS.values()):
            if name in spec.settings.model_fields:
                return spec.settings
        return self.spec.settings
