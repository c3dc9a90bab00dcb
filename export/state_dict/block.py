"""How every format stores the tensors of DFlash, DFlash2 and DSpark, and the plain folder that all engines share.

`block_keys.py` reads the config that lies beside them.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from drafthead.configs.target_facts import TargetFacts
from drafthead.export.state_dict import eagle
from drafthead.export.state_dict.adapter import StateDictAdapter
from drafthead.export.state_dict.block_keys import ARCHITECTURES, FULL, NESTED, OWN_HEAD, SLIDING, default_causality
from drafthead.export.state_dict.vocabulary import OFFSET_MAP
from drafthead.models.drafters.block_config import BlockConfig
from drafthead.models.drafters.config import DrafterConfig
from drafthead.models.drafters.dflash2 import DFlash2Config
from drafthead.models.drafters.dspark import DSparkConfig
from drafthead.models.files.weights import Weights

MARKOV_TABLE = "markov_head.markov_w2.weight"  # it has a row for each draft token
# The tensors that are stored under another name than the drafter's, or not at all.
STORED_NAMES = {
    "own_embedding": "embed_tokens.weight",
    "own_head": "lm_head.weight",
    "fc_scales": None,
    "candidate_selector.predecessor_codebook.weight": "candidate_selector.predecessor_codebook",
    "candidate_selector.successor_codebook.weight": "candidate_selector.successor_codebook",
    "confidence_head.weight": "confidence_head.proj.weight",
    "confidence_head.bias": "confidence_head.proj.bias",
}


@dataclass(frozen=True, kw_only=True)
class BlockAdapter(eagle.EagleAdapter):
    """An adapter that also keeps the rows of the Markov head with their tokens, when it sorts the vocabulary."""

    def _from_stored(self, weights: Weights) -> tuple[DrafterConfig, dict[str, Tensor]]:
        config, state_dict = super()._from_stored(weights)
        if self.token_map and MARKOV_TABLE in state_dict:
            state_dict[MARKOV_TABLE] = state_dict[MARKOV_TABLE][self._target_ids(weights[self.token_map]).argsort()]
        return config, state_dict


def block_adapter(config: BlockConfig, *, ignored: str = "", target: str | None = None) -> StateDictAdapter:
    """Return the adapter for a block drafter. The plain and the speculators format name the tensors alike."""
    names = STORED_NAMES | {"vocabulary": OFFSET_MAP if config.draft_vocab_size < config.vocab_size else None}
    return BlockAdapter(config=config, stored_name=lambda name: names.get(name, name), ignored=ignored, target=target)


def plain_checkpoint(
    config: BlockConfig, weights: dict[str, Tensor], target: TargetFacts | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the tensors of the plain folder, which vLLM, SGLang and llama.cpp's converter all take."""
    return plain_keys(config, target), block_adapter(config).to_stored(weights)


def plain_keys(config: BlockConfig, target: TargetFacts | None) -> dict[str, Any]:
    """Return the drafter's config as a Qwen3's, whatever its target. It names all that engines have defaults for."""
    keys: dict[str, Any] = {
        "model_type": "qwen3",
        "architectures": [ARCHITECTURES[config.method]],
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        **config.layer,
        **eagle.older_rope_keys(config.layer["rope_parameters"]),
        "attention_bias": "attention_bias" in config.switches,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",  # without one, SGLang runs it in float16
        **_visibility_keys(config),
        "block_size": config.block_size,
        "sample_from_anchor": config.sample_from_anchor,
        NESTED: {
            "target_layer_ids": [tap - 1 for tap in config.taps],  # the layers whose outputs they are
            "mask_token_id": config.mask_token_id,
            # SGLang does not start if the tokenizer has another id for this name, which is `<|MASK|>` by default.
            "mask_token": f"the token of id {config.mask_token_id}",
            "input_embedding_scale": 1.0,  # without one, llama.cpp scales a Gemma's embedding
        },
    }
    if target:
        keys["num_target_layers"] = target.num_layers
    if config.reduced_head:  # even for the whole vocabulary, as this tells a trained head from a copy
        keys["draft_vocab_size"] = config.draft_vocab_size
    if not config.borrows_head:
        keys[OWN_HEAD] = True
    if isinstance(config, DFlash2Config):
        keys[NESTED] |= {name: value for name, value in method_fields(config).items() if value is not None}
    if isinstance(config, DSparkConfig):
        keys |= method_fields(config) | {"markov_head_type": "vanilla"}
    return keys


def _visibility_keys(config: BlockConfig) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "layer_types": [SLIDING if layer.window else FULL for layer in config.visibility],
        "use_sliding_window": config.window is not None,
        "sliding_window": config.window,
    }
    causality = [layer.causal for layer in config.visibility]
    if len(set(causality)) == 1:
        return keys | {"is_causal": config.causal}
    assert causality == default_causality(keys["layer_types"]), "No format gives layers another mix of causality."
    return keys


def method_fields(config: BlockConfig) -> dict[str, Any]:
    """Return the fields that a method adds to DFlash's. They have the names of the format's keys."""
    return config.model_dump(exclude=set(BlockConfig.model_fields))
