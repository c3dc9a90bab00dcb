"""Speculative decoding of one prompt, as an engine does it. Replay is checked against this."""

from collections.abc import Iterator

import torch

from drafthead.configs.schema import GenerationSettings
from drafthead.data.generation import Request
from drafthead.models.cache import KeyValueCache
from drafthead.models.drafter import Drafter
from drafthead.models.features import Features
from drafthead.models.sampling import choose, draws
from drafthead.models.target import Target


def decode(
    target: Target, drafter: Drafter, request: Request, depth: int, settings: GenerationSettings, seed: int = 0
) -> Iterator[list[int]]:
    """Yield the prefill's token, then each round's: the accepted drafts and one of the target's own."""
    taps, budget = drafter.config.taps, request.max_new_tokens
    uniform = draws(request.prompt, budget, seed)
    target_cache, draft_cache = KeyValueCache(), KeyValueCache()

    features = target.finite(target.run(torch.tensor([request.prompt]), taps, target_cache)[0], request.prompt)
    emitted = choose(target.teacher.logits(features.final[-1:]), settings, uniform[:1]).tolist()
    text = request.prompt + emitted
    yield emitted

    while (written := len(text) - len(request.prompt)) < budget and text[-1] not in target.stop_tokens:
        drafts = propose(drafter, text, features, min(depth, budget - written - 1), draft_cache)
        features = target.run(torch.tensor([[text[-1], *drafts]]), taps, target_cache)[0]
        logits = target.teacher.logits(features.final)
        chosen = choose(logits, settings, uniform[written : written + len(logits)]).tolist()
        accepted = 0
        while drafts[accepted : accepted + 1] == [chosen[accepted]] and chosen[accepted] not in target.stop_tokens:
            accepted += 1
        emitted, features = chosen[: accepted + 1], features[: accepted + 1]
        text += emitted
        target_cache.truncate(len(text) - 1)
        yield emitted


@torch.no_grad()
def propose(drafter: Drafter, text: list[int], features: Features, depth: int, cache: KeyValueCache) -> list[int]:
    """Draft a chain behind `text`. `features` are of the rows that the target has verified since last time."""
    device, known = features.final.device, len(text) - 1
    positions = torch.arange(known - len(features.final), known, device=device)
    unread = torch.tensor(text[-len(positions) - 1 :], device=device)
    tokens, carried = unread[1:], drafter.read(features, unread[:-1])
    drafts = []
    for level in range(depth):
        visible = torch.arange(known + level, device=device) <= positions[:, None]
        states, carried = drafter.step(level, tokens, carried, positions, visible, cache)
        tokens = drafter.vocabulary[drafter.logits(states[-1:], level).argmax(-1)]
        carried, positions = carried[-1:], positions[-1:] + 1
        drafts.append(int(tokens))
    cache.truncate(known)  # entries made from the drafter's own guesses give way to the target's features
    return drafts
