"""vLLM's checkpoint layouts, each written and read."""

import json
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.files import damaged, read_text, write_json
from drafthead.models.drafter import Drafter
from drafthead.models.tensors import read_tensors, write_tensors
from drafthead.models.trained import CONFIG, WEIGHTS, TrainedDrafter, assemble

Config = dict[str, Any]
Tensors = dict[str, Tensor]

# The start of one of our tensor names, and of vLLM's.
EAGLE3_NAMES = {
    **{part: f"layers.0.{part}" for part in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
    **{part: f"layers.0.{part}" for part in ("self_attn", "mlp")},
    **{part: part for part in ("fc", "norm", "lm_head")},
}
LAYER_KEYS = (
    *("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
    *("rms_norm_eps", "max_position_embeddings", "rope_parameters"),
)
# vLLM 0.32 guesses the method from these words in the drafter's path, whatever `method` says.
METHOD_WORDS = ("eagle-", "eagle3", "dflash", "dspark")


def _write_eagle3(drafter: Drafter) -> tuple[Config, Tensors]:
    own, weights = drafter.config, drafter.state_dict()
    tensors = _renamed(weights, EAGLE3_NAMES)
    tensors["fc.weight"] = weights["fc.weight"] * weights["tap_scales"].repeat_interleave(own.hidden_size)
    if own.draft_vocab_size < own.vocab_size:
        tensors["d2t"] = weights["vocabulary"].cpu() - torch.arange(own.draft_vocab_size)  # offsets, not ids
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": own.draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(own.taps),
        "num_aux_hidden_states": len(own.taps),
        "tie_word_embeddings": False,
        **{key: own.layer[key] for key in LAYER_KEYS},
    }
    return config, tensors


def _read_eagle3(config: Config, tensors: Tensors, depth: int) -> tuple[Config, Tensors]:
    taps, size = config["eagle_aux_hidden_state_layer_ids"], config["draft_vocab_size"]
    weights = _renamed(tensors, {theirs: ours for ours, theirs in EAGLE3_NAMES.items()})
    weights["tap_scales"] = torch.ones(len(taps))
    weights["vocabulary"] = torch.arange(size) + (tensors["d2t"] if size < config["vocab_size"] else 0)
    layer = {key: config[key] for key in LAYER_KEYS}
    return {"method": "eagle3", "depth": depth, "draft_vocab_size": size, "taps": taps, "layer": layer}, weights


def _medusa_names(heads: int) -> dict[str, str]:
    blocks = {f"blocks.{i}": f"blocks.{i}.layers.0" for i in range(heads)}
    return blocks | {f"heads.{i}": f"lm_heads.{i}" for i in range(heads)}


def _write_medusa(drafter: Drafter) -> tuple[Config, Tensors]:
    own = drafter.config
    tensors = _renamed(drafter.state_dict(), _medusa_names(own.depth))
    for level in range(own.depth):
        # vLLM cannot load a reduced Medusa head. The rows left out get the mean of the others, whose logit
        # never beats the best; a zero row would, whenever all logits are negative.
        head = drafter.head(level).detach().cpu()
        full = head.mean(0).repeat(own.vocab_size, 1)
        tensors[f"lm_heads.{level}.weight"] = full.index_copy_(0, drafter.vocabulary.cpu(), head)
    config = {
        "model_type": "medusa",
        "num_heads": own.depth,
        "num_hidden_layers": 1,
        "medusa_fc_bias": True,  # without it the biases are dropped in silence
    }
    return config, tensors


def _read_medusa(config: Config, tensors: Tensors, depth: int) -> tuple[Config, Tensors]:
    heads, size = config["num_heads"], config["vocab_size"]
    weights = _renamed(tensors, {theirs: ours for ours, theirs in _medusa_names(heads).items()})
    return {"method": "medusa", "depth": heads, "draft_vocab_size": size}, weights | {"vocabulary": torch.arange(size)}


class Layout(NamedTuple):
    architecture: str
    write: Callable[[Drafter], tuple[Config, Tensors]]
    read: Callable[[Config, Tensors, int], tuple[Config, Tensors]]


LAYOUTS = {
    "eagle3": Layout("LlamaForCausalLMEagle3", _write_eagle3, _read_eagle3),
    "medusa": Layout("MedusaModel", _write_medusa, _read_medusa),
}


def write(drafter: Drafter, folder: Path) -> None:
    layout = LAYOUTS[drafter.config.method]
    config, tensors = layout.write(drafter)
    sizes = drafter.config.model_dump(include={"hidden_size", "vocab_size"})
    write_json(folder / CONFIG, {"architectures": [layout.architecture], **sizes, **config})
    write_tensors(folder / WEIGHTS, tensors)


def read(folder: Path, depth: int) -> Drafter:
    """`depth` is the trained one, which vLLM's EAGLE layout does not store."""
    try:
        config = json.loads(read_text(folder / CONFIG))
        layout = {layout.architecture: layout for layout in LAYOUTS.values()}[config["architectures"][0]]
        own, weights = layout.read(config, read_tensors(folder / WEIGHTS), depth)
        return assemble(own | {key: config[key] for key in ("hidden_size", "vocab_size")}, weights, folder)
    except json.JSONDecodeError as error:
        raise damaged(folder / CONFIG, error.msg) from None
    except KeyError as error:
        raise damaged(folder, f"{error} is missing or unknown") from None


def serve_command(drafter: TrainedDrafter, folder: Path) -> str:
    config, target = drafter.network.config, drafter.record.target
    speculation = {"method": config.method, "model": str(folder.resolve()), "num_speculative_tokens": config.depth}
    revision = ["--revision", target.revision] if target.revision else []
    return shlex.join(["vllm", "serve", target.model, *revision, "--speculative-config", json.dumps(speculation)])


def cautions(drafter: TrainedDrafter, folder: Path) -> list[str]:
    found = []
    if drafter.record.chat_template:
        found.append("It was trained with its own chat template: pass the same file to --chat-template.")
    if arguments := drafter.record.generation.template_args:
        found.append(f"It was trained for requests with these chat_template_kwargs: {json.dumps(arguments)}")
    if drafter.network.config.method == "medusa":
        found.append("Medusa needs vLLM 0.32 or older: later versions removed it.")
        found += [
            f"vLLM takes a drafter whose path contains `{word}` for another method: move the folder first."
            for word in METHOD_WORDS
            if word in str(folder.resolve()).lower()
        ]
    return found


def _renamed(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> Tensors:
    return {
        new + name.removeprefix(old): tensor
        for name, tensor in tensors.items()
        for old, new in prefixes.items()
        if name.startswith(f"{old}.")
    }
