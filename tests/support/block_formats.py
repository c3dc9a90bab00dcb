"""Other trainers' configs of a block drafter, each made from the keys of our plain one."""

from drafthead.export.state_dict.block import plain_checkpoint
from support import foreign

DSPARK_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")


def plain(keys):
    return keys


def z_lab(keys):
    return without(keys, "is_causal", "sample_from_anchor", "block_size") | nested(keys, block_size=keys["block_size"])


def sliding_by_one_key(keys):
    return without(keys, "is_causal", "layer_types", "use_sliding_window") | nested(
        keys, use_swa=True, swa_window_size=6
    )


def deepspec(keys):
    top = without(keys, "dflash_config", "is_causal", "sample_from_anchor") | keys["dflash_config"]
    return {"markov_rank": 0} | top | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}


def specforge(keys):
    own = {"markov_rank": keys["markov_rank"], "projector_type": "dspark", "attention_mode": "gqa"}
    top = without(keys, "is_causal", "sample_from_anchor", *DSPARK_KEYS)
    return top | nested(keys, confidence_head_alpha=1.0, **own) | {"architectures": ["DSparkDraftModel"]}


def speculators(keys):
    method = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2"}.get(keys["architectures"][0], "dspark")
    own = ("block_size", "sample_from_anchor", "draft_vocab_size", *DSPARK_KEYS)
    drafting = without(keys["dflash_config"], "mask_token", "input_embedding_scale", "output_multiplier")
    taps = [layer + 1 for layer in drafting.pop("target_layer_ids")]
    served = {"proposal_methods": [{"speculative_tokens": 3}], "verifier": {"name_or_path": "org/target"}}
    return {
        "speculators_model_type": method,
        "speculators_config": served,
        "transformer_layer_config": without(keys, "dflash_config", "is_causal", *own),
        "aux_hidden_state_layer_ids": taps,
        "sliding_window_non_causal": keys.get("is_causal") is False,
        **drafting,
        **{name: keys[name] for name in own if name in keys},
    }


def older_speculators(keys):
    return without(speculators(keys), "sample_from_anchor")


def without(keys, *names):
    return {name: value for name, value in keys.items() if name not in names}


def nested(keys, **more):
    return {"dflash_config": keys["dflash_config"] | more}


def saved(network, folder, edit=plain, more_tensors=None):
    keys, tensors = plain_checkpoint(network.config, network.state_dict(), None)
    return foreign.save(folder, edit(keys), tensors | (more_tensors or {}))
