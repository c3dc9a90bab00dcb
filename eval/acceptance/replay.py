"""Acceptance without decoding: rank the tokens that the target wrote, then walk them as an engine would.

This is exact for three reasons:

- Lossless decoding emits the target's own text, whatever the drafter.
- A depth counts only when the earlier ones were right, so its inputs are the teacher-forced ones.
- A drafter's state at an anchor does not depend on where earlier rounds ended.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings
from drafthead.models.batch import Batch
from drafthead.models.decoding.sampling import draft_probs, target_probs
from drafthead.models.decoding.tree import RANKS
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.embed_head import Teacher

# The rank of a token that the drafter cannot propose, that is past the reply's end, or that no round reaches.
NEVER = 2**30
CHUNK_LOGITS = 2**23

Rounds = list[int]  # the number of drafts accepted in each verification


def replay(drafter: Drafter, batch: Batch, states: Tensor | None = None) -> list[Rounds]:
    """Return the rounds of a greedy chain in each document, with all of its replies together.

    Training validates with this. An evaluation keeps tables instead, to walk them for every depth and tree.
    `states` is the drafter's unroll of the batch, if that is at hand.
    """
    leading_hits = count_leading_hits(rank_table(drafter, batch, states, num_ranks=1) == 0)
    rounds_by_document = []
    for span in batch.spans:
        rounds: Rounds = []
        for reply in _replies(batch.anchor_rows, span.anchors):
            rounds += walk(leading_hits[reply])
        rounds_by_document.append(rounds)
    return rounds_by_document


def walk(leading_hits: Sequence[int]) -> Rounds:
    """Return the rounds of one reply, from the number of leading hits at each of its anchors.

    The reply's first token comes from the prefill and its last counts as the target's own, so each round emits its
    accepted drafts and one more.
    """
    rounds = []
    anchor = 0
    while anchor < len(leading_hits):
        tokens_left = len(leading_hits) - anchor
        num_accepted = min(leading_hits[anchor], tokens_left - 1)  # the last one is the target's own
        rounds.append(num_accepted)
        anchor += num_accepted + 1
    return rounds


def count_leading_hits(hits: Tensor) -> list[int]:
    """Return for each anchor of `hits` [anchors, depth] how many depths are hits before the first miss."""
    return hits.cumprod(dim=1).sum(dim=1).tolist()


@torch.no_grad()
def rank_table(drafter: Drafter, batch: Batch, states: Tensor | None = None, num_ranks: int = RANKS) -> Tensor:
    """Return how many draft tokens come before the written one, as [anchors, depth]. Ties go to the lower id.

    `states` is the drafter's unroll of the batch, if that is at hand. An anchor is followed only while the written
    token is among its first `num_ranks` guesses. A chain needs just one, which saves most of the head's work.
    """
    if states is None:
        states = drafter.unroll(batch)
    draft_ids = torch.arange(len(drafter.vocabulary), device=batch.anchors.device)
    ranks = torch.full_like(batch.labels, NEVER)
    is_reached = torch.ones_like(batch.anchors, dtype=torch.bool)
    for depth_index in range(batch.depth):
        for anchors, logits, labels in _logit_chunks(drafter, batch, states, depth_index, is_reached):
            label_logits = logits.gather(1, labels)
            is_not_ahead = (logits < label_logits) | ((logits == label_logits) & (draft_ids >= labels))
            # Counted by negation, so that a logit that is not a number counts against the label.
            num_ahead = (~is_not_ahead).sum(1)
            # A drafter that chooses among a few candidates rules out all other tokens.
            ranks[anchors, depth_index] = num_ahead.masked_fill(label_logits[:, 0].isneginf(), NEVER)
        is_reached = ranks[:, depth_index] < num_ranks
    return ranks


@torch.no_grad()
def written_probs(batch: Batch, teacher: Teacher, settings: GenerationSettings) -> Tensor:
    """Return the probability [rows] with which the target wrote each row's next token, where that is a label."""
    next_token_probs = torch.zeros(len(batch.tokens), device=batch.tokens.device)
    for rows in batch.depth_rows[:, 0].split(_chunk_rows(len(teacher.weight))):
        probs = target_probs(teacher.logits(batch.features.final[rows]), settings)
        next_token_probs[rows] = probs.gather(1, batch.next_tokens[rows, None]).squeeze(1)
    return next_token_probs


@torch.no_grad()
def sampled_hits(
    drafter: Drafter, batch: Batch, states: Tensor, probs: Tensor, settings: GenerationSettings, uniforms: Tensor
) -> Tensor:
    """Return whether a chain of sampled drafts is accepted up to each [anchors, depth], given a number in [0, 1) each.

    A verification emits x with probability p(x), and emits it as an accepted draft with min(p(x), q(x)). So once x
    is written, it was a draft with probability min(1, q(x) / p(x)). `probs` has p(x), as `written_probs` gives it.
    """
    thresholds = uniforms.to(probs.device) * probs[batch.depth_rows]

    hits = torch.zeros_like(batch.valid)
    is_reached = torch.ones_like(batch.anchors, dtype=torch.bool)
    for depth_index in range(batch.depth):
        for anchors, logits, labels in _logit_chunks(drafter, batch, states, depth_index, is_reached):
            label_probs = draft_probs(logits, settings).gather(1, labels).squeeze(1)
            hits[anchors, depth_index] = thresholds[anchors, depth_index] < label_probs
        is_reached = hits[:, depth_index]
    return hits


class _LogitChunk(NamedTuple):
    anchors: Tensor  # [n] indices into the batch's anchors
    logits: Tensor  # [n, draft vocabulary]
    labels: Tensor  # [n, 1] draft ids


def _logit_chunks(
    drafter: Drafter, batch: Batch, states: Tensor, depth_index: int, is_reached: Tensor
) -> Iterator[_LogitChunk]:
    """Yield the logits of one depth, for the anchors that reach it and whose label the drafter could propose."""
    rows = batch.depth_rows[:, depth_index]
    labels = drafter.draft_ids(batch.next_tokens[rows])
    previous_tokens = batch.previous_tokens[:, depth_index]
    is_scored = is_reached & batch.valid[:, depth_index] & (labels >= 0)
    for anchors in is_scored.nonzero().squeeze(1).split(_chunk_rows(len(drafter.vocabulary))):
        logits = drafter.logits(states[anchors, depth_index], depth_index, previous_tokens[anchors])
        yield _LogitChunk(anchors, logits, labels[anchors, None])


def _chunk_rows(vocab_size: int) -> int:
    return max(1, CHUNK_LOGITS // vocab_size)


def _replies(anchor_rows: list[int], anchors: slice) -> list[slice]:
    """Split one document's anchors into its replies, which are runs of consecutive rows."""
    starts = []
    for index in range(anchors.start, anchors.stop):
        if index == anchors.start or anchor_rows[index] != anchor_rows[index - 1] + 1:
            starts.append(index)
    return [slice(start, stop) for start, stop in pairwise([*starts, anchors.stop])]
