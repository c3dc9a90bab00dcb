"""How many values a model keeps of a text that it has read, in an engine and in drafthead's own decoder."""

from typing import Any, NamedTuple

from transformers import PreTrainedConfig

# Kinds of layer, as a config's `layer_types` names them.
WINDOW_KEYS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
RECURRENT = {"linear_attention", "mamba", "conv"}
WITHOUT_MEMORY = {"moe", "mlp"}


class CacheSize(NamedTuple):
    """The size of a model's cache, counted in values over all layers."""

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
        """What drafthead's own decoder needs for each token. It also keeps the tokens that have left a window."""
        return self.per_token + self.unpacked


def cache_size(config: PreTrainedConfig) -> CacheSize:
    """Return the size of the cache of the whole model that has this config."""
    config = config.get_text_config(decoder=True)
    layers = list(config.per_layer_config)
    kinds = getattr(config, "layer_types", None) or [_implied_kind(layer) for layer in layers]
    sizes = []
    for layer, kind, reuses_cache in zip(layers, kinds, _reuses_cache(config), strict=False):
        if kind in RECURRENT:
            sizes.append(CacheSize(state=_recurrent_state(layer)))
        elif kind not in WITHOUT_MEMORY and not reuses_cache:
            sizes.append(_attention_cache(layer, kind))
    return CacheSize(
        per_token=sum(size.per_token for size in sizes),
        windowed=sum(size.windowed for size in sizes),
        window=max((size.window for size in sizes), default=0),
        state=sum(size.state for size in sizes),
        unpacked=max((size.unpacked for size in sizes), default=0),
    )


def _implied_kind(layer: PreTrainedConfig) -> str:
    """Return the kind of a layer whose config does not name it."""
    for kind, key in WINDOW_KEYS.items():
        if _number(layer, key):
            return kind
    return "full_attention"


def _reuses_cache(config: PreTrainedConfig) -> list[bool]:
    """Return for each layer whether it reads the keys and values of an earlier one, as Gemma's last ones may."""
    if modes := getattr(config, "kv_sharing_modes", None):
        return [mode == "reuse" for mode in modes]
    first_sharing_layer = config.num_hidden_layers - _number(config, "num_kv_shared_layers")
    return [index >= first_sharing_layer for index in range(config.num_hidden_layers)]


def _attention_cache(layer: PreTrainedConfig, kind: str) -> CacheSize:
    per_token = _keys_and_values(layer)
    if kind == "indexed_attention":
        per_token += _number(layer, "index_head_dim")
    window = _number(layer, WINDOW_KEYS[kind]) if kind in WINDOW_KEYS else 0
    return CacheSize(per_token, windowed=per_token if window else 0, window=window, unpacked=_unpacked_latent(layer))


def _keys_and_values(layer: Any) -> int:
    """Return the size of one token's keys and values in one layer."""
    if latent_size := _number(layer, "kv_lora_rank"):  # all heads share it, and one key for the position
        return latent_size + _number(layer, "qk_rope_head_dim")
    num_heads: int = _number(layer, "num_key_value_heads", "num_kv_heads") or layer.num_attention_heads
    if getattr(layer, "multi_query", False) and not getattr(layer, "new_decoder_architecture", False):
        num_heads = 1
    key_size: int = _number(layer, "head_dim") or layer.hidden_size // layer.num_attention_heads
    value_size = _number(layer, "v_head_dim") or key_size
    return num_heads * (key_size + value_size)


def _unpacked_latent(layer: Any) -> int:
    """Return the size of the latent's projection for all heads, and of the keys that are put together from it."""
    if not _number(layer, "kv_lora_rank"):
        return 0
    return int(layer.num_attention_heads * (2 * layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim))


def _recurrent_state(layer: Any) -> int:
    """Return the size of one layer's recurrent state, and of the past inputs of its convolution."""
    num_past_inputs = _number(layer, "linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache") - 1
    if num_value_heads := _number(layer, "linear_num_value_heads", "linear_num_heads"):  # the delta rule
        key_head_size = _number(layer, "linear_key_head_dim", "linear_head_dim")
        key_size = key_head_size * _number(layer, "linear_num_key_heads", "linear_num_heads")
        value_size = num_value_heads * _number(layer, "linear_value_head_dim", "linear_head_dim")
        return value_size * key_head_size + num_past_inputs * (2 * key_size + value_size)
    if state_size := _number(layer, "mamba_d_state", "ssm_state_size"):
        width = _number(layer, "mamba_n_heads", "mamba_num_heads") * _number(layer, "mamba_d_head", "mamba_head_dim")
        width = width or _number(layer, "mamba_expand") * layer.hidden_size
        num_groups = _number(layer, "mamba_n_groups", "n_groups")
        return width * state_size + num_past_inputs * (width + 2 * state_size * num_groups)
    return int(max(0, num_past_inputs) * layer.hidden_size)


def _number(config: PreTrainedConfig, *keys: str) -> int:
    """Return the first of these settings that is a positive number, or 0."""
    for key in keys:
        value = getattr(config, key, None)
        if isinstance(value, int) and value > 0:
            return value
    return 0
