"""What every section of a recipe is built from."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from drafthead.errors import InputError


def not_boolean(value: object) -> object:
    if isinstance(value, bool):  # pydantic would read `true` as 1
        raise ValueError("Input should be a number")
    return value


def as_list(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int | dict) else value


def ascending(values: list[Any]) -> list[Any]:
    return sorted(set(values))


def switch_to_section(value: object) -> object:
    """A section that is off until it is given may also be turned on or off with a plain switch."""
    return {} if value is True else None if value is False else value


def without_nulls(section: object, *keys: str) -> object:
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if value is not None or key not in keys}


def without_secret(place: str) -> str:
    if re.search(r"://|^[^/:]*:[^/@]*@|[?&]\w+=|\bhf_[A-Za-z0-9]{30}", place):
        raise InputError(  # pydantic's own error would quote the value
            "A source, model or file cannot be a URL or hold credentials",
            "Download it, or give its hub id as OWNER/NAME and log in with `hf auth login`.",
        )
    return place


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(not_boolean)]
Count = Annotated[Natural, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(not_boolean)]
Positive = Annotated[Amount, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
Place = Annotated[Name, AfterValidator(without_secret)]
Share = Annotated[Amount, Field(le=1)]
MAX_DEPTH, MAX_NODES, MAX_CONCURRENCY = 15, 255, 4096
Depth = Annotated[Count, Field(le=MAX_DEPTH)]
Nodes = Annotated[Count, Field(le=MAX_NODES)]
Degree = Annotated[Count, Field(le=64)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)

    def by_default(self, **defaults: object) -> Self:
        return self.changed(**{key: value for key, value in defaults.items() if getattr(self, key) is None})

    def value(self, key: str) -> Any:
        """Return the value of a dotted key, or None if its section is off."""
        name, _, rest = key.partition(".")
        found = getattr(self, name)
        return found.value(rest) if rest and found is not None else found

    def is_given(self, key: str) -> bool:
        name, _, rest = key.partition(".")
        found = getattr(self, name)
        return found is not None and (found.is_given(rest) if rest else name in self.model_fields_set)

    def with_value(self, key: str, value: object) -> Self:
        name, _, rest = key.partition(".")
        return self.changed(**{name: getattr(self, name).with_value(rest, value) if rest else value})

    def with_defaults(self, values: Mapping[str, object]) -> Self:
        """Set those of these dotted keys that are not given."""
        section = self
        for key, value in values.items():
            section = section if self.is_given(key) else section.with_value(key, value)
        return section

    def without(self, key: str) -> Self:
        """Return a copy in which this dotted key was never given."""
        name, _, rest = key.partition(".")
        if rest:
            return self.changed(**{name: inner.without(rest)}) if (inner := getattr(self, name)) else self
        section = self.changed(**{name: type(self).model_fields[name].default})
        section.model_fields_set.discard(name)
        return section
