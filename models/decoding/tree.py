"""A static tree of drafts. A node is a path of ranks: (0, 2) is the third guess that follows the best first one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from drafthead.errors import InputError
from drafthead.models.causal_lm import decoder_of, probe_tokens, relative_error

RANKS = 10  # the guesses that a node may have as children, as in NxDI

Path = tuple[int, ...]


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root: the token that the target has just written. Node i is `paths[i - 1]`."""

    paths: tuple[Path, ...] = ()  # level by level, each with its parent

    @staticmethod
    def of(paths: Iterable[Sequence[int]]) -> "Tree":
        return Tree(tuple(sorted(set(map(tuple, paths)), key=lambda path: (len(path), path))))

    @staticmethod
    def chain(depth: int) -> "Tree":
        return Tree(tuple((0,) * length for length in range(1, depth + 1)))

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def depth(self) -> int:
        return len(self.paths[-1]) if self.paths else 0

    @property
    def branches(self) -> bool:
        return len(self) > self.depth

    def cut(self, depth: int) -> "Tree":
        return self if depth >= self.depth else Tree(tuple(path for path in self.paths if len(path) <= depth))

    def packed(self) -> "Tree":
        """The smallest tree around this one that leaves out no rank, and has every leaf at its full depth."""
        paths = {(*path[:-1], rank) for path in self.paths for rank in range(path[-1] + 1)}
        return Tree.of((*path, *[0] * more) for path in paths for more in range(self.depth - len(path) + 1))

    @cached_property
    def nodes(self) -> dict[Path, int]:
        return {path: node for node, path in enumerate([(), *self.paths])}

    @cached_property
    def children(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.nodes]
        for path in self.paths:
            found[self.nodes[path[:-1]]].append(self.nodes[path])
        return found

    @cached_property
    def parents_by_level(self) -> list[list[int]]:
        """The nodes on which the drafter must run, for each level of drafts."""
        inner = [(len(path), node) for path, node in self.nodes.items() if self.children[node]]
        return [[node for length, node in inner if length == level] for level in range(self.depth)]

    @cached_property
    def ancestors(self) -> Tensor:
        """[nodes, nodes]: whether the column is the row's node or lies above it."""
        return torch.tensor([[path[: len(other)] == other for other in self.nodes] for path in self.nodes])

    def accepts(self, ranks: Sequence[int]) -> int:
        """How many drafts are accepted, given the rank of the written token at each depth."""
        length = 0
        while length < len(ranks) and tuple(ranks[: length + 1]) in self.nodes:
            length += 1
        return length


# Run a transformers model over a tree of tokens, each of which sees the text and its own ancestors.

FULL, SLIDING = "full_attention", "sliding_attention"


def within_window(visible: Tensor, window: int | None) -> Tensor:
    """A token sees one slot for each position up to its own, so counting those gives their distance."""
    return visible & (visible.cumsum(-1) > visible.sum(-1, keepdim=True) - window) if window else visible


def tree_inputs(model: PreTrainedModel, visible: Tensor) -> tuple[Tensor, Tensor | dict[str, Tensor]]:
    """The position ids and the attention mask of one sequence. `visible` [n, cached + n] is the ancestor mask."""
    config, visible = model.config.get_text_config(decoder=True), visible.to(model.device)
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)

    def mask(sliding: bool) -> Tensor:
        hidden = ~within_window(visible, window if sliding else None)
        return (hidden.to(model.dtype) * torch.finfo(model.dtype).min)[None, None]

    mixed = kinds and len(set(kinds)) > 1
    masks = {kind: mask(kind == SLIDING) for kind in (FULL, SLIDING)} if mixed else mask(not kinds or SLIDING in kinds)
    return visible.sum(-1)[None] - 1, masks


@torch.no_grad()
def require_tree_attention(name: str, model: PreTrainedModel) -> None:
    """A model that takes distances from slots and not from positions would verify a tree wrongly."""
    config, probe = model.config.get_text_config(decoder=True), probe_tokens(model)[:, :8]
    kinds = {*(getattr(config, "layer_types", None) or ()), *getattr(config, "attention_layers", ())}
    visible = torch.ones(8, 8, dtype=torch.bool).tril()
    visible[5:, 2:5] = False  # two branches behind two tokens
    positions, mask = tree_inputs(model, visible)
    decoder, branch = decoder_of(model), [0, 1, 5, 6, 7]
    try:
        found = decoder(input_ids=probe, position_ids=positions, attention_mask=mask, use_cache=False).last_hidden_state
        wrong = relative_error(found[:, branch], decoder(input_ids=probe[:, branch], use_cache=False).last_hidden_state)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        wrong = 1
    if wrong or kinds - {FULL, SLIDING, "global"}:
        raise InputError(f"The attention of {name} cannot follow a tree", "Decode with a chain: leave out --tree.")
