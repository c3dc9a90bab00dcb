"""Untrained drafters with any traits. Every weight is random, so that none can be lost unnoticed."""

import torch

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.models.drafters.block_config import Visibility
from drafthead.models.drafters.checkpoint import Record, TrainedDrafter
from drafthead.models.drafters.registry import build, configure

# The changes that give each block drafter every trait that only other trainers' have.
MIXED_LAYERS = (Visibility(window=6, causal=True), Visibility())
REDUCED = {"borrows_head": False, "draft_vocab_size": 32}
IMPORTED_BLOCK_DRAFTERS = {
    "dflash": REDUCED | {"visibility": MIXED_LAYERS, "sample_from_anchor": True, "switches": ("attention_bias",)},
    "dflash2": {
        **{"sample_from_anchor": True, "visibility": (Visibility(causal=True),) * 2, "conv_kernel_size": 3},
        **{"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0},
        **{"borrows_head": False, "switches": ("own_embedding", "own_head")},
    },
    "dspark": REDUCED | {"visibility": MIXED_LAYERS, "sample_from_anchor": False, "confidence_head_with_markov": False},
}


@torch.no_grad()
def random_drafter(method, target, **changes):
    """Return a drafter for the target, whose config has these changes. A copy of the target's tensor is a true one."""
    config = configure(DrafterSettings(method=method, depth=3, vocab_size=32), target.identity, target.layer_config)
    torch.manual_seed(0)
    network = build(config.model_copy(update=changes))
    for weight in network.parameters():
        weight.copy_(torch.randn_like(weight) / weight.shape[-1] ** 0.5 + (weight.dim() == 1))
    if not network.config.borrows_head:
        network.vocabulary.copy_(torch.randperm(config.vocab_size)[: len(network.vocabulary)].sort().values)
    for name, original in [("own_embedding", target.embedding), ("own_head", target.teacher.weight)]:
        if name in network.config.switches:
            getattr(network, name).copy_(original)
    network.tie_to_target(target.embedding, target.teacher.weight)
    return TrainedDrafter(network.eval(), Record(target=target.identity, training=None))


def layered_eagle3(target, num_layers, **changes):
    """Return an EAGLE-3 drafter with several layers, which only other trainers make."""
    layer = random_drafter("eagle3", target).network.config.layer
    return random_drafter("eagle3", target, layer=layer | {"num_hidden_layers": num_layers}, **changes)
