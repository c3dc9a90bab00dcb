"""A model is loaded whole or not at all: nothing in its files that changes its output may be passed over.

transformers goes on past a quantisation that it does not know, a tensor that has no place, and a scale that is absent.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from drafthead.errors import InputError, listed
from drafthead.models.files.hub import Repository
from drafthead.models.files.weights import Weights

USE_A_FLOAT_COPY = "Name a copy that is not quantised, such as the model that this one was made from."
RESTORE = "Restore the config.json and the weights that belong together."

# Each of these matches whole parts of a tensor's dotted name.
_TOWERS = (
    r"(vision|visual|audio|speech|image|video)(_\w+)?|embed_(vision|audio)|(multi_modal|mm)_projector|patch_merger"
    r"|connector|talker|token2wav|code2wav"
)
_OTHER_HEADS = r"mtp(_\w+)?|nextn|(medusa|eagle|draft)(_\w+)?|v_head"
_OLD_BUFFERS = (
    r"(original_)?inv_freq|(cos|sin)_cached|position_ids|causal_mask|masked_bias|(attn|attention)\.bias|_extra_state"
)
_TOWER = re.compile(rf"(^|\.)({_TOWERS})(\.|$)")
_LEFT_OUT = re.compile(rf"(^|\.)({_TOWERS}|{_OTHER_HEADS})(\.|$)|(^|\.)({_OLD_BUFFERS})$")
_LAYER = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.")
_SCALE = re.compile(r"\.((weight|input)_(global_)?scale\w*|[kv]_scale|scales|qzeros)$")
# Multi-token prediction is often stored as further layers, which the config counts under one of these keys.
_PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_MODELOPT_FILE = "hf_quant_config.json"  # older exports have no other mark. Engines read it, and transformers does not
_listed = partial(listed, most=4)


def require_known_format(repository: Repository) -> None:
    """Refuse a model whose configuration files show that it would not load as it is served. No weights are fetched."""
    require_no_adapter(repository)
    if method := _unreadable_quantization(repository):
        scales = f": {_listed(names)} would go unused" if (names := _local_scales(repository)) else ""
        raise InputError(
            f"{repository.name} is quantised with {method}, which drafthead cannot load{scales}", USE_A_FLOAT_COPY
        )


def require_no_adapter(repository: Repository) -> None:
    """Refuse an adapter beside a model's weights, as transformers would apply it and an engine would not."""
    if repository.find("adapter_config.json"):
        raise InputError(
            f"{repository.name} holds an adapter (adapter_config.json) beside a model, and either may be meant",
            "Move the adapter's files to a folder of their own. Name that in target.adapter, unless the weights have "
            "it merged in already.",
        )


def require_whole_files(repository: Repository, config: PreTrainedConfig) -> None:
    """Refuse what the headers of the weights' files show to be wrong, and transformers would not report."""
    weights = Weights(repository)
    for file, names in weights.passed_over().items():
        if used := [name for name in names if not _LEFT_OUT.search(name)]:
            raise InputError(
                f"{repository.name} holds {file} beside {weights.file}, so {_listed(used)} in it would go unused",
                "Move the files that are no part of the model elsewhere, or list every tensor in one index.",
            )
    layers = config.get_text_config(decoder=True).num_hidden_layers
    suspects = [name for name in weights if _layer_of(name) >= layers]
    if not _declared_quantization(repository):
        suspects += filter(_SCALE.search, weights)
    _refuse_unused(repository, unused(repository, config, suspects))
    if bare := _without_scales(weights):
        raise InputError(f"{repository.name} has no scales for the 8-bit values of {_listed(bare)}", USE_A_FLOAT_COPY)


def require_whole_load(repository: Repository, config: PreTrainedConfig, report: dict[str, Any]) -> None:
    """Refuse a load whose `report`, from transformers, has a tensor that is missing, unused or of another shape."""
    if missing := sorted(name for name in report["missing_keys"] if not is_in_tower(name)):
        raise InputError(
            f"{repository.name} has no weights for {_listed(missing)}", "Give a complete causal language model."
        )
    _refuse_unused(repository, unused(repository, config, report["unexpected_keys"]))
    sizes = [f"{name} is {list(found)} and not {list(wanted)}" for name, found, wanted in report["mismatched_keys"]]
    if sizes:
        raise InputError(f"Against the config of {repository.name}, {_listed(sorted(sizes))}", RESTORE)


