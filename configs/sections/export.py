"""The recipe's `export` section."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
)

from drafthead.configs.sections.base import (
    Count,
    Degree,
    Depth,
    Name,
    Section,
    as_list,
    not_boolean,
)
from drafthead.errors import InputError

Engine = Literal["vllm", "nxdi"]
Generation = Literal[1, 2, 3]  # of Neuron's vLLM: 0.9, the plugin on NxDI, the plugin without it


class EngineSettings(Section):
    tensor_parallel: Degree | None = None
    """For the command and the manifests: the smallest power of two at which the weights fill at most half of 80 GB
    GPUs. Default: by the target's size."""
    image: Name | None = None
    """For the manifests. Default: `vllm/vllm-openai:v0.32.0`."""
    depth: Depth | None = None
    """The drafts per round to serve. Default: the predicted best."""


class NxdiSettings(EngineSettings):
    tensor_parallel: Degree | None = None
    """As for vLLM, with 24 GB logical cores, and from 2. Default: by the target's size."""
    image: Name | None = None
    """For the manifests. The default leaves the registry for you to fill in. Default: AWS's for the generation."""
    depth: Depth | None = None
    """As for vLLM. With it, EAGLE-1 gets a chain and no tree. Medusa always runs all its heads. Default: the predicted
    best."""
    generation: Annotated[Generation, BeforeValidator(not_boolean)] = 2
    """The [generation of Neuron's vLLM](nxdi.md#generations) that will serve it."""
    max_model_len: Annotated[Count, Field(ge=128)] | None = None
    """The sequence length to compile for. Default: 4096, or the target's limit."""
    batch_size: Count = 4
    """The sequences that the server compiles for."""


class ExportSettings(Section):
    engines: Annotated[list[Engine], BeforeValidator(as_list)] = ["vllm"]
    """`[]` exports nothing. What they [cannot serve](engines.md#what-each-engine-serves) is refused before any work."""
    vllm: EngineSettings = EngineSettings()
    nxdi: NxdiSettings = NxdiSettings()

    def of(self, engine: Engine) -> EngineSettings:
        section: EngineSettings = getattr(self, engine)
        return section

    def require_heads(self, engine: Engine, heads: int) -> None:
        """Medusa drafts one token with each head, and NxDI always runs them all."""
        least = heads if engine == "nxdi" else 1
        if not least <= (depth := self.of(engine).depth or heads) <= heads:
            cure = f"Set it to {'at most ' * (least < heads)}{heads}, or unset it."
            raise InputError(f"export.{engine}.depth cannot be {depth} with {heads} Medusa heads", cure)

    def with_setting(self, engine: Engine, key: str, value: int) -> "ExportSettings":
        return self.changed(**{engine: self.of(engine).changed(**{key: value})})
