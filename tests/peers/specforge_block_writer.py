"""Have SpecForge export DFlash and DSpark checkpoints, and record what its training forward pass proposes from each.

Usage: .venv-specforge/bin/python specforge_block_writer.py TARGET TOKENS.json OUT
"""

import tempfile
from pathlib import Path

import torch
from peer_case import DEPTH, Case, scatter_weights
from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel, OnlineDSparkModel
from specforge.export import export_to_hf
from specforge.modeling.auto import AutoDraftModel
from transformers import Qwen3Config

COMMON_KEYS = {"mask_token_id": 7, "target_layer_ids": [1, 14, 27]}
DSPARK_KEYS = {"markov_rank": 32, "confidence_head_alpha": 1.0, "confidence_head_with_markov": True}
VARIANTS = {
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "block_size": DEPTH + 1,
        "dflash_config": COMMON_KEYS,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 8,  # far shorter than the text
    },
    "dspark": {"architectures": ["DSparkDraftModel"], "block_size": DEPTH, "dflash_config": COMMON_KEYS | DSPARK_KEYS},
}


def write(case, variant, keys):
    torch.manual_seed(0)
    target = case.model.config
    sizes = {"hidden_size": target.hidden_size, "vocab_size": target.vocab_size, "intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    config = Qwen3Config(num_hidden_layers=2, num_target_layers=target.num_hidden_layers, **sizes, **heads, **keys)
    drafter = AutoDraftModel.from_config(config)
    scatter_weights(drafter)
    with tempfile.TemporaryDirectory() as work:
        config.save_pretrained(work)
        torch.save({"draft_state_dict": drafter.state_dict()}, Path(work, "training_state.pt"))
        export_to_hf(work, str(Path(work, "config.json")), str(case.out / variant))
    return type(drafter).from_pretrained(case.out / variant, dtype=torch.float32, attn_implementation="sdpa")


@torch.no_grad()
def record(case, variant, drafter):
    """Run its training forward pass with every anchor, and keep the logits that its loss is given."""
    trainer_class = OnlineDSparkModel if variant == "dspark" else OnlineDFlashModel
    head, embedding = case.model.lm_head, case.model.model.embed_tokens
    options = {"block_size": drafter.block_size, "attention_backend": "sdpa", "objective_chunk_blocks": 0}
    trainer = trainer_class(drafter, head, embedding, drafter.mask_token_id, **options)
    features = case.features([layer + 1 for layer in drafter.target_layer_ids])  # its ids name layers' outputs
    inputs = [case.tokens, features, case.loss_mask.float()]
    outputs = []
    if variant == "dspark":
        inputs.append(case.normed_state)
        add_bias = drafter.apply_logits_head
        drafter.apply_logits_head = lambda *args, **kwargs: outputs.append(add_bias(*args, **kwargs)) or outputs[-1]
        trainer(*(tensor[None] for tensor in inputs))
    else:
        with head.register_forward_hook(lambda *call: outputs.append(call[2])):
            trainer(*(tensor[None] for tensor in inputs))
    [logits] = outputs
    case.record_blocks(variant, logits, drafter.block_size)


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")
    case = Case()
    for variant, keys in VARIANTS.items():
        record(case, variant, write(case, variant, keys))
