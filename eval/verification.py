"""The two lossless rules by which the target accepts drafts."""

import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import Request
from drafthead.eval.drafting import likeliest
from drafthead.models.decoding.sampling import choose, draft_law, draws, law, pick
from drafthead.models.decoding.tree import Tree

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
