"""The base class of a recipe's sections, and the value types and validators that they share."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from drafthead.errors import InputError

MAX_DEPTH = 15
MAX_NODES = 255
MAX_CONCURRENCY = 4096
SMALL_WIDTH = 1024  # the largest hidden size of a small target

_URL_OR_CREDENTIAL = re.compile(
    r"""
    ://                       # a URL
    | ^[^/:]*:[^/@]*@         # user:password@
    | [?&]\w+=                # a query
    | \bhf_[A-Za-z0-9]{30}    # a Hugging Face token
    """,
    re.VERBOSE,
)


def not_boolean(value: object) -> object:
    """Refuse a boolean in the place of a number, as pydantic would read `true` as 1."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def as_list(value: object) -> Any:
    """Read a single value as a list of one, and no value as an empty list."""
    if value is None:
        return []
    if isinstance(value, str | int | dict):
        return [value]
    return value


def ascending(values: list[Any]) -> list[Any]:
    """Return the values sorted, each of them once."""
    return sorted(set(values))


def switch_to_section(value: object) -> object:
    """Read `true` as an optional section with all its defaults, and `false` as that section turned off."""
    if value is True:
        return {}
    if value is False:
        return None
    return value


def without_nulls(section: object, *keys: str) -> object:
    """Drop those of `keys` that are null in a section's raw values, so that they count as not given."""
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if value is not None or key not in keys}


def without_secret(place: str) -> str:
    """Return a path or a Hub id as it is, and refuse a URL or anything that holds credentials."""
    if _URL_OR_CREDENTIAL.search(place):
        raise InputError(  # pydantic's own error would quote the value
            "A source, model or file cannot be a URL or hold credentials",
            "Download it, or give its hub id as OWNER/NAME and log in with `hf auth login`.",
        )
    return place


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(not_boolean)]  # 0, 1, 2, ...
Count = Annotated[Natural, Field(ge=1)]  # 1, 2, 3, ...
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(not_boolean)]  # a finite number from 0
Positive = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(le=1)]  # from 0 to 1
Name = Annotated[str, Field(min_length=1)]
PathOrHubId = Annotated[Name, AfterValidator(without_secret)]
Depth = Annotated[Count, Field(le=MAX_DEPTH)]  # of a chain or a tree of drafts
Nodes = Annotated[Count, Field(le=MAX_NODES)]  # of a tree of drafts
Degree = Annotated[Count, Field(le=64)]  # of tensor parallelism


class Section(BaseModel):
    """A group of settings that cannot be changed in place, and that refuses unknown keys.

    A dotted key, such as `train.joint.recipe`, reaches into nested sections. A key is "given" once it has been set,
    even to its default value. The methods that return a changed copy do not validate it.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    def changed(self, **values: object) -> Self:
        """Return a copy with these values."""
        return self.model_copy(update=values)

    def with_nones_filled(self, **defaults: object) -> Self:
        """Return a copy with these values in the place of those that are None."""
        missing = {key: value for key, value in defaults.items() if getattr(self, key) is None}
        return self.changed(**missing)

    def value(self, key: str) -> Any:
        """Return the value of a dotted key, or None if its section is off."""
        name, _, inner_key = key.partition(".")
        child = getattr(self, name)
        if inner_key and child is not None:
            return child.value(inner_key)
        return child

    def is_given(self, key: str) -> bool:
        """Return whether a dotted key was set, and to something other than None."""
        name, _, inner_key = key.partition(".")
        child = getattr(self, name)
        if child is None:
            return False
        if inner_key:
            return bool(child.is_given(inner_key))
        return name in self.model_fields_set

    def with_value(self, key: str, value: object) -> Self:
        """Return a copy in which a dotted key has this value."""
        name, _, inner_key = key.partition(".")
        if inner_key:
            value = getattr(self, name).with_value(inner_key, value)
        return self.changed(**{name: value})

    def with_defaults(self, values: Mapping[str, object]) -> Self:
        """Return a copy in which each of these dotted keys is set, unless it is given already."""
        section = self
        for key, value in values.items():
            if not self.is_given(key):
                section = section.with_value(key, value)
        return section

    def without(self, key: str) -> Self:
        """Return a copy in which a dotted key was never given."""
        name, _, inner_key = key.partition(".")
        if inner_key:
            child = getattr(self, name)
            return self.changed(**{name: child.without(inner_key)}) if child else self
        section = self.changed(**{name: type(self).model_fields[name].default})
        section.model_fields_set.discard(name)
        return section
