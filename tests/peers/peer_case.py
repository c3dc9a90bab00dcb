"""What the writers share. They run in the peers' own environments, so nothing here may import drafthead."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

DEPTH = 3
DRAFT_VOCAB = 1024


class Case:
    """The command line's sequence, and the target's states on it."""

    def __init__(self):
        parser = argparse.ArgumentParser()
        parser.add_argument("target")
        parser.add_argument("tokens", type=Path, help='JSON: {"tokens": [...], "prompt_length": P}')
        parser.add_argument("out", type=Path)
        args = parser.parse_args()
        sequence = json.loads(args.tokens.read_text())
        self.target, self.out = args.target, args.out.resolve()
        self.tokens, self.prompt_length = torch.tensor(sequence["tokens"]), sequence["prompt_length"]
        self.loss_mask = torch.arange(len(self.tokens)) >= self.prompt_length
        self.out.mkdir(parents=True, exist_ok=True)

        self.model = AutoModelForCausalLM.from_pretrained(self.target, dtype=torch.float32).requires_grad_(False)
        decoder = self.model.model
        self.states = []  # entry i enters layer i; the last entry enters the final norm
        for module in [*decoder.layers, decoder.norm]:
            module.register_forward_pre_hook(lambda _, inputs: self.states.append(inputs[0][0]))
        self.normed_state = decoder(self.tokens[None]).last_hidden_state[0]

    def features(self, layer_inputs):
        return torch.cat([self.states[layer] for layer in layer_inputs], dim=-1)

    def token_counts(self):
        """Counts from which a peer picks its draft vocabulary: the sequence's ids, then ids from all over."""
        shuffled = torch.randperm(self.model.config.vocab_size, generator=torch.Generator().manual_seed(0))
        return dict.fromkeys(shuffled[:DRAFT_VOCAB].tolist(), 1) | dict.fromkeys(self.tokens.tolist(), 2)

    def record(self, variant, drafter, forward):
        """Save what `drafter` proposes during `forward()`, whose row t must hold the features of token t."""
        depths = []
        with torch.no_grad(), drafter.lm_head.register_forward_hook(lambda *call: depths.append(call[2][0].clone())):
            forward()
        anchors = torch.arange(self.prompt_length - 1, len(self.tokens) - DEPTH - 1)
        logits = torch.stack(depths, dim=1)[anchors]
        assert logits.shape[1:] == (DEPTH, DRAFT_VOCAB)
        assert logits.dtype == torch.float32
        best = logits.argmax(-1)
        proposals = best + drafter.d2t[best]
        save_file({"logits": logits, "proposals": proposals}, self.out / f"{variant}.safetensors")
        right = proposals == self.tokens[anchors[:, None] + 2 + torch.arange(DEPTH)]
        print(f"{variant}: {right.sum(0).tolist()} of {len(anchors)} right, {len(proposals.unique())} distinct ids")

    def record_blocks(self, variant, logits, block_size, d2t=None):
        """Save a block drafter's logits, which must be those of one block for each token of the reply, in order."""
        num_anchors = len(self.tokens) - self.prompt_length - DEPTH - 1  # those whose block lies within the text
        logits = logits.reshape(-1, block_size, logits.shape[-1])[:num_anchors, -DEPTH:].contiguous()
        assert len(logits) == num_anchors
        assert logits.dtype == torch.float32
        best = logits.argmax(-1)
        proposals = best if d2t is None else best + d2t[best]
        save_file({"logits": logits, "proposals": proposals}, self.out / f"{variant}.safetensors")


@torch.no_grad()
def scatter_weights(drafter):
    """Give every trained weight a say in the logits. Some start at zero, and a block drafter is slow to train."""
    for weight in drafter.parameters():
        if weight.requires_grad and weight.ndim > 1:
            weight.add_(torch.randn_like(weight) / weight.shape[-1] ** 0.5)
    scatter_norms(drafter)


@torch.no_grad()
def scatter_norms(drafter):
    """Norm weights start as ones, which would hide an importer that swaps or drops them."""
    for weight in drafter.parameters():
        if weight.requires_grad and weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
