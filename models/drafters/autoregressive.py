"""Decoding for a network that drafts one depth at a time, each from what the depth before it hands on."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.models.batch import Features
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import ChooseDrafts, Drafter, DraftPass


class LastRow(NamedTuple):
    """What a round starts from. Each tensor has one row: the last that the target has verified."""

    root: Tensor  # the token that the target has just written
    states: Tensor  # from which the first depth is drafted
    hidden: Tensor  # which the second depth reads


@dataclass
class DecodingState:
    """What an autoregressive drafter knows of one sequence."""

    cache: KVCache
    num_rows: int = 0  # that the target has verified
    last_row: LastRow | None = None


class AutoregressiveDrafter(Drafter):
    """A drafter whose round is one cached `step` for each depth."""

    @abstractmethod
    def encode_rows(self, features: Features, tokens: Tensor) -> Tensor:
        """Turn the target's features and the tokens of n rows into the `hidden` that `step` takes at depth 1."""

    @abstractmethod
    def step(
        self,
        depth_index: int,
        tokens: Tensor,
        hidden: Tensor,
        positions: Tensor,
        attention_mask: Tensor,
        cache: KVCache,
    ) -> tuple[Tensor, Tensor]:
        """Append n slots to the cache, and return their states for the head and their `hidden` for the next depth.

        `tokens` [n] are those that follow `positions` [n]. `attention_mask` [n, cached + n] marks their ancestors.
        """

    def start(self, capacity: int = 0) -> DecodingState:
        return DecodingState(KVCache(capacity))

    def extend(self, state: DecodingState, tokens: Tensor, features: Features) -> None:
        num_rows = state.num_rows + len(tokens) - 1
        positions = torch.arange(state.num_rows, num_rows, device=tokens.device)
        causal_mask = torch.arange(num_rows, device=tokens.device) <= positions[:, None]
        hidden = self.encode_rows(features, tokens[:-1])
        states, hidden = self.step(0, tokens[1:], hidden, positions, causal_mask, state.cache)
        state.num_rows = num_rows
        state.last_row = LastRow(root=tokens[-1:], states=states[-1:], hidden=hidden[-1:])

    def propose(self, state: DecodingState, tree: Tree, choose: ChooseDrafts) -> list[int]:
        assert state.last_row is not None, "A round needs `extend` first."
        root, states, hidden = state.last_row
        drafts = self.draft_children(tree, 0, states, root, choose)
        cached_nodes: list[int] = []
        for depth_index in range(1, tree.depth):
            # The nodes of the depth before that have children. Each gets a slot, and reads its own parent's `hidden`.
            nodes = tree.parents_by_depth[depth_index]
            cached_nodes += nodes
            tokens = torch.tensor([drafts[node - 1] for node in nodes], device=hidden.device)
            positions = torch.full_like(tokens, state.num_rows + depth_index - 1)
            ancestors = tree.ancestors[nodes][:, cached_nodes].to(hidden.device)
            attention_mask = torch.cat([ancestors.new_ones(len(nodes), state.num_rows), ancestors], dim=1)
            hidden = hidden[_parent_rows(tree, depth_index)]
            states, hidden = self.step(depth_index, tokens, hidden, positions, attention_mask, state.cache)
            drafts += self.draft_children(tree, depth_index, states, tokens, choose)
        self._forget_drafts(state)
        return drafts

    def passes(self, tree: Tree, num_verified: int) -> list[DraftPass]:
        passes = [DraftPass(depth_index=0, num_tokens=num_verified, num_scored=1)]
        for depth_index in range(1, tree.depth):
            num_nodes = len(tree.parents_by_depth[depth_index])
            passes.append(DraftPass(depth_index, num_tokens=num_nodes, num_scored=num_nodes))
        return passes

    def rehearse(
        self, draft_pass: DraftPass, tokens: Tensor, features: Features, context: int, cache: KVCache
    ) -> Callable[[], object]:
        # A drafter has no batch, so the slots of all sequences share one context.
        cache.truncate(context)
        depth_index = draft_pass.depth_index
        num_scored = len(tokens) * draft_pass.num_scored
        positions = context + torch.arange(draft_pass.num_tokens, device=tokens.device).repeat(len(tokens))
        tokens = tokens.flatten()
        features = features[torch.zeros_like(tokens)]
        causal_mask = tokens.new_ones(len(tokens), context + len(tokens), dtype=torch.bool).tril(context)
        earlier_hidden = self.encode_rows(features, tokens)

        def run() -> object:
            hidden = earlier_hidden if depth_index else self.encode_rows(features, tokens)
            states, _ = self.step(depth_index, tokens, hidden, positions, causal_mask, cache)
            return self.logits(states[-num_scored:], depth_index, tokens[-num_scored:]).argmax(-1).tolist()

        return run

    def _forget_drafts(self, state: DecodingState) -> None:
        """Drop the slots that were made from drafts. The next round makes them anew from the target's features."""
        state.cache.truncate(state.num_rows)


def _parent_rows(tree: Tree, depth_index: int) -> list[int]:
    """Return, for each node that is stepped at this depth, the row of its parent in the step before."""
    earlier_nodes = tree.parents_by_depth[depth_index - 1]
    parents = [tree.nodes[tree.paths[node - 1][:-1]] for node in tree.parents_by_depth[depth_index]]
    return [earlier_nodes.index(parent) for parent in parents]
