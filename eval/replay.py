"""Acceptance without decoding: rank the tokens that the target wrote, then walk them as an engine would.

It is exact because lossless decoding emits the target's own text whatever the drafter; a depth only counts
when the earlier ones were right, so its inputs are the teacher-forced ones; and a drafter's state at an anchor
does not depend on where earlier rounds ended.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from drafthead.models.batch import Batch
from drafthead.models.drafter import Drafter

NEVER = 2**30  # the rank of a token outside the draft vocabulary, or past the end of the reply
CHUNK_LOGITS = 2**23

Rounds = list[int]  # the drafts accepted in each verification


@torch.no_grad()
def rank_table(drafter: Drafter, batch: Batch) -> Tensor:
    """[anchors, depth]: how many draft tokens come before the written one. As in argmax, ties go to the first."""
    states, labels = drafter.unroll(batch), drafter.draft_ids(batch.labels)
    ids = torch.arange(len(drafter.vocabulary), device=labels.device)
    ranks = torch.empty_like(labels)
    for rows in torch.arange(len(labels), device=labels.device).split(max(1, CHUNK_LOGITS // len(ids))):
        for level in range(batch.depth):
            logits, label = drafter.logits(states[rows, level], level), labels[rows, level, None]
            own = logits.gather(1, label.clamp(min=0))
            # Negated, so that a logit that is not a number counts against the label.
            ranks[rows, level] = (~((logits < own) | ((logits == own) & (ids >= label)))).sum(1)
    return ranks.where(batch.valid & (labels >= 0), NEVER)


def walk(leading_hits: Sequence[int]) -> Rounds:
    """The rounds of one reply, from the number of leading hits at each of its anchors.

    The reply's first token comes from the prefill and its last counts as the target's own, so each round
    emits its accepted drafts and one more.
    """
    rounds, anchor = [], 0
    while anchor < len(leading_hits):
        rounds.append(min(leading_hits[anchor], len(leading_hits) - anchor - 1))
        anchor += rounds[-1] + 1
    return rounds


def replay(drafter: Drafter, batch: Batch) -> list[Rounds]:
    """The rounds of each document, all of its replies together."""
    leading_hits = (rank_table(drafter, batch) == 0).cumprod(dim=1).sum(dim=1).tolist()
    anchors = batch.anchors.tolist()
    documents = []
    for span in batch.spans:
        first, end = span.anchors.start, span.anchors.stop
        starts = [i for i in range(first, end) if i == first or anchors[i] != anchors[i - 1] + 1]
        documents.append([n for start, stop in pairwise([*starts, end]) for n in walk(leading_hits[start:stop])])
    return documents
