"""Slow and obvious ways to do what the source does quickly."""

import torch

from drafthead.models.batch import Document, pack
from drafthead.models.cache import KeyValueCache
from support import tiny


@torch.no_grad()
def greedy(target, prompt, max_new_tokens):
    """No cache, no batch, and the model's own logits."""
    tokens = list(prompt)
    for _ in range(max_new_tokens):
        tokens.append(int(target.model(torch.tensor([tokens])).logits[0, -1].argmax()))
        if tokens[-1] in target.stop_tokens:
            break
    return tokens[len(prompt) :]


def encoded(target, count, seed):
    return [target.tokenizer.encode(f"<|user|>{text}<|end|>\n<|assistant|>") for text in tiny.prompts(count, seed)]


def documents(target, count, seed=7, max_new_tokens=14):
    return [Document.of_reply(ids, greedy(target, ids, max_new_tokens)) for ids in encoded(target, count, seed)]


def batch_of(target, drafter, documents, depth=3):
    features = [target.features(document.tokens, drafter.config.taps) for document in documents]
    return pack(documents, features, depth, target.device)


def stepped_states(drafter, tokens, features, anchor, depth):
    """The states of one anchor, from a fresh cache that is fed one token at a time."""
    cache, states = KeyValueCache(), []
    for position in range(anchor + depth):
        level = max(0, position - anchor)
        if level == 0:
            carried = drafter.read(features[position : position + 1])
        visible = torch.ones(1, position + 1, dtype=torch.bool)
        token = tokens[position + 1 : position + 2]
        state, carried = drafter.step(level, token, carried, torch.tensor([position]), visible, cache)
        states.append(state[0])
    return torch.stack(states[anchor:])
