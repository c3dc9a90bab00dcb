"""How many values a model keeps of a text that it has read, in an engine and in drafthead's own decoder."""

from typing import Any, NamedTuple

from transformers import PreTrainedConfig

WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
RECURRENT = {"linear_attention", "mamba", "conv"}
WITHOUT_MEMORY = {"moe", "mlp"}


class CacheSize(NamedTuple):
    """In values, over all layers."""

    per_token: int = 0
    windowed: int = 0  # the part of `per_token` that an engine drops once a token has left the window
    window: int = 0  # in tokens
    state: int = 0  # for each text, whatever its length: that of recurrent and convolutional layers
    unpacked: int = 0  # for each token: what transformers makes of one layer's latent cache while that layer attends

    def served(self, tokens: float) -> float:
        """Return what an engine holds of one text, and reads in each step."""
        return self.state + tokens * self.per_token - max(0, tokens - self.window) * self.windowed

    @property
    def per_slot(self) -> int:
        """What drafthead's own decoder needs for each token. It keeps those that have left a window too."""
        return self.per_token + self.unpacked


def cache_size(config: PreTrainedConfig) -> CacheSize:
    """Return the size of the cache of the whole model that has this config."""
    config = config.get_text_config(decoder=True)
    layers = list(config.per_layer_config)
    kinds = getattr(config, "layer_types", None) or list(map(_implied_kind, layers))
    per_token = windowed = window = state = unpacked = 0
    for layer, kind, borrows in zip(layers, kinds, _borrowers(config), strict=False):
        if kind in RECURRENT:
            state += _state(layer)
        elif kind not in WITHOUT_MEMORY and not borrows:
            per_token += (values := _token_values(layer, kind))
            unpacked = max(unpacked, _unpacked(layer))
            if kind in WINDOWS and (own_window := _number(layer, WINDOWS[kind])):
                windowed, window = windowed + values, max(window, own_window)
    return CacheSize(per_token, windowed, window, state, unpacked)


def _implied_kind(layer: PreTrainedConfig) -> str:
    return next((kind for kind, key in WINDOWS.items() if _number(layer, key)), "full_attention")


def _borrowers(config: PreTrainedConfig) -> list[bool]:
    """Return for each layer whether it reads the keys and values of an earlier one, as Gemma's last ones may."""
    if modes := getattr(config, "kv_sharing_modes", None):
        return [mode == "reuse" for mode in modes]
    owners = config.num_hidden_layers - _number(config, "num_kv_shared_layers")
    return [index >= owners for index in range(config.num_hidden_layers)]


def _token_values(layer: Any, kind: str) -> int:
    index_key = _number(layer, "index_head_dim") if kind == "indexed_attention" else 0
    if latent := _number(layer, "kv_lora_rank"):  # all heads share it, and one key for the position
        return latent + _number(layer, "qk_rope_head_dim") + index_key
    heads: int = _number(layer, "num_key_value_heads", "num_kv_heads") or layer.num_attention_heads
    if getattr(layer, "multi_query", False) and not getattr(layer, "new_decoder_architecture", False):
        heads = 1
    key_size: int = _number(layer, "head_dim") or layer.hidden_size // layer.num_attention_heads
    return heads * (key_size + (_number(layer, "v_head_dim") or key_size)) + index_key


def _unpacked(layer: Any) -> int:
    """Return the size of the latent's projection for all heads, and of the keys that are put together from it."""
    if not _number(layer, "kv_lora_rank"):
        return 0
    return int(layer.num_attention_heads * (2 * layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim))


def _state(layer: Any) -> int:
    """Return the size of one layer's recurrent state, and of the past inputs of its convolution."""
    kernel = _number(layer, "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache")
    if heads := _number(layer, "linear_num_value_heads", "linear_num_heads"):  # the delta rule
        key_size = _number(layer, "linear_key_head_dim", "linear_head_dim")
        values = heads * _number(layer, "linear_value_head_dim", "linear_head_dim")
        keys = key_size * _number(layer, "linear_num_key_heads", "linear_num_heads")
        return values * key_size + (kernel - 1) * (2 * keys + values)
    if depth := _number(layer, "mamba_d_state", "ssm_state_size"):
        width = _number(layer, "mamba_n_heads", "mamba_num_heads") * _number(layer, "mamba_d_head", "mamba_head_dim")
        width = width or _number(layer, "mamba_expand") * layer.hidden_size
        return width * depth + (kernel - 1) * (width + 2 * depth * _number(layer, "mamba_n_groups", "n_groups"))
    return int(max(0, kernel - 1) * layer.hidden_size)


def _number(config: PreTrainedConfig, *keys: str) -> int:
    """Return the first of these settings that is a positive number, or 0."""
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int) and value > 0), 0)
