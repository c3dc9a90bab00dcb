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
    PathOrHubId,
    Positive,
    Section,
    Share,
    as_list,
    without_nulls,
)
from drafthead.configs.server_url import key_variable, server_root
from drafthead.errors import InputError


class SourceSettings(Section):
    """One source of prompts or conversations. A bare path stands for a mapping with only that key."""

    path: PathOrHubId
    """Where the source is: a file, a folder, a glob, a saved dataset or a hub id."""
    weight: Positive | None = None
    """The source's [share of the mix](data.md#mixing-sources). Default: every conversation has the same chance."""
    limit: Count | None = None
    """How many conversations to read from the start of the source. Default: all."""
    columns: dict[str, str] = {}
    """Where the source's records [keep their text](data.md#what-if-my-layout-is-another). Default: `data.columns`."""
    split: Name | None = None
    """Which split of a dataset to read. For a folder, it is a word that the files' paths must hold. Default: `train`,
    or the only split."""
    config: Name | None = None
    """Which configuration of a hub dataset to read. For a folder, it is a word that the files' paths must hold."""
    revision: Name | None = None
    """Which branch, tag or commit of a hub dataset to read. Default: the latest."""
    streaming: bool = False
    """Read a hub dataset without downloading it first."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return value if isinstance(value, dict | cls) else {"path": value}


class ServedStatesSettings(Section):
    """How a run with `data.features: server` takes the hidden states that its server writes."""

    cache: bool | None = None
    """Whether to store the hidden states with the data. Otherwise the server computes them again in every epoch.
    Default: stored, if they take at most half of the free disk."""
    folder: Name | None = None
    """The folder that the server writes into, as this machine sees it. `plan` puts it into the server's command.
    Default: wherever the server says, which with that command is `server-states` in the run folder."""
    max_gb: Positive = 16.0
    """The most gigabytes that the files of all ranks may take in that folder at once."""
    layers: list[Natural] | None = None
    """The layers whose inputs the server writes, if it was not started with the command that `plan` prints."""


class ServerSettings(Section):
    """A server that writes the replies in the target's place. A bare URL stands for a mapping with only that key."""

    url: Name
    """The server's address, with or without `/v1`."""
    model: Name | None = None
    """The model to ask the server for. A model named here is used even if it is not the target. Default: [the listed
    model that is the target](replies.md#which-model-is-asked)."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 64
    """How many requests are sent at once. Each holds a connection, so mind `ulimit -n`."""
    timeout: Positive = 600.0
    """How many seconds the server may take to answer a request, the wait in its queue included."""
    retries: Natural = 20
    """How many times a failed request is tried again. Twenty retries outlast about two minutes of failures."""
    states: ServedStatesSettings = ServedStatesSettings()

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: object) -> object:
        if isinstance(value, cls):
            return value
        fields = value if isinstance(value, dict) else {"url": value}
        # These checks raise InputError, as a ValidationError would be explained with its value, which may be a secret.
        if any("key" in str(name).lower() for name in fields):
            raise InputError("data.server takes no key, as recipes are saved", f"Set {key_variable('server')}.")
        if "url" in fields:
            server_root("server", str(fields["url"]))
        return fields


class DataSettings(Section):
    """Where the prompts come from, who answers them, and how they are split and stored."""

    sources: Annotated[list[SourceSettings], BeforeValidator(as_list)] = []
    """The sources of prompts. Each is a path, or a mapping of the keys below. With none, the run
    [makes its own](data.md#training-without-data)."""
    folder: Name | None = None
    """Where replies and cached hidden states are kept. Runs that [share it](experiments.md#sharing-replies) write each
    only once, even at the same time. Default: `data` in the run folder."""
    columns: dict[str, str] = {}
    """Where records keep their text, for each source that has no `columns` of its own."""
    max_unusable: Share = 0.05
    """The share of rows that may be unusable, or too long, before the run stops."""
    regenerate: bool = True
    """Whether the target rewrites the answers. `false` keeps those of the sources."""
    server: ServerSettings | None = None
    """An OpenAI-compatible [server that writes the answers](replies.md#letting-a-server-write-the-replies) in the
    loaded target's place: its URL, or a mapping of the keys below."""
    max_samples: Count | None = None
    """The most conversations to train on. Default: all of the sources', or 2,000 if there is no source."""
    validation_samples: Natural | None = None
    """How many further prompts are set aside to pick the best checkpoint. Default: a tenth, at most 256."""
    held_out_samples: Natural | None = None
    """How many further prompts of the sources are set aside for evaluation. Default: a tenth, at most 256."""
    max_new_tokens: Annotated[int, Field(ge=2)] = 512
    """The longest reply that the target writes, in tokens. Default: 512 for a small target that does not think, and
    otherwise 2,048, but at most half of the target's limit."""
    max_length: Annotated[int, Field(ge=3)] = 2048
    """The longest sample in tokens, prompt included. It is capped at the target's own limit. Default: 2,048 for a small
    target that does not think, and otherwise 8,192, or more if [the data needs
    it](data.md#how-long-can-a-sample-be)."""
    batch_size: Count = 128
    """How many conversations are written at once, and stored in one shard."""
    features: Literal["auto", "live", "cached", "server"] = "auto"
    """Where training gets the target's hidden states. `cached` [stores](training.md#live-or-cached-hidden-states) them,
    `live` recomputes them in every epoch, and `auto` takes the faster way. With `server`, `data.server`
    [computes](server-states.md) them, and no layer of the target is loaded."""
    seed: Natural = 0
    """The random seed for the split, the target's own prompts and sampled replies."""

    @property
    def wants_cache(self) -> bool | None:
        """Whether these settings ask for a cache of hidden states, or None if they leave that open."""
        if self.features == "server" and self.server:
            return self.server.states.cache
        return None if self.features == "auto" else self.features == "cached"

    @model_validator(mode="before")
    @classmethod
    def _unset_by_null(cls, value: object) -> object:
        return without_nulls(value, "max_new_tokens", "max_length")
