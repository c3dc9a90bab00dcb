"""Speculative decoding of one prompt, as an engine does it. Replay is checked against this."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import Request
from drafthead.models.batch import Features
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.sampling import choose, draft_law, draws, law, pick
from drafthead.models.decoding.tree import Tree, require_tree_attention, tree_inputs
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.model import Target

# One round's drafts: the drafter runs level by level over the inner nodes of a tree.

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


# The two lossless rules by which the target accepts drafts.

DRAFT_STREAM, TEST_STREAM = 1, 2  # of `draws`


class Matching:
    """Greedy drafts: the target chooses as it would alone, and a draft stands if it is that token."""

    def __init__(self, request: Request, settings: GenerationSettings, seed: int) -> None:
        self.settings, self.uniform = settings, draws(request.prompt, request.max_new_tokens, seed)

    def guess(self, logits: Tensor, count: int) -> Tensor:
        return likeliest(logits, count)

    def verify(self, tree: Tree, drafts: list[int], logits: Tensor, written: int) -> tuple[list[int], int]:
        """The accepted nodes from the root down, and the target's own token. `logits` has a row for each node."""
        chosen = choose(logits, self.settings, self.uniform[[written + len(path) for path in tree.nodes]]).tolist()
        nodes = [0]
        while hits := [child for child in tree.children[nodes[-1]] if drafts[child - 1] == chosen[nodes[-1]]]:
            nodes.append(hits[0])
        return nodes, chosen[nodes[-1]]


class Rejection(Matching):
    """Sampled drafts, in a chain: one stands with probability p/q, and else the target draws from what p has over q."""

    def __init__(self, request: Request, settings: GenerationSettings, seed: int, depth: int, vocabulary: Tensor):
        super().__init__(request, settings, seed)
        most = request.max_new_tokens * depth
        self.draws, self.tests = (iter(draws(request.prompt, most, seed, s)) for s in (DRAFT_STREAM, TEST_STREAM))
        self.vocabulary = vocabulary
        self.laws: list[Tensor] = []  # of this round's drafts

    def guess(self, logits: Tensor, count: int) -> Tensor:
        self.laws.append(draft_law(logits, self.settings))
        return pick(self.laws[-1], next(self.draws)[None])[:, None]

    def verify(self, tree: Tree, drafts: list[int], logits: Tensor, written: int) -> tuple[list[int], int]:
        p, accepted = law(logits, self.settings), 0
        q = torch.zeros_like(p)  # the last row stays empty: behind all drafts, the target draws from p itself
        if drafts:
            q[:-1, self.vocabulary] = torch.cat(self.laws)
        self.laws.clear()
        while accepted < len(drafts) and self.stands(p[accepted, drafts[accepted]], q[accepted, drafts[accepted]]):
            accepted += 1
        own = pick(self.remainder(p[accepted], q[accepted])[None], self.uniform[written + accepted][None])
        return list(range(accepted + 1)), int(own)

    def stands(self, p: Tensor, q: Tensor) -> bool:
        return bool(float(next(self.tests)) * q < p)

    def remainder(self, p: Tensor, q: Tensor) -> Tensor:
        excess = (p - q).clamp(min=0)
        return excess if excess.any() else p  # they differed only by rounding


def decode(
    target: Target,
    drafter: Drafter,
    request: Request,
    tree: Tree,
    settings: GenerationSettings,
    seed: int = 0,
    sampled_drafts: bool = False,
) -> Iterator[list[int]]:
    """Yield the prefill's token, then each round's: the accepted drafts and one of the target's own."""
    taps, budget = drafter.config.taps, request.max_new_tokens
    assert not (sampled_drafts and tree.branches)
    rule = Matching(request, settings, seed)
    if sampled_drafts:
        rule = Rejection(request, settings, seed, tree.depth, drafter.vocabulary)
    slots = len(request.prompt) + budget + len(tree)
    target_cache, draft_cache = KVCache(slots), KVCache(slots)

    features = target.finite(target.run(torch.tensor([request.prompt]), taps, target_cache)[0], request.prompt)
    text = [*request.prompt, rule.verify(Tree(), [], target.teacher.logits(features.final[-1:]), 0)[1]]
    yield text[-1:]

    while (written := len(text) - len(request.prompt)) < budget and text[-1] not in target.stop_tokens:
        fitting, known = tree.cut(budget - written - 1), len(text) - 1
        drafts = propose(drafter, text, features, fitting, draft_cache, rule.guess) if fitting else []
        features = _read(target, [text[-1], *drafts], fitting, taps, target_cache, known)
        nodes, own = rule.verify(fitting, drafts, target.teacher.logits(features.final), written)
        emitted = [*(drafts[node - 1] for node in nodes[1:]), own]
        length = next((i + 1 for i, token in enumerate(emitted) if token in target.stop_tokens), len(emitted))
        target_cache.keep_slots(known, nodes)
        text, features = text + emitted[:length], features[torch.tensor(nodes)]
        yield emitted[:length]


def require_decodable(target: Target, drafter: Drafter, tree: Tree) -> None:
    if tree.branches:
        require_tree_attention(target.identity.model, target.model)
        drafter.require_trees()


def _read(target: Target, tokens: list[int], tree: Tree, taps: tuple[int, ...], cache: KVCache, known: int) -> Features:
    """One pass over all nodes. A chain is ordinary text, which needs no mask of ours."""
    if not tree.branches:
        return target.run(torch.tensor([tokens]), taps, cache)[0]
    visible = torch.cat([tree.ancestors.new_ones(len(tokens), known), tree.ancestors], dim=1)
    return target.run(torch.tensor([tokens]), taps, cache, *tree_inputs(target.model, visible))[0]
