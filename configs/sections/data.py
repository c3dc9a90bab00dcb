"""The recipe's `data` section."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from drafthead.configs.sections.base import (
    MAX_CONCURRENCY,
    Count,
    Name,
    Natural,
    Place,
    Positive,
    Section,
    Share,
    as_list,
    without_nulls,
)
from drafthead.configs.server_url import key_variable, root_of
from drafthead.errors import InputError


class SourceSettings(Section):
    path: Place
    """A file, folder, glob, saved dataset or hub id."""
    weight: Positive | None = None
    """Its [share of the mix](data.md#mixing)."""
    limit: Count | None = None
    """Read only its first conversations. Default: all."""
    columns: dict[str, str] = {}
    """Where its records [keep their text](sources.md#other-layouts). Default: `data.columns`."""
    split: Name | None = None
    """Of a dataset. In a folder, a word that the files' paths must hold. Default: `train`, or the only one."""
    config: Name | None = None
    """Of a hub dataset. In a folder, as `split`."""
    revision: Name | None = None
    """Of a hub dataset. Default: latest."""
    streaming: bool = False
    """Read a hub dataset without downloading it first."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return value if isinstance(value, dict | cls) else {"path": value}


class ServerSettings(Section):
    url: Name
    """With or without `/v1`."""
    model: Name | None = None
    """The name to ask for. Name a model here to use it although it is not the target. Default: [the listed model
    that is the target](regeneration.md#which-model-is-asked)."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 64
    """Requests in flight. Each holds a connection, so mind `ulimit -n`."""
    timeout: Positive = 600.0
    """Seconds for one whole reply, its wait in the server's queue included."""
    retries: Natural = 8
    """Further attempts at one request."""

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: object) -> object:
        given = value if isinstance(value, dict | cls) else {"url": value}
        if isinstance(given, dict):  # these raise InputError, as a ValidationError would be explained with its value
            if any("key" in str(name).lower() for name in given):
                raise InputError("data.server takes no key, as recipes are saved", f"Set {key_variable('server')}.")
            if "url" in given:
                root_of("server", str(given["url"]))
        return given


class DataSettings(Section):
    sources: Annotated[list[SourceSettings], BeforeValidator(as_list)] = []
    """A list, each entry a path or a mapping of the keys below. With none, the target writes its own prompts."""
    columns: dict[str, str] = {}
    """As `data.sources.columns`, for each source that has none of its own."""
    max_unusable: Share = 0.05
    """The share of rows that may be unusable, or too long, before the run stops."""
    regenerate: bool = True
    """The target rewrites the answers. `false` keeps those of the sources."""
    server: ServerSettings | None = None
    """An OpenAI-compatible [server that writes them](regeneration.md) in the loaded target's place: its URL, or a
    mapping of the keys below."""
    max_samples: Count | None = None
    """Conversations to train on. Default: all; 2,000 with no source."""
    validation_samples: Natural | None = None
    """Further prompts, which pick the best checkpoint. Default: a tenth, at most 256."""
    held_out_samples: Natural | None = None
    """Further prompts of the sources, the default for evaluation. Default: a tenth, at most 256."""
    max_new_tokens: Annotated[int, Field(ge=2)] = 512
    """The longest reply that the target writes. Its default is at most half of the target's limit. Default: 512 if
    small and not thinking, else 2,048."""
    max_length: Annotated[int, Field(ge=3)] = 2048
    """The longest sample, prompt included. Capped at the target's own limit. Default: 2,048 if small and not
    thinking, else 8,192; more if [the data needs it](data.md#lengths)."""
    batch_size: Count = 128
    """Conversations written at once, and stored in one shard."""
    features: Literal["auto", "live", "cached"] = "auto"
    """`cached` [stores](data.md#features) the target's hidden states; `live` recomputes them in every epoch;
    `auto` takes the faster way."""
    seed: Natural = 0
    """For the split, the target's own prompts and sampled replies."""

    @model_validator(mode="before")
    @classmethod
    def _unset_by_null(cls, value: object) -> object:
        return without_nulls(value, "max_new_tokens", "max_length")
