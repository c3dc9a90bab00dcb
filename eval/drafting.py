"""One round's drafts: the drafter runs level by level over the inner nodes of a tree."""

from collections.abc import Callable

import torch
from torch import Tensor

from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import Drafter
from drafthead.models.features import Features

Guess = Callable[[Tensor, int], Tensor]  # from logits [rows, draft vocabulary], this many draft ids for each row


def likeliest(logits: Tensor, count: int) -> Tensor:
    """By repeated argmax: `topk` would break ties otherwise than replay does."""
    found = [logits.argmax(-1, keepdim=True)]
    while len(found) < count:
        logits = logits.scatter(-1, found[-1], -torch.inf)
        found.append(logits.argmax(-1, keepdim=True))
    return torch.cat(found, dim=-1)


@torch.no_grad()
def propose(
    drafter: Drafter, text: list[int], features: Features, tree: Tree, cache: KVCache, guess: Guess = likeliest
) -> list[int]:
    """The token of each path behind `text`. `features` are of the rows that the target has verified since last time."""
    device, known = features.final.device, len(text) - 1
    positions = torch.arange(known - len(features.final), known, device=device)
    unread = torch.tensor(text[-len(positions) - 1 :], device=device)
    tokens, carried = unread[1:], drafter.read(features, unread[:-1])
    visible = torch.arange(known, device=device) <= positions[:, None]
    drafts: list[int] = []
    rows: dict[int, int] = {}  # for each node of the newest level, the row of its parent
    stepped: list[int] = []  # the nodes that have a slot in the cache
    for level, parents in enumerate(tree.parents_by_level):
        if level > 0:
            stepped += parents
            tokens = torch.tensor([drafts[node - 1] for node in parents], device=device)
            carried = carried[[rows[node] for node in parents]]
            positions = torch.full_like(tokens, known + level - 1)
            above = tree.ancestors[parents][:, stepped].to(device)
            visible = torch.cat([above.new_ones(len(parents), known), above], dim=1)
        states, carried = (
            part[-len(parents) :] for part in drafter.step(level, tokens, carried, positions, visible, cache)
        )
        rows = {child: row for row, parent in enumerate(parents) for child in tree.children[parent]}
        ranks = [tree.paths[child - 1][-1] for child in rows]
        guesses = guess(drafter.logits(states, level), max(ranks) + 1)
        drafts += drafter.vocabulary[guesses[list(rows.values()), ranks]].tolist()
    cache.truncate(known)  # entries made from the drafter's own guesses give way to the target's features
    return drafts
