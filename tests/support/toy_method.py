"""A small block drafter that is defined wholly outside the source, with nothing but the public contract.

Each round is one pass over a block of slots. The first slot holds the root token, and the others a learnt mask. They
see each other, and the target's fused taps up to the anchor. Slot k drafts depth k + 1.
"""

from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import LlamaConfig

from drafthead.configs.methods import MethodSpec, register_method, unregister_method
from drafthead.configs.sections.base import Count
from drafthead.configs.sections.method import MethodSettings
from drafthead.models.drafters.base import AuxLoss, Drafter, LogitBias
from drafthead.models.drafters.config import DrafterConfig

NAME = "toy_block"
NUM_LAYERS = 2
BIAS_RANK = 16
CONFIDENCE_WEIGHT = 0.5


class ToySettings(MethodSettings):
    training_keys = ("anchors",)

    anchors: Count = 6
    """The most anchors of a document that a step trains on."""


class ToyConfig(DrafterConfig, frozen=True):
    anchors: Count

    @property
    def max_anchors(self):
        return self.anchors


class ToyLayer(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.norm = nn.RMSNorm(hidden_size)
        self.query = nn.Linear(hidden_size, hidden_size)
        self.key_value = nn.Linear(hidden_size, 2 * hidden_size, bias=False)
        self.feed_forward = nn.Sequential(
            nn.Linear(hidden_size, 2 * hidden_size), nn.SiLU(), nn.Linear(2 * hidden_size, hidden_size)
        )

    def forward(self, blocks, context, attention_mask):
        """`blocks` are [anchors, slots, hidden], and `attention_mask` is [anchors, 1, context rows + slots]."""
        normed = self.norm(blocks)
        queries = self.query(normed) / normed.shape[-1] ** 0.5
        context_keys, context_values = self.key_value(context).chunk(2, dim=-1)
        block_keys, block_values = self.key_value(normed).chunk(2, dim=-1)
        scores = torch.cat([torch.einsum("ash,rh->asr", queries, context_keys), queries @ block_keys.mT], dim=-1)
        weights = scores.masked_fill(~attention_mask, -torch.inf).softmax(-1)
        on_context, on_block = weights.split([len(context), blocks.shape[1]], dim=-1)
        blocks = blocks + torch.einsum("asr,rh->ash", on_context, context_values) + on_block @ block_values
        return blocks + self.feed_forward(self.norm(blocks))


class ToyDrafter(Drafter):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        hidden_size = config.hidden_size
        self.fuse = nn.Sequential(nn.Linear(len(config.taps) * hidden_size, hidden_size), nn.RMSNorm(hidden_size))
        self.mask = nn.Parameter(torch.zeros(hidden_size))
        self.layers = nn.ModuleList(ToyLayer(hidden_size) for _ in range(NUM_LAYERS))
        self.output = nn.Linear(hidden_size, config.draft_vocab_size, bias=False)
        self.predecessors = nn.Embedding(config.vocab_size, BIAS_RANK)
        self.successors = nn.Embedding(config.draft_vocab_size, BIAS_RANK)
        self.confidence = nn.Linear(hidden_size, 1)

    @classmethod
    def architecture(cls, settings, target):
        return super().architecture(settings, target) | {"taps": (1, target.num_hidden_layers - 1)}

    @torch.no_grad()
    def initialize(self, head, sample):
        self.output.weight.copy_(head)
        self.successors.weight.mul_(0.01)

    def vocabulary_weight_names(self):
        return [*super().vocabulary_weight_names(), "successors.weight"]

    def head(self, depth_index):
        return self.output.weight

    def logit_bias(self, previous_tokens):
        return LogitBias(self.predecessors(previous_tokens), self.successors.weight)

    def unroll(self, batch):
        rows = torch.arange(len(batch.tokens), device=batch.tokens.device)
        first_rows = batch.anchors - batch.positions[batch.anchors]
        context_mask = (first_rows[:, None] <= rows) & (rows <= batch.anchors[:, None])
        roots = batch.next_tokens[batch.anchors]
        states = self._run_blocks(roots, self._context(batch.features), batch.anchors, context_mask)
        return states[:, : batch.depth]  # the slots see each other, so a block is always run whole

    def depth_weights(self, depth):
        return torch.exp(-torch.arange(depth) / 2)

    def aux_losses(self, states, batch, predictions, settings):
        confidence = self.confidence(states.float()).squeeze(-1)
        losses = binary_cross_entropy_with_logits(confidence, torch.exp(-predictions.losses), reduction="none")
        return [AuxLoss(CONFIDENCE_WEIGHT, losses)]

    def start(self, capacity=0):
        return {"context": self.mask.new_empty(0, self.config.hidden_size)}

    def extend(self, state, tokens, features):
        state["context"] = torch.cat([state["context"], self._context(features)])
        state["root"] = tokens[-1:]

    def propose(self, state, tree, choose):
        context = state["context"]
        root = state["root"]
        context_mask = context.new_ones(1, len(context), dtype=torch.bool)
        (states,) = self._run_blocks(root, context, root.new_tensor([len(context) - 1]), context_mask)
        node_tokens = root.tolist()
        for depth_index, parents in enumerate(tree.parents_by_depth):
            parent_tokens = root.new_tensor([node_tokens[parent] for parent in parents])
            parent_states = states[depth_index].expand(len(parents), -1)
            node_tokens += self.draft_children(tree, depth_index, parent_states, parent_tokens, choose)
        return node_tokens[1:]

    def cached_layers(self):
        hidden_size = self.config.hidden_size
        return LlamaConfig(
            hidden_size=hidden_size,
            intermediate_size=2 * hidden_size,
            num_attention_heads=1,
            num_hidden_layers=NUM_LAYERS,
        )

    def _context(self, features):
        return self.fuse(torch.cat([features.taps[layer].float() for layer in self.config.taps], dim=-1))

    def _run_blocks(self, roots, context, anchors, context_mask):
        """Return the states [anchors, slots, hidden] of one block for each anchor."""
        num_slots = self.config.depth
        hidden_size = self.config.hidden_size
        embedded = nn.functional.rms_norm(self.embedding[roots].float(), [hidden_size])
        slots = torch.arange(num_slots, device=roots.device)[:, None]
        slot_codes = torch.sin(slots * torch.arange(hidden_size, device=roots.device))
        blocks = torch.where(slots == 0, embedded[:, None], self.mask) + slot_codes + context[anchors, None]
        attention_mask = nn.functional.pad(context_mask, (0, num_slots), value=True)[:, None]
        for layer in self.layers:
            blocks = layer(blocks, context, attention_mask)
        return blocks


SPEC = MethodSpec(
    name=NAME,
    title="Toy block",
    network=ToyDrafter,
    settings=ToySettings,
    optional_keys=("drafter.taps",),
    fixed_depth=True,
)


@contextmanager
def toy_method():
    """Register the method while this context lasts, and give its name."""
    register_method(SPEC)
    try:
        yield NAME
    finally:
        unregister_method(NAME)
