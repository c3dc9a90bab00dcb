"""Slow and obvious ways to do what the source does quickly."""

import torch

from drafthead.eval.decoding import likeliest
from drafthead.models.batch import Document, pack
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.tree import Tree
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


def generated(target, prompt, max_new_tokens):
    """transformers' own greedy decoding, for a model too large to run without a cache."""
    tokens = torch.tensor([prompt])
    written = target.model.generate(
        tokens, attention_mask=torch.ones_like(tokens), do_sample=False, max_new_tokens=max_new_tokens
    )
    return written[0, len(prompt) :].tolist()


def encoded(target, count, seed):
    return [target.tokenizer.encode(f"<|user|>{text}<|end|>\n<|assistant|>") for text in tiny.prompts(count, seed)]


def documents(target, count, seed=7, max_new_tokens=14):
    return [Document.of_reply(ids, greedy(target, ids, max_new_tokens)) for ids in encoded(target, count, seed)]


def batch_of(target, drafter, documents, depth=3):
    features = [target.features(document.tokens, drafter.config.taps) for document in documents]
    return pack(documents, features, depth, target.device)


@torch.no_grad()
def first_drafts(drafter, text, features, tree):
    """Return the greedy drafts of a first round after `text`, given the features of all its tokens but the last."""
    state = drafter.start()
    drafter.extend(state, torch.tensor(text, device=features.final.device), features)
    return drafter.propose(state, tree, likeliest)


def stepped_states(drafter, tokens, features, anchor, depth):
    """The states of one anchor, from a fresh cache that is fed one token at a time."""
    cache, states = KVCache(), []
    for position in range(anchor + depth):
        level = max(0, position - anchor)
        if level == 0:
            carried = drafter.read(features[position : position + 1], tokens[position : position + 1])
        visible = torch.ones(1, position + 1, dtype=torch.bool)
        token = tokens[position + 1 : position + 2]
        state, carried = drafter.step(level, token, carried, torch.tensor([position]), visible, cache)
        states.append(state[0])
    return torch.stack(states[anchor:])


@torch.no_grad()
def assert_engine_agrees(engine, folder, target, drafter):
    """`engine` is one of `contracts`."""
    chains = set()
    for document in documents(target, 5):
        for end in document.supervised.nonzero().flatten().tolist():
            text = document.tokens[: end + 1]
            hidden = [state[0] for state in target.model(text[None, :-1], output_hidden_states=True).hidden_states]
            features = target.features(text, drafter.config.taps)
            ours = first_drafts(drafter, text.tolist(), features, Tree.chain(3))
            assert engine(folder, target.model, text.tolist(), hidden, 3) == ours
            chains.add(tuple(ours))
    assert len(chains) > 5


@torch.no_grad()
def chain_logits(drafter, target, tokens, prompt_length, depth=3):
    """[anchors, depth, draft vocabulary], for the anchors whose chain lies within the text."""
    batch = batch_of(target, drafter, [Document.of_reply(tokens[:prompt_length], tokens[prompt_length:])], depth)
    states = drafter.unroll(batch)[batch.valid.all(1)]
    return torch.stack([drafter.logits(states[:, level], level) for level in range(depth)], dim=1)
