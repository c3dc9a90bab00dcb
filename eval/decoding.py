"""Speculative decoding of one prompt, as an engine does it. Replay is checked against this.

In each round the drafter proposes a tree of tokens, the target reads them all in one pass, and a lossless rule decides
which drafts stand. The rule is `Matching` for greedy drafts and `Rejection` for sampled ones.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import Cache

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import Request
from drafthead.models.batch import Features
from drafthead.models.decoding.hybrid_cache import HybridCache
from drafthead.models.decoding.hybrid_probes import require_rollback
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.sampling import choose_tokens, draft_probs, sample_index, target_probs, uniform_draws
from drafthead.models.decoding.tree import Tree, require_tree_attention, tree_inputs
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.model import Target

# Streams of a reply's random numbers, beside the target's own: for sampling drafts, and for accepting them.
DRAFT_STREAM = 1
ACCEPT_STREAM = 2


def decode(
    target: Target,
    drafter: Drafter,
    request: Request,
    tree: Tree,
    settings: GenerationSettings,
    seed: int = 0,
    sampled_drafts: bool = False,
) -> Iterator[list[int]]:
    """Yield the prefill's token, and then each round's tokens: the accepted drafts and one of the target's own."""
    assert not (sampled_drafts and tree.branches)
    if sampled_drafts:
        rule: Matching = Rejection(request, settings, seed, tree.depth, drafter.vocabulary)
    else:
        rule = Matching(request, settings, seed)
    taps = drafter.config.taps
    capacity = len(request.prompt) + request.max_new_tokens + len(tree)
    target_cache = HybridCache(config=target.config) if target.is_hybrid else KVCache(capacity)
    drafter_state = drafter.start(capacity)

    # `features` are always those of the rows that the target has verified and the drafter has not read yet.
    features = target.finite(target.run(torch.tensor([request.prompt]), taps, target_cache)[0], request.prompt)
    if isinstance(target_cache, HybridCache):  # Only now, as no token of the prompt is ever taken back.
        target_cache.allow_rollback(len(tree) + 1)
    _, first_token = rule.verify(Tree(), [], target.teacher.logits(features.final[-1:]), num_written=0)
    text = [*request.prompt, first_token]
    yield [first_token]

    while text[-1] not in target.stop_tokens:
        num_written = len(text) - len(request.prompt)
        if num_written >= request.max_new_tokens:
            return
        round_tree = tree.cut(request.max_new_tokens - num_written - 1)
        drafts = []
        if round_tree.paths:
            # An engine drafts the whole block even where the reply must end sooner, and a shorter one would differ.
            proposed_tree = tree if drafter.config.depths_interact else round_tree
            unread_tokens = torch.tensor(text[-len(features.final) - 1 :], device=features.final.device)
            with torch.no_grad():
                drafter.extend(drafter_state, unread_tokens, features)
                drafts = drafter.propose(drafter_state, proposed_tree, rule.choose_drafts)[: len(round_tree)]

        num_cached = len(text) - 1
        features = _run_target(target, [text[-1], *drafts], round_tree, taps, target_cache, num_cached)
        nodes, target_token = rule.verify(round_tree, drafts, target.teacher.logits(features.final), num_written)
        target_cache.keep_slots(num_cached, nodes)
        features = features[torch.tensor(nodes)]

        accepted = [drafts[node - 1] for node in nodes[1:]]
        emitted = _up_to_stop([*accepted, target_token], target.stop_tokens)
        text += emitted
        yield emitted


def require_decodable(target: Target, drafter: Drafter, tree: Tree) -> None:
    """Refuse a tree that the target or the drafter cannot follow, and a target that cannot take drafts back."""
    if tree.branches:
        require_tree_attention(target.identity.model, target.model)
        drafter.require_trees()
    if target.is_hybrid:
        require_rollback(target.identity.model, target.model, target.run)


def likeliest(logits: Tensor, count: int) -> Tensor:
    """Return the ids [rows, count] of each row's largest logits. `topk` would break ties otherwise than replay does."""
    ids = [logits.argmax(-1, keepdim=True)]
    while len(ids) < count:
        logits = logits.scatter(-1, ids[-1], -torch.inf)
        ids.append(logits.argmax(-1, keepdim=True))
    return torch.cat(ids, dim=-1)