def require_plain_tensor(repository: Repository, weights: Weights, name: str) -> None:
    """Refuse to read a weight on its own if its stored values are not its true ones."""
    require_no_adapter(repository)
    if (scales := _companions(weights, name)) or weights.is_8_bit(name):
        problem = f"needs {_listed(scales)}" if scales else "has 8 bits"
        raise InputError(
            f"{name} of {repository.name} is quantised: it {problem}",
            "Name a copy of the target that is not, with --target.",
        )


def unused(repository: Repository, config: PreTrainedConfig, names: Collection[str]) -> list[str]:
    """Of stored tensors that the model has no place for, return those that are not left out on purpose."""
    stored = repository.json_object("config.json")
    parts = [stored, stored.get("text_config") or {}]
    declared = max(part.get(key) or 0 for part in parts for key in _PREDICTION_LAYER_KEYS)
    layers = config.get_text_config(decoder=True).num_hidden_layers
    predicting = set(range(layers, layers + declared))
    # Only such a layer joins an embedding to a hidden state.
    predicting |= {_layer_of(name) for name in names if ".eh_proj." in name and _layer_of(name) >= layers}
    return sorted({name for name in names if not _LEFT_OUT.search(name) and _layer_of(name) not in predicting})


def is_in_tower(name: str) -> bool:
    """Return whether a tensor serves only images or sound, so that text never reaches it."""
    return bool(_TOWER.search(name))


def _refuse_unused(repository: Repository, names: list[str]) -> None:
    if names:
        raise InputError(
            f"The config of {repository.name} leaves no place for {_listed(names)}, which would go unused",
            USE_A_FLOAT_COPY if any(map(_SCALE.search, names)) else f"{RESTORE} Or remove what is never served.",
        )


def _declared_quantization(repository: Repository) -> Any:
    """Return the part of config.json from which transformers learns of a quantisation, if there is one."""
    stored = repository.json_object("config.json")
    return stored.get("quantization_config") or (stored.get("text_config") or {}).get("quantization_config")


def _unreadable_quantization(repository: Repository) -> str | None:
    """Return the name of the model's quantisation, if it has one that would not give its true states."""
    if declared := _declared_quantization(repository):
        if declared.get("load_in_4bit") or declared.get("load_in_8bit"):
            return None
        method = declared.get("quant_method") or declared.get("quant_algo") or "a method that its config does not name"
        # compressed-tensors unpacks only in a pass of the whole model, and may round activations by their batch.
        is_readable = method in AUTO_QUANTIZATION_CONFIG_MAPPING and method != "compressed-tensors"
        return None if is_readable else str(method)
    if repository.json_object("config.json").get("compression_config"):
        return "compressed-tensors"
    return f"ModelOpt (by its {_MODELOPT_FILE})" if repository.find(_MODELOPT_FILE) else None


def _local_scales(repository: Repository) -> list[str]:
    """Return the names of the scales, if they can be had without a download."""
    with suppress(InputError):  # they only add to a message
        if repository.is_local:
            return sorted(filter(_SCALE.search, Weights(repository)), key=lambda name: ("input" in name, name))
    return []


def _without_scales(weights: Weights) -> list[str]:
    """Return the 8-bit weights beside which nothing is stored that could give their true values."""
    owners = {name.rpartition(".weight")[0] for name in weights if re.search(r"\.weight[._]", name)}
    owners |= {name.rpartition(".")[0] for name in weights if name.endswith((".scale", ".scales", ".SCB"))}
    bare = (name for name in weights if name.endswith(".weight") and name.removesuffix(".weight") not in owners)
    return sorted(name for name in bare if weights.is_8_bit(name) and not _LEFT_OUT.search(name))


def _companions(weights: Weights, name: str) -> list[str]:
    """Return the tensors that a module stores beside this weight and its bias."""
    module = name.removesuffix("weight")
    return sorted(own for own in weights if own.startswith(module) and own not in (name, f"{module}bias"))


def _layer_of(name: str) -> int:
    """Return the index of the decoder layer that holds a tensor, or -1."""
    return int(found[1]) if (found := _LAYER.match(name)) else -1
