"""One drafter on the target's replies: a table for each reply, from which its chains and trees are then walked.

Most drafters are unrolled once, and a shallower round is a slice of that. One whose depths interact is unrolled once
for each depth, as a round of that depth would run it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings
from drafthead.eval.acceptance.breakdown import ReplyRounds
from drafthead.eval.acceptance.replay import count_leading_hits, rank_table, sampled_hits, walk, written_probs
from drafthead.eval.decoding import ACCEPT_STREAM
from drafthead.eval.references import Turn
from drafthead.models.batch import Batch, Document, Features, pack
from drafthead.models.decoding.sampling import uniform_draws
from drafthead.models.decoding.tree import RANKS, Tree
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.embed_head import TargetEmbedHead


class Depths(NamedTuple):
    """The depths of the chains, and those of the trees, that are to be walked."""

    chains: Collection[int] = ()
    trees: Collection[int] = ()


@dataclass(frozen=True)
class RankTable:
    """How well a drafter predicts one reply from each of its anchors, by the depth of the round."""

    turn: Turn
    ranks: dict[int, list[list[int]]]  # for trees, [anchors, depth or more]: the written token's rank among the guesses
    leading_hits: dict[int, list[int]]  # for chains, [anchors]: the accepted drafts, greedy or sampled
    draftable: list[bool]  # whether each token of the reply lies in the draft vocabulary


@torch.no_grad()
def tabulate(
    target: TargetEmbedHead,
    drafter: Drafter,
    turn: Turn,
    features: Features,
    depths: Depths,
    sampling: GenerationSettings | None,
) -> RankTable:
    """Return the drafter's table of one reply. `sampling` is given if a chain's drafts are sampled."""
    reply_ids = drafter.draft_ids(torch.tensor(turn.reply, device=target.device))
    table = RankTable(turn, ranks={}, leading_hits={}, draftable=(reply_ids >= 0).tolist())
    document = Document.of_reply(turn.request.prompt, turn.reply)
    probs = None  # the target's, which all unrolls share
    for unroll_depth, (chain_depths, tree_depths) in _unrolls(drafter, depths).items():
        batch = pack([document], [features], unroll_depth, target.device)
        states = drafter.unroll(batch)
        if tree_depths or not sampling:
            ranks = rank_table(drafter, batch, states, num_ranks=RANKS if tree_depths else 1)
            table.ranks.update(dict.fromkeys(tree_depths, ranks.tolist()))
        if not chain_depths:
            continue
        if sampling:
            probs = written_probs(batch, target.teacher, sampling) if probs is None else probs
            hits = sampled_hits(drafter, batch, states, probs, sampling, _acceptance_draws(turn, batch))
        else:
            hits = ranks == 0
        table.leading_hits.update({depth: count_leading_hits(hits[:, :depth]) for depth in chain_depths})
    return table


def walk_chain(tables: Sequence[RankTable], depth: int) -> list[ReplyRounds]:
    """Return the rounds of each reply with a chain of this depth."""
    return [ReplyRounds(table.turn, walk(table.leading_hits[depth])) for table in tables]


def walk_tree(tables: Sequence[RankTable], tree: Tree) -> list[ReplyRounds]:
    """Return the rounds of each reply with this tree, whose drafts are always the likeliest ones."""
    return [ReplyRounds(table.turn, walk(list(map(tree.accepts, table.ranks[tree.depth])))) for table in tables]


def _unrolls(drafter: Drafter, depths: Depths) -> dict[int, Depths]:
    """Return the depths to unroll to, each with the chains and trees that are read from that unroll."""
    all_depths = {*depths.chains, *depths.trees}
    if all_depths and not drafter.config.depths_interact:
        return {max(all_depths): depths}
    return {
        depth: Depths(chains=[depth] if depth in depths.chains else [], trees=[depth] if depth in depths.trees else [])
        for depth in sorted(all_depths)
    }


def _acceptance_draws(turn: Turn, batch: Batch) -> Tensor:
    """Return a uniform number for each [anchors, depth]. A depth's numbers do not change with how many follow it."""
    draws = uniform_draws(turn.request.prompt, batch.valid.numel(), seed=0, stream=ACCEPT_STREAM)
    return draws.view(batch.depth, len(batch.anchors)).T
