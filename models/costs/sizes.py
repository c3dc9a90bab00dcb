"""The sizes of a target or a drafter that decide what its passes cost."""

from collections.abc import Collection
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from drafthead.configs.engines import MODES
from drafthead.configs.sections.export import Engine, Generation
from drafthead.models.causal_lm import decoder_of
from drafthead.models.costs.cache_size import CacheSize, cache_size
from drafthead.models.drafters.base import Drafter
from drafthead.models.files.loading import skeleton_of


class Size(NamedTuple):
    """In weights, or cached values."""

    layers: int
    width: int
    body: int  # that every token passes through
    head: int
    cached: int  # for each token, in an engine
    stored: int  # beside what it borrows
    experts: int = 0
    expert_share: float = 0.0  # that one token passes through
    cache: CacheSize | None = None  # in full; without it, every layer keeps every token

    def cached_for(self, tokens: float) -> float:
        """Return what an engine holds of one text: less where layers have a window, and more for a recurrent state."""
        return (self.cache or CacheSize(self.cached)).served(tokens)

    @property
    def active(self) -> int:
        """The weights of the layers that one token passes through."""
        return self.body + round(self.experts * self.expert_share)


def model_size(model: PreTrainedModel) -> Size:
    """It may be on the meta device, or quantised."""
    if getattr(model, "hf_quantizer", None):  # several weights may share a byte, and scales are no weights
        model = skeleton_of(model)
    cache = cache_size(model.config)
    config = model.config.get_text_config(decoder=True).per_layer_config[0]
    table = (model.get_output_embeddings() or model.get_input_embeddings()).get_parameter("weight")
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    count = _first(config, "num_experts", "num_local_experts", "n_routed_experts") or 1
    share = (_first(config, "num_experts_per_tok", "top_k_experts") or count) / count
    body = _without_tables(decoder_of(model), [table]) - experts  # text never reaches a vision tower
    stored, head = sum(weight.numel() for weight in model.parameters()), table.numel()
    return Size(
        config.num_hidden_layers, config.hidden_size, body, head, cache.per_token, stored, experts, share, cache
    )


def drafter_size(drafter: Drafter, engine: Engine, generation: Generation = 2) -> Size:
    """Of one level, but for `stored`. An engine that has no token map holds each head at the whole vocabulary."""
    config, layers = drafter.config, drafter.cached_layers()
    modes = MODES[engine, generation if engine == "nxdi" else None]
    rows = config.draft_vocab_size if modes[config.method].reduced_head else config.vocab_size
    heads = {id(head): head for head in map(drafter.head, range(config.depth))}
    body, own = _without_tables(drafter, heads.values()), sum(weight.numel() for weight in drafter.parameters())
    spread = 0 if config.borrows_head else len(heads) * (rows - config.draft_vocab_size) * config.hidden_size
    cache = cache_size(layers) if layers else CacheSize()
    return Size(
        layers=layers.num_hidden_layers if layers else 1,
        width=config.hidden_size,
        body=body // config.depth if drafter.fixed_depth else body,  # each depth has weights of its own
        head=rows * config.hidden_size,
        cached=cache.per_token,
        stored=own + spread,
        cache=cache,
    )


def _without_tables(model: nn.Module, heads: Collection[object]) -> int:
    """An embedding is only looked up, and a head is counted apart."""
    tables = {*map(id, heads), *(id(part.weight) for part in model.modules() if isinstance(part, nn.Embedding))}
    return sum(weight.numel() for weight in model.parameters() if id(weight) not in tables)


def _first(config: PreTrainedConfig, *keys: str) -> int | None:
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int)), None)
