"""Make what a model computes for a token follow its position alone, as in an engine, and never its batch.

transformers picks the frequencies of some kinds of RoPE by the longest text of a pass, and takes Llama 4's attention
temperature from a token's slot in the cache.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from drafthead.errors import InputError

_BATCH_DEPENDENT_TYPES = ("longrope", "dynamic")


def uses_long_rope(config: PreTrainedConfig) -> bool:
    """Return whether the model has LongRoPE, with positions beyond its original length.

    vLLM uses the long factors for every token if `--max-model-len` is above that length, and else the short ones.
    drafthead runs such a model as it is served with all of its positions.
    """
    text_config = config.get_text_config(decoder=True)
    long_ropes = [rope for rope in _rope_settings(text_config).values() if rope.get("rope_type") == "longrope"]
    return any(_stretch(text_config, rope) > 1 for rope in long_ropes)


def freeze_rope(model: PreTrainedModel) -> None:
    """Fix the model's rotary frequencies at those that vLLM serves it with. Its config stays as it is.

    Dynamic scaling keeps the frequencies that it starts with, which in vLLM serve all of the model's positions.
    """
    rotaries: list[Any] = [module for module in model.modules() if hasattr(module, "rope_type")]
    if uses_long_rope(model.config) and not rotaries:
        raise InputError(
            f"The code of {model.name_or_path} chooses LongRoPE's factors in a way that drafthead cannot set",
            "Use transformers' own class for it: unset target.trust_remote_code.",
        )
    for rotary in rotaries:
        if isinstance(rotary.rope_type, dict):
            by_layer_type = rotary.rope_type.items()
            rotary.rope_type = {name: _freeze(rotary, rope_type, name) for name, rope_type in by_layer_type}
        else:
            rotary.rope_type = _freeze(rotary, rotary.rope_type, layer_type=None)


def _freeze(rotary: Any, rope_type: str, layer_type: str | None) -> str:
    """Set the frequencies of one type of layer, and return a RoPE type under which transformers leaves them alone."""
    if rope_type == "longrope":
        _choose_factors(rotary, layer_type)
    return "default" if rope_type in _BATCH_DEPENDENT_TYPES else rope_type


def _choose_factors(rotary: Any, layer_type: str | None) -> None:
    """Give the module a config whose short and long settings are both those that are served, and apply it."""
    config = copy.deepcopy(rotary.config)
    rotary.config = config
    rope = _rope_settings(config)[layer_type]
    stretch = _stretch(config, rope)
    chosen = "long" if stretch > 1 else "short"
    default_scale = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(rope["original_max_position_embeddings"]))
    scale = rope.get(f"{chosen}_mscale") or default_scale
    rope |= dict.fromkeys(["short_factor", "long_factor"], rope[f"{chosen}_factor"])
    rope |= dict.fromkeys(["short_mscale", "long_mscale"], scale)
    prefix = f"{layer_type}_" if layer_type else ""
    device = getattr(rotary, f"{prefix}inv_freq").device
    frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](config, device, layer_type=layer_type)
    setattr(rotary, f"{prefix}inv_freq", frequencies)
    setattr(rotary, f"{prefix}attention_scaling", scale)


def _rope_settings(config: PreTrainedConfig) -> dict[str | None, dict[str, Any]]:
    """Return the RoPE settings of each type of layer, or under None those that all share."""
    settings = getattr(config, "rope_parameters", None) or {}
    by_layer_type = {name: rope for name, rope in settings.items() if isinstance(rope, dict)}
    return by_layer_type or {None: settings}


def _stretch(config: PreTrainedConfig, rope: dict[str, Any]) -> float:
    """Return how many times its original length the model's positions reach."""
    return float(config.max_position_embeddings / rope["original_max_position_embeddings"])


def tempered_attentions(layers: nn.Module) -> list[nn.Module]:
    """Return the attention modules that scale their queries with the position: Llama 4's that have no RoPE."""
    tuned = (module for module in layers.modules() if getattr(module, "attn_temperature_tuning", False))
    return [module for module in tuned if not module.use_rope]


@contextmanager
def temperature_at(positions: Tensor, attentions: Iterable[Any]) -> Iterator[None]:
    """Make these modules take their temperature from `positions` [rows, tokens], and not from the cache's slots."""
    with ExitStack() as undo:
        for attention in attentions:
            # Nothing else is done to these layers' queries, so the scale may come straight after their projection.
            hook = attention.q_proj.register_forward_hook(partial(_scale_queries, attention, positions))
            undo.enter_context(hook)
            undo.callback(setattr, attention, "attn_temperature_tuning", True)
            attention.attn_temperature_tuning = False
        yield


def _scale_queries(attention: Any, positions: Tensor, module: nn.Module, inputs: object, queries: Tensor) -> Tensor:
    steps = torch.floor((positions.to(queries.device) + 1) / attention.floor_scale)
    scales: Tensor = 1 + attention.attn_scale * torch.log1p(steps)
    return (queries * scales[..., None]).to(queries.dtype)
