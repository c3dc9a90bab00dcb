"""What speculative decoding needs of a language model, whether it is the target or drafts for one."""

import inspect
import math
from collections.abc import Sequence

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, DynamicCache, PreTrainedConfig, PreTrainedModel

from drafthead.errors import InputError
from drafthead.models.batch import Batch

CHOOSE_A_DECODER = "Choose a decoder-only model whose layers all use attention."
PLAIN_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}  # the last borrows another layer's


def require_decoder(name: str, config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise InputError(f"{name} is an encoder-decoder, not a causal LM", CHOOSE_A_DECODER)
    if any(str(kind).endswith("ForMaskedLM") for kind in config.architectures or ()):
        raise InputError(f"{name} is an encoder, not a causal LM", CHOOSE_A_DECODER)
    brings_class = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not brings_class:
        raise InputError(f"{name} is a {config.model_type} model, not a causal LM", CHOOSE_A_DECODER)


def require_rollback(name: str, model: PreTrainedModel) -> None:
    kinds = {type(layer).__name__ for layer in DynamicCache(config=model.config).layers}
    attends = hasattr(model.config.get_text_config(decoder=True).per_layer_config[0], "num_attention_heads")
    if not attends or getattr(model, "_is_stateful", False) or kinds - PLAIN_CACHES:
        raise InputError(f"{name} keeps a state that cannot be rolled back after a rejected draft", CHOOSE_A_DECODER)


@torch.no_grad()
def require_causal(name: str, model: PreTrainedModel) -> None:
    """transformers also loads encoders as causal LMs, and no config key tells them apart reliably."""
    probe = probe_tokens(model)[:, 1:]  # token 0 often pads, and its embedding may be zeros
    texts = probe, torch.cat([probe[:, :1], probe[:, 1:] // 2], dim=1)
    if relative_error(*(decoder_of(model)(input_ids=text, use_cache=False).last_hidden_state[:, 0] for text in texts)):
        raise InputError(f"{name} is an encoder, not a causal LM", CHOOSE_A_DECODER)


def probe_tokens(model: PreTrainedModel) -> Tensor:
    """[1, 16], spread over the vocabulary."""
    table = model.get_output_embeddings() or model.get_input_embeddings()  # a tied draft model keeps only one
    return torch.linspace(0, len(table.get_parameter("weight")) - 1, 16, device=input_device(model)).long()[None]


def input_device(model: PreTrainedModel) -> torch.device:
    """Return where the model takes its tokens. A device map may have put the embedding anywhere."""
    device = model.get_input_embeddings().get_parameter("weight").device
    return torch.device("cpu") if device.type == "meta" else device  # offloaded: its hooks move the input


def relative_error(found: Tensor, expected: Tensor, roundings: int = 4) -> float:
    """The largest difference relative to the largest value, or 0 where rounding in `expected` explains it."""
    largest = expected.float().abs().max().clamp(min=torch.finfo(torch.float32).tiny)  # all may be 0
    error = float((found.float() - expected).abs().max() / largest)
    return 0 if error <= roundings * max(2.5e-5, torch.finfo(expected.dtype).eps) else error


def cache_keyword(model: PreTrainedModel) -> str:
    """transformers is renaming the argument."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def decoder_of(model: PreTrainedModel) -> nn.Module:
    """The model without its head. Where transformers cannot name it, it returns the whole model."""
    decoder: nn.Module = model.get_decoder()
    inner = (child for child in model.children() if isinstance(child, PreTrainedModel))
    return next(inner, model) if decoder is model else decoder


def layers_of(name: str, model: PreTrainedModel) -> nn.ModuleList:
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    for module in decoder_of(model).modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(f"{name} has no list of decoder layers to read hidden states from", CHOOSE_A_DECODER)


def resident(module: nn.Module, name: str) -> Tensor:
    """A module's own parameter with its values, even if a device map keeps those on the CPU or on disk."""
    if not module.get_parameter(name).is_meta:
        return module.get_parameter(name)
    with align_module_device(module, torch.device("cpu")):
        return module.get_parameter(name).detach().clone()


# Run a transformers model over a packed batch, so that no document sees another in any architecture.

SHORTEST_SHARE = 0.75  # of the longest document of a pass


def like_lengths(lengths: Sequence[int], budget: float = math.inf) -> list[list[int]]:
    """Group the indices of texts so that little is padding, and no group of several exceeds a budget of tokens."""
    groups: list[list[int]] = []
    for text in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        longest = lengths[groups[-1][0]] if groups else math.inf
        if lengths[text] >= SHORTEST_SHARE * longest and longest * (len(groups[-1]) + 1) <= budget:
            groups[-1].append(text)
        else:
            groups.append([text])
    return groups


def final_states(model: PreTrainedModel, batch: Batch) -> Tensor:
    """[rows, hidden], with gradients. Documents of like length share a pass, padded on the right: no mask needed."""
    texts = batch.tokens.to(input_device(model)).split(batch.lengths)
    states: dict[int, Tensor] = {}
    for group in like_lengths(batch.lengths):
        padded = nn.utils.rnn.pad_sequence([texts[i] for i in group], batch_first=True)
        output = decoder_of(model)(input_ids=padded, use_cache=False).last_hidden_state
        states |= {i: rows[: len(texts[i])] for i, rows in zip(group, output, strict=True)}
    return torch.cat([states[i] for i in range(len(texts))]).to(batch.tokens.device, torch.float32)
