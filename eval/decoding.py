"""Speculative decoding of one prompt, as an engine does it. Replay is checked against this."""

from collections.abc import Iterator

import torch

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.regenerate.local import Request
from drafthead.eval.drafting import propose
from drafthead.eval.verification import Matching, Rejection
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
from drafthead.models.decoding.tree_attention import require_tree_attention, tree_inputs
from drafthead.models.drafters.base import Drafter
from drafthead.models.features import Features
from drafthead.models.target.model import Target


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
