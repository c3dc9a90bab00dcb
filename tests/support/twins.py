"""Slow and obvious ways to do what the source does quickly."""

import weakref
from functools import cache, partial

import torch

from drafthead.eval.decoding import likeliest
from drafthead.models.batch import Document, pack
from drafthead.models.decoding.tree import Tree
from support import tiny

_remembered_greedy = weakref.WeakKeyDictionary()  # by target. Hundreds of tests take the same few documents


@torch.no_grad()
def greedy(target, prompt, max_new_tokens):
    """Return the target's greedy reply, written with no cache, no batch, and the model's own logits."""
    tokens = list(prompt)
    for _ in range(max_new_tokens):
        tokens.append(int(target.model(torch.tensor([tokens])).logits[0, -1].argmax()))
        if tokens[-1] in target.stop_tokens:
            break
    return tokens[len(prompt) :]


def generated(target, prompt, max_new_tokens):
    """Return the reply of transformers' own greedy decoding, for a model too large to run without a cache."""
    tokens = torch.tensor([prompt])
    written = target.model.generate(
        tokens, attention_mask=torch.ones_like(tokens), do_sample=False, max_new_tokens=max_new_tokens
    )
    return written[0, len(prompt) :].tolist()


def encoded(target, count, seed):
    """Return so many prompts of the tiny language, as token ids in the chat template."""
    return [target.tokenizer.encode(f"<|user|>{text}<|end|>\n<|assistant|>") for text in tiny.prompts(count, seed)]


def documents(target, count, seed=7, max_new_tokens=14):
    """Return so many prompts, each with the greedy reply that this target gave when it was first asked."""
    if target not in _remembered_greedy:
        _remembered_greedy[target] = cache(partial(greedy, weakref.proxy(target)))
    reply_to = _remembered_greedy[target]
    return [Document.of_reply(ids, reply_to(tuple(ids), max_new_tokens)) for ids in encoded(target, count, seed)]


def joined(*turns):
    """Return one document that holds these documents as its turns."""
    return Document(torch.cat([turn.tokens for turn in turns]), torch.cat([turn.supervised for turn in turns]))


def batch_of(target, drafter, documents, depth=3):
    """Pack documents, running the target on one at a time."""
    features = [target.features(document.tokens, drafter.config.taps) for document in documents]
    return pack(documents, features, depth, target.device)


@torch.no_grad()
def first_drafts(drafter, text, features, tree):
    """Return the greedy drafts of a first round after `text`, given the features of all its tokens but the last."""
    state = drafter.start()
    drafter.extend(state, torch.tensor(text, device=features.final.device), features)
    return drafter.propose(state, tree, likeliest)


@torch.no_grad()
def proposed_logits(drafter, tokens, features, anchor, depth):
    """Return the logits [depth, draft vocabulary] of a round at one anchor, whose drafts are forced to be the text.

    The drafter is given the rows up to the anchor one at a time. All drafts but the last must be in its vocabulary.
    """
    state = drafter.start()
    for row in range(anchor + 1):
        drafter.extend(state, tokens[row : row + 2], features[row : row + 1])
    logits_by_depth = []

    def choose_the_text(logits, count):
        label = tokens[anchor + 2 + len(logits_by_depth)]
        logits_by_depth.append(logits)
        return drafter.draft_ids(label.view(1, 1))

    drafter.propose(state, Tree.chain(depth), choose_the_text)
    return torch.cat(logits_by_depth)


def unrolled_logits(drafter, batch):
    """Return all logits [anchors, depth, draft vocabulary] of a batch."""
    states = drafter.unroll(batch)
    by_depth = [
        drafter.logits(states[:, index], index, batch.previous_tokens[:, index]) for index in range(batch.depth)
    ]
    return torch.stack(by_depth, dim=1)


@torch.no_grad()
def chain_logits(drafter, target, tokens, prompt_length, depth=3):
    """Return the logits [anchors, depth, draft vocabulary] of the anchors whose chain lies within the text."""
    batch = batch_of(target, drafter, [Document.of_reply(tokens[:prompt_length], tokens[prompt_length:])], depth)
    return unrolled_logits(drafter, batch)[batch.valid.all(1)]


@torch.no_grad()
def assert_engine_agrees(engine, folder, target, drafter, num_documents=5):
    """Assert that one of the engines in `contracts` drafts from an export what the drafter does."""
    chains = set()
    for document in documents(target, num_documents):
        for end in document.supervised.nonzero().flatten().tolist():
            text = document.tokens[: end + 1]
            output = target.model(text[None, :-1], output_hidden_states=True)
            hidden_states = [state[0] for state in output.hidden_states]
            features = target.features(text, drafter.config.taps)
            drafts = first_drafts(drafter, text.tolist(), features, Tree.chain(3))
            assert engine(folder, target.model, text.tolist(), hidden_states, 3) == drafts
            chains.add(tuple(drafts))
    assert len(chains) > 5
