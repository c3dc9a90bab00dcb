"""Show where drafts are lost: sort the drafts that the target verified by the kind of token that it wrote there.

A chain is verified up to its first wrong draft. The drafts after that one were never judged, and are not counted.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from drafthead.eval.acceptance.breakdown import ReplyRounds
from drafthead.eval.acceptance.ngram import lookup_hits
from drafthead.eval.acceptance.rank_tables import RankTable, walk_chain
from drafthead.eval.result import Rejections, TokenKind


def count_rejections(
    tables: Sequence[RankTable], depth: int, trained_length: int | None
) -> dict[TokenKind, Rejections]:
    """Return how a chain of this depth fares on each kind of token that occurs.

    `trained_length` is the length of the longest sample that the drafter was trained on, if that is known.
    """
    verified: Counter[TokenKind] = Counter()
    rejected: Counter[TokenKind] = Counter()
    for table, reply in zip(tables, walk_chain(tables, depth), strict=True):
        kinds = _token_kinds(table, trained_length)
        for index, was_accepted in _verified_drafts(reply, depth):
            verified[kinds[index]] += 1
            rejected[kinds[index]] += not was_accepted
    occurring = [kind for kind in get_args(TokenKind) if verified[kind]]
    return {kind: Rejections(verified=verified[kind], rejected=rejected[kind]) for kind in occurring}


def _verified_drafts(reply: ReplyRounds, depth: int) -> Iterator[tuple[int, bool]]:
    """Yield the index in the reply of each verified draft, and whether the target accepted it."""
    last_index = len(reply.turn.reply) - 1  # that token counts as the target's own, whatever was drafted
    for start, num_accepted in zip(reply.round_starts, reply.rounds, strict=False):
        end = start + num_accepted
        for index in range(start, end):
            yield index, True
        if num_accepted < depth and end < last_index:
            yield end, False


def _token_kinds(table: RankTable, trained_length: int | None) -> list[TokenKind]:
    """Return the first kind that applies to each token of the reply."""
    prompt = table.turn.request.prompt
    is_copy = lookup_hits(prompt, table.turn.reply)
    kinds: list[TokenKind] = []
    for index, is_draftable in enumerate(table.draftable):
        if not is_draftable:
            kinds.append("outside_vocabulary")
        elif is_copy[index]:
            kinds.append("copy")
        elif trained_length and len(prompt) + index >= trained_length:
            kinds.append("long_context")
        else:
            kinds.append("other")
    return kinds
