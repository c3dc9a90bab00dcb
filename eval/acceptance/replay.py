"""Acceptance without decoding: rank the tokens that the target wrote, then walk them as an engine would.

It is exact because lossless decoding emits the target's own text whatever the drafter; a depth only counts
when the earlier ones were right, so its inputs are the teacher-forced ones; and a drafter's state at an anchor
does not depend on where earlier rounds ended.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings
from drafthead.models.batch import Batch
from drafthead.models.decoding.sampling import draft_law, law
from drafthead.models.decoding.tree import RANKS
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.embed_head import Teacher

# The rank of a token outside the draft vocabulary, past the reply's end, or behind one that no tree holds.
NEVER = 2**30
CHUNK_LOGITS = 2**23

Rounds = list[int]  # the drafts accepted in each verification


@torch.no_grad()
def rank_table(drafter: Drafter, batch: Batch, states: Tensor | None = None) -> Tensor:
    """[anchors, depth]: how many draft tokens come before the written one. As in argmax, ties go to the first.

    `states` is the drafter's unroll of the batch, if that is at hand.
    """
    states = drafter.unroll(batch) if states is None else states
    ids = torch.arange(len(drafter.vocabulary), device=batch.anchors.device)
    ranks = torch.full_like(batch.labels, NEVER)
    for rows, level, logits, label in _draft_logits(drafter, batch, states, lambda level: ranks[:, level] < RANKS):
        own = logits.gather(1, label)
        # Negated, so that a logit that is not a number counts against the label.
        ranks[rows, level] = (~((logits < own) | ((logits == own) & (ids >= label)))).sum(1)
    return ranks


@torch.no_grad()
def sampled_hits(
    drafter: Drafter, batch: Batch, states: Tensor, teacher: Teacher, settings: GenerationSettings, coins: Tensor
) -> Tensor:
    """[anchors, depth]: whether a chain of sampled drafts is accepted this far, given a number in [0, 1) for each.

    A verification emits x with probability p(x), and emits it as an accepted draft with min(p(x), q(x)). So once x
    is written, it was a draft with probability min(1, q(x) / p(x)).
    """
    hits, written = torch.zeros_like(batch.valid), torch.zeros(len(batch.tokens), device=batch.tokens.device)
    for rows in batch.depth_rows[:, 0].split(max(1, CHUNK_LOGITS // len(teacher.weight))):
        p = law(teacher.logits(batch.features.final[rows]), settings)
        written[rows] = p.gather(1, batch.next_tokens[rows, None]).squeeze(1)
    thresholds = coins.to(written.device) * written[batch.depth_rows]
    for rows, level, logits, label in _draft_logits(drafter, batch, states, lambda level: hits[:, level]):
        hits[rows, level] = thresholds[rows, level] < draft_law(logits, settings).gather(1, label).squeeze(1)
    return hits


def _draft_logits(
    drafter: Drafter, batch: Batch, states: Tensor, alive: Callable[[int], Tensor]
) -> Iterator[tuple[Tensor, int, Tensor, Tensor]]:
    """Chunks of (anchors, level, logits, draft ids of the labels), for the anchors still `alive` after a level."""
    labels = drafter.draft_ids(batch.labels)
    for level in range(batch.depth):
        wanted = batch.valid[:, level] & (labels[:, level] >= 0) & (alive(level - 1) if level else True)
        for rows in wanted.nonzero().squeeze(1).split(max(1, CHUNK_LOGITS // len(drafter.vocabulary))):
            yield rows, level, drafter.logits(states[rows, level], level), labels[rows, level, None]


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
    """The rounds of a greedy chain in each document, all of its replies together."""
    leading_hits = (rank_table(drafter, batch) == 0).cumprod(dim=1).sum(dim=1).tolist()
    anchors = batch.anchor_rows
    documents = []
    for span in batch.spans:
        first, end = span.anchors.start, span.anchors.stop
        starts = [i for i in range(first, end) if i == first or anchors[i] != anchors[i - 1] + 1]
        documents.append([n for start, stop in pairwise([*starts, end]) for n in walk(leading_hits[start:stop])])
    return documents