class Matching:
    """The rule for greedy drafts: the target chooses as it would alone, and a draft stands if it is that token."""

    def __init__(self, request: Request, settings: GenerationSettings, seed: int) -> None:
        self.settings = settings
        # There is one for each token of the reply.
        self.target_uniforms = uniform_draws(request.prompt, request.max_new_tokens, seed)

    def choose_drafts(self, logits: Tensor, count: int) -> Tensor:
        """Return `count` draft ids for each row of the drafter's logits."""
        return likeliest(logits, count)

    def verify(self, tree: Tree, drafts: list[int], logits: Tensor, num_written: int) -> tuple[list[int], int]:
        """Return the accepted nodes from the root down, and the target's own token after them.

        `logits` are the target's, with a row for each node. `num_written` is the length of the reply so far.
        """
        uniforms = self.target_uniforms[[num_written + len(path) for path in tree.nodes]]
        target_tokens = choose_tokens(logits, self.settings, uniforms).tolist()
        nodes = [0]
        while True:
            target_token = target_tokens[nodes[-1]]
            matches = [child for child in tree.children[nodes[-1]] if drafts[child - 1] == target_token]
            if not matches:
                return nodes, target_token
            nodes.append(matches[0])


class Rejection(Matching):
    """The rule for a chain of sampled drafts, with p the target's distribution and q the drafter's.

    A draft stands with probability p/q. At the first that does not, the target draws from what p has over q.
    """

    def __init__(self, request: Request, settings: GenerationSettings, seed: int, depth: int, vocabulary: Tensor):
        super().__init__(request, settings, seed)
        max_drafts = request.max_new_tokens * depth
        self.draft_uniforms = iter(uniform_draws(request.prompt, max_drafts, seed, DRAFT_STREAM))
        self.accept_uniforms = iter(uniform_draws(request.prompt, max_drafts, seed, ACCEPT_STREAM))
        self.vocabulary = vocabulary
        self.round_probs: list[Tensor] = []  # from which this round's drafts were sampled

    def choose_drafts(self, logits: Tensor, count: int) -> Tensor:
        probs = draft_probs(logits, self.settings)
        self.round_probs.append(probs)
        return sample_index(probs, next(self.draft_uniforms)[None])[:, None]

    def verify(self, tree: Tree, drafts: list[int], logits: Tensor, num_written: int) -> tuple[list[int], int]:
        p = target_probs(logits, self.settings)
        q = torch.zeros_like(p)  # the last row stays empty: after all drafts, the target draws from p itself
        if drafts:
            q[:-1, self.vocabulary] = torch.cat(self.round_probs[: len(drafts)])
        self.round_probs.clear()
        num_accepted = 0
        for draft in drafts:
            if not self.accepts(p[num_accepted, draft], q[num_accepted, draft]):
                break
            num_accepted += 1
        residual = self.residual(p[num_accepted], q[num_accepted])
        target_token = sample_index(residual[None], self.target_uniforms[num_written + num_accepted][None])
        return list(range(num_accepted + 1)), int(target_token)

    def accepts(self, p: Tensor, q: Tensor) -> bool:
        """Decide whether a draft stands, given its probability under the target and under the drafter."""
        return bool(float(next(self.accept_uniforms)) * q < p)

    def residual(self, p: Tensor, q: Tensor) -> Tensor:
        """Return the weights from which the target draws after a rejected draft."""
        excess = (p - q).clamp(min=0)
        return excess if excess.any() else p  # they differed only by rounding


def _run_target(
    target: Target, tokens: list[int], tree: Tree, taps: tuple[int, ...], cache: Cache, num_cached: int
) -> Features:
    """Run the target once over the tokens of all nodes. A chain is ordinary text, which needs no mask of ours."""
    input_ids = torch.tensor([tokens])
    if not tree.branches:
        return target.run(input_ids, taps, cache)[0]
    attention_mask = torch.cat([tree.ancestors.new_ones(len(tokens), num_cached), tree.ancestors], dim=1)
    return target.run(input_ids, taps, cache, *tree_inputs(target.model, attention_mask))[0]


def _up_to_stop(tokens: list[int], stop_tokens: frozenset[int]) -> list[int]:
    """Return the tokens up to and including the first stop token."""
    for index, token in enumerate(tokens):
        if token in stop_tokens:
            return tokens[: index + 1]
    return tokens
