"""One drafter on the target's replies: a table for each, from which any chain or tree is then walked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from drafthead.configs.sections.target import GenerationSettings
from drafthead.eval.acceptance.breakdown import Walked
from drafthead.eval.acceptance.replay import rank_table, sampled_hits, walk
from drafthead.eval.decoding import TEST_STREAM
from drafthead.eval.references import Turn
from drafthead.models.batch import Document, Features, pack
from drafthead.models.decoding.sampling import draws
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.model import Target


@dataclass(frozen=True)
class Table:
    turn: Turn
    ranks: list[list[int]]  # [anchors, depth]
    leading_hits: list[int]  # of the deepest chain, greedy or sampled
    covered: int  # tokens of the reply that lie in the draft vocabulary


@torch.no_grad()
def tabulate(
    target: Target, drafter: Drafter, turn: Turn, features: Features, depth: int, sampling: GenerationSettings | None
) -> Table:
    """`sampling` is given if a chain's drafts are sampled."""
    covered = int((drafter.draft_ids(torch.tensor(turn.reply, device=target.device)) >= 0).sum())
    batch = pack([Document.of_reply(turn.request.prompt, turn.reply)], [features], depth, target.device)
    states = drafter.unroll(batch)
    ranks = rank_table(drafter, batch, states)
    hits = ranks == 0
    if sampling:
        # Drawn depth by depth, so that a depth's figure does not change with how many are scored.
        coins = draws(turn.request.prompt, ranks.numel(), 0, TEST_STREAM).view(depth, len(ranks)).T
        hits = sampled_hits(drafter, batch, states, target.teacher, sampling, coins)
    return Table(turn, ranks.tolist(), hits.cumprod(dim=1).sum(dim=1).tolist(), covered)


def walk_chain(tables: Sequence[Table], depth: int) -> list[Walked]:
    return [Walked(table.turn, walk([min(hits, depth) for hits in table.leading_hits])) for table in tables]


def walk_tree(tables: Sequence[Table], tree: Tree) -> list[Walked]:
    """A tree's drafts are always the likeliest ones."""
    return [Walked(table.turn, walk([tree.accepts(ranks) for ranks in table.ranks])) for table in tables]
