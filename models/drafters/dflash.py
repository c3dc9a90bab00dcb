"""DFlash: several layers draft a whole block of tokens in one pass. It is also the backbone of DFlash2 and DSpark.

At anchor t, the *context* is the target's fused taps of the rows up to t. The *block* begins with the root, the token
that the target has just written, and its other slots hold a mask token. For three drafts:

    position                 t+1   t+2   t+3   t+4
    input                    root  mask  mask  mask
    drafts the token of      -     t+2   t+3   t+4
    with sample_from_anchor  t+2   t+3   t+4   (no slot)

Unless its layers are causal the slots see each other, so every draft depends on the size of the block.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from drafthead.configs.block_settings import block_layers, block_taps
from drafthead.configs.sections.base import as_list
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.errors import InputError
from drafthead.models.batch import Batch, Features
from drafthead.models.costs.activations import ActivationLoad, attention_sizes, decoder_layer_bytes
from drafthead.models.costs.text import Text
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import ChooseDrafts, DraftPass, SideStep
from drafthead.models.drafters.block_attention import BlockAttention, CachedAttention, GroupedAttention, group_slots
from drafthead.models.drafters.block_config import BlockConfig, Visibility
from drafthead.models.drafters.block_layer import BlockInputs, BlockLayer
from drafthead.models.drafters.eagle_config import layer_like, with_plain_rope
from drafthead.models.drafters.fusion import FusingDrafter
from drafthead.models.drafters.lean_layers import LeanRMSNorm
from drafthead.models.drafters.recency_init import prefer_recent_rows
from drafthead.models.parts import Part

DPACE_FLOOR = 0.5  # D-PACE lifts each label's probability to at least this, so that no depth goes untaught
FIRST_STATE_SIZE = 0.3  # relative to the target's states; at their full size, random states give far too sharp logits


@dataclass
class BlockState:
    """What a block drafter knows of one sequence."""

    cache: KVCache
    num_cached: int = 0  # rows whose keys and values are in the cache
    new_context: list[Tensor] = field(default_factory=list)  # of the rows after those, which the next round caches
    root: Tensor | None = None


class DFlash(FusingDrafter):
    """A DFlash drafter, which proposes through the target's head unless it has a reduced one."""

    config_class: ClassVar[type[BlockConfig]] = BlockConfig
    config: BlockConfig

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config, num_fc_inputs=len(config.taps))
        hidden_size = config.hidden_size
        epsilon = config.llama().rms_norm_eps
        self.hidden_norm = LeanRMSNorm(hidden_size, epsilon)
        self.layers = nn.ModuleList(self._new_layer() for _ in config.visibility)
        self.norm = LeanRMSNorm(hidden_size, epsilon)
        self.lm_head = None
        if "own_head" in config.switches:
            self.register_buffer("own_head", torch.empty(config.vocab_size, hidden_size))
        elif config.reduced_head:
            self.lm_head = nn.Linear(hidden_size, config.draft_vocab_size, bias=False)

    @classmethod
    def architecture(cls, settings: DrafterSettings, target: PreTrainedConfig) -> dict[str, Any]:
        fields = super().architecture(settings, target)
        num_layers = fields.pop("layers") or block_layers(target.hidden_size)
        visibility = Visibility(fields.pop("window"), fields.pop("causal"))
        layer = layer_like(target)
        has_reduced_head = fields.pop("reduced_head", False)
        return fields | {
            "layer": with_plain_rope(layer) if fields["plain_rope"] else layer,
            "visibility": (visibility,) * num_layers,
            "taps": block_taps(num_layers, target.num_hidden_layers),
            "mask_token_id": _mask_token_id(fields["mask_token_id"], target),
            "borrows_head": not has_reduced_head,
        }

    @torch.no_grad()
    def initialize(self, head: Tensor, sample: Batch) -> None:
        self._balance(self._fc_inputs(sample))
        if self.lm_head:
            self.lm_head.weight.copy_(head)
        # A head expects the channels in the proportions that they have in the target's states. Engines do not scale a
        # drafter's logits as some targets scale theirs, so that scale goes into the states. `head` has it.
        logit_scale = head.norm() / self.head(0).norm(dtype=torch.float32)
        final = sample.features.final[sample.depth_rows[:, 0]].float()
        self.norm.weight.copy_(final.square().mean(0).sqrt() * logit_scale * FIRST_STATE_SIZE)
        self._prefer_recent_rows(sample)

    def head(self, depth_index: int) -> Tensor:
        if self.lm_head:
            return self.lm_head.weight
        return self.target_head if self.config.borrows_head else self.get_buffer("own_head")

    def borrowed_head_scale(self, target_scale: float) -> float:
        return 1

    # Training and replay.

    def unroll(self, batch: Batch) -> Tensor:
        config = self.config
        block_size = config.num_slots(batch.depth)
        slots = torch.arange(block_size, device=batch.anchors.device)
        slot_positions = batch.positions[batch.anchors, None] + 1 + slots
        inputs = BlockInputs(self._context(batch.features), batch.positions, slot_positions.flatten())
        by_visibility = {each: GroupedAttention(batch, block_size, each) for each in set(config.visibility)}
        attention_by_layer = [by_visibility[visibility] for visibility in config.visibility]
        return self._run_blocks(batch.next_tokens[batch.anchors], batch.depth, inputs, attention_by_layer)

    def depth_weights(self, depth: int) -> Tensor:
        if self.weighs_predictions:
            return torch.ones(depth)
        return torch.exp(-torch.arange(depth) / self.config.decay_length)

    @property
    def weighs_predictions(self) -> bool:
        return self.config.depth_weighting == "dpace"

    def prediction_weights(self, label_probs: Tensor, valid: Tensor) -> Tensor:
        """Return D-PACE's weights: how much of the expected acceptance length hangs on each prediction."""
        reached = torch.cumprod(DPACE_FLOOR + (1 - DPACE_FLOOR) * label_probs, dim=1) * valid
        return reached.flip(1).cumsum(1).flip(1)

    def recomputable(self) -> list[Part]:
        return [(layer, "forward") for layer in self.layers]

    def shardable_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def fusable(self) -> list[Part]:
        parts: list[Part] = []
        for layer in self.layers:
            attention = layer.get_submodule("self_attn")
            parts += [(layer, "add_feed_forward"), (attention, "queries"), (attention, "keys_values")]
        return parts

    # Decoding.

    def start(self, capacity: int = 0) -> BlockState:
        return BlockState(KVCache(capacity))

    def extend(self, state: BlockState, tokens: Tensor, features: Features) -> None:
        state.new_context.append(self._context(features))
        state.root = tokens[-1:]

    def propose(self, state: BlockState, tree: Tree, choose: ChooseDrafts) -> list[int]:
        assert state.root is not None, "A round needs `extend` first."
        (states,) = self._run_round(state, state.root, tree.depth)
        head_logits = self.logits(states, depth_index=0)  # one reading of the head serves all slots
        node_tokens = state.root.tolist()
        for depth_index, parents in enumerate(tree.parents_by_depth):
            parent_tokens = state.root.new_tensor([node_tokens[parent] for parent in parents])
            slots = torch.full_like(parent_tokens, depth_index)
            logits = self.logits_after(parent_tokens, head_logits[slots], states[slots])
            node_tokens += self.choose_children(tree, depth_index, logits, choose)
        return node_tokens[1:]

    # Costs.

    def cached_layers(self) -> PreTrainedConfig:
        layers = self.config.llama()
        if self.config.window:
            layers.sliding_window = self.config.window
            layers.layer_types = [
                "sliding_attention" if layer.window else "full_attention" for layer in self.config.visibility
            ]
        return layers

    def body_weights(self) -> int:
        return super().body_weights() - self.fc.weight.numel()  # only the context goes through `fc`

    def passes(self, tree: Tree, num_verified: int) -> list[DraftPass]:
        # The block goes through the layers and the head once, however many drafts are taken from each slot.
        fusing = SideStep(self.fc.weight.numel(), num_verified)
        caching = SideStep(self._key_value_weights(), num_verified, is_sharded=True)
        draft_pass = DraftPass(
            depth_index=0,
            num_tokens=self.config.num_slots(tree.depth),
            num_scored=tree.depth,
            num_rows=num_verified,
            side_steps=(fusing, caching, *self._choosing_steps(tree)),
        )
        return [draft_pass]

    def rehearse(
        self, draft_pass: DraftPass, tokens: Tensor, features: Features, context: int, cache: KVCache
    ) -> Callable[[], object]:
        # A drafter has no batch, so the rows and the blocks of all sequences share one context.
        cache.truncate(context)
        roots = tokens[:, 0]
        features = features[roots.new_zeros(len(roots) * draft_pass.num_rows)]  # its one row, repeated

        def run() -> None:
            state = BlockState(cache, context, [self._context(features)])
            states = self._run_round(state, roots, depth=draft_pass.num_scored)
            drafts = roots
            for slot_logits, slot_states in zip(self.logits(states, 0).unbind(1), states.unbind(1), strict=True):
                drafts = self.vocabulary[self.logits_after(drafts, slot_logits, slot_states).argmax(-1)]
                drafts.tolist()  # as in `propose`, each depth waits for the device

        return run

    def training_flops(self, text: Text, depth: int) -> float:
        # `fc` reads every row once, and hands no gradient back to the target. Each row also gives keys and values.
        per_row = 4 * self.fc.weight.numel() + 6 * self._key_value_weights()
        seen = text._replace(length=min(text.length, 2 * (self.config.window or text.length)))
        per_slot = 6 * self.body_weights() + self.training_attention_flops(seen)
        return per_row * text.rows + per_slot * text.anchors * self.config.num_slots(depth)

    def activation_bytes(self, load: ActivationLoad) -> float:
        config = self.config
        layer = config.llama()
        query_size, key_size = attention_sizes(layer)
        value_bytes = load.value_bytes
        num_slots = load.anchors * config.num_slots(load.depth)
        key_bytes = key_size * (8 + 4 * value_bytes)  # a key's norm and rotation, and its copies for the groups
        # The backward pass recomputes two of the MLP's activations, for one layer at a time.
        recomputed_bytes = 2 * layer.intermediate_size * value_bytes
        slot_bytes = decoder_layer_bytes(layer, value_bytes) - recomputed_bytes + 8 * query_size + key_bytes
        slot_bytes += self._extra_slot_bytes(load)
        layer_bytes = num_slots * slot_bytes + load.rows * (key_bytes + config.hidden_size * value_bytes)
        # Each group of blocks has a mask for all layers, and in each layer a copy of the context that it sees.
        rows_seen = min(load.rows, config.window or load.rows)  # after a long prompt, nearly all
        slots_per_group = group_slots(rows_seen, on_cpu=False)
        layer_bytes += num_slots / slots_per_group * rows_seen * 2 * key_size * value_bytes
        mask_bytes = num_slots * query_size / key_size * (rows_seen + slots_per_group) * value_bytes
        context_bytes = load.rows * config.hidden_size * (len(config.taps) * value_bytes + 12)
        shared_bytes = context_bytes + mask_bytes + num_slots * config.hidden_size * 8  # the last is the final norm's
        shared_bytes += num_slots * recomputed_bytes
        if load.checkpointing:  # each layer's input, and the one layer that is being recomputed
            return shared_bytes + layer_bytes + config.layers * num_slots * config.hidden_size * 4
        return shared_bytes + config.layers * layer_bytes

    def _key_value_weights(self) -> int:
        """Return the number of weights that turn one row of the context into the keys and values of all layers."""
        _, key_size = attention_sizes(self.config.llama())
        return self.config.layers * 2 * key_size * self.config.hidden_size

    def _choosing_steps(self, tree: Tree) -> list[SideStep]:
        """Return what an engine does to tie each slot's logits to the draft before it."""
        return []

    def _extra_slot_bytes(self, load: ActivationLoad) -> float:
        """Return what a layer keeps of one slot beyond what DFlash's keeps."""
        return 0

    def _prefer_recent_rows(self, sample: Batch) -> None:
        layers = [module for module in self.layers if isinstance(module, BlockLayer)]
        input_norm = layers[0].input_layernorm
        roots = input_norm(self._embed(sample.next_tokens[sample.anchors]))
        (mask,) = input_norm(self._embed(sample.tokens.new_full([1], self.config.mask_token_id)))
        context = self._context(sample.features[sample.anchors])
        prefer_recent_rows((layer.self_attn for layer in layers), context, roots, mask)

    def _new_layer(self) -> BlockLayer:
        return BlockLayer(self.config)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].float()

    def _fc_inputs(self, sample: Batch) -> list[Tensor]:
        return [sample.features.taps[layer][sample.anchors] for layer in self.config.taps]

    def _context(self, features: Features) -> Tensor:
        context: Tensor = self.hidden_norm(self._fuse([features.taps[layer] for layer in self.config.taps]))
        return context

    def _run_round(self, state: BlockState, roots: Tensor, depth: int) -> Tensor:
        """Return the states [roots, depth, hidden] of a round. The cache keeps the new context, and not the block.

        A sequence has one root. Several blocks would see each other, which is good only for timing.
        """
        config = self.config
        context = torch.cat([self.norm.weight.new_empty(0, config.hidden_size), *state.new_context])
        num_rows = state.num_cached + len(context)
        num_slots = len(roots) * config.num_slots(depth)
        positions = torch.arange(state.num_cached, num_rows + num_slots, device=context.device)
        inputs = BlockInputs(context, positions[: len(context)], positions[len(context) :])
        attention_by_layer = [CachedAttention(state.cache, *layer) for layer in enumerate(config.visibility)]
        states = self._run_blocks(roots, depth, inputs, attention_by_layer)
        state.cache.truncate(num_rows)
        state.num_cached = num_rows
        state.new_context.clear()
        return states

    def _run_blocks(
        self, roots: Tensor, depth: int, inputs: BlockInputs, attention_by_layer: Sequence[BlockAttention]
    ) -> Tensor:
        """Return the states [roots, depth, hidden] of one block for each root."""
        num_masks = self.config.num_slots(depth) - 1
        blocks = self._embed(nn.functional.pad(roots[:, None], (0, num_masks), value=self.config.mask_token_id))
        for layer, attention in zip(self.layers, attention_by_layer, strict=True):
            blocks = layer(blocks, inputs, attention)
        states: Tensor = self.norm(blocks[:, -depth:])
        return states


def _mask_token_id(given: int | None, target: PreTrainedConfig) -> int:
    """Return the recipe's mask token, or else one that ends a text.

    That token is never a root. And its embedding has been trained, where a spare row's may be zero.
    """
    if given is None:
        special = [*as_list(getattr(target, "bos_token_id", None)), *as_list(getattr(target, "eos_token_id", None))]
        known: list[int] = [token for token in special if 0 <= token < target.vocab_size]
        return known[-1] if known else 0
    if given >= target.vocab_size:
        raise InputError(
            f"drafter.mask_token_id is {given}, and the target has {target.vocab_size} tokens",
            "Choose one of them, or unset the key.",
        )
    return given
