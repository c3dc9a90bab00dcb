"""Where a drafter gains: the rounds of all replies, grouped and picked from."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from drafthead.data.chat.tokenization import Chat
from drafthead.eval.acceptance.replay import Rounds
from drafthead.eval.acceptance.statistics import Acceptance, length_of, summarize
from drafthead.eval.references import Turn, coloured
from drafthead.eval.result import SampleReply, TextPiece

SHORTEST_BUCKET = 128
Key = TypeVar("Key", int, str)


class Walked(NamedTuple):
    turn: Turn
    rounds: Rounds

    @property
    def starts(self) -> list[int]:
        """The tokens of the reply that stand before each round, and at its end."""
        return list(accumulate((accepted + 1 for accepted in self.rounds), initial=1))


def by_prompt(replies: Sequence[Walked]) -> list[Rounds]:
    """The turns of a conversation are resampled together."""
    found: dict[int, Rounds] = {}
    for turn, rounds in replies:
        found.setdefault(turn.conversation, []).extend(rounds)
    return list(found.values())


def breakdown(replies: Sequence[Walked], depth: int) -> dict[str, Any]:
    """These fields of an `Evaluation`."""

    def grouped(parts: Sequence[tuple[Key, Walked]], name: Callable[[Key], str] = str) -> dict[str, Acceptance]:
        groups: dict[Key, list[Walked]] = {}
        for key, part in parts:
            groups.setdefault(key, []).append(part)
        return {name(key): summarize(by_prompt(groups[key]), depth) for key in sorted(groups)}

    single_rounds = [
        (_bucket(len(reply.turn.request.prompt) + written), Walked(reply.turn, [accepted]))
        for reply in replies
        for written, accepted in zip(reply.starts, reply.rounds, strict=False)
    ]
    lengths = [length_of([rounds]) if rounds else None for rounds in by_prompt(replies)]
    pooled = np.array([accepted for reply in replies for accepted in reply.rounds], dtype=int)
    counts = np.bincount(pooled, minlength=depth + 1)
    p5, p50 = np.percentile([length for length in lengths if length] or [1], [5, 50])
    return {
        "by_task": grouped([(reply.turn.task, reply) for reply in replies]),
        "by_style": grouped([(reply.turn.style, reply) for reply in replies]),
        "by_turn": grouped([(reply.turn.number, reply) for reply in replies]),
        "by_context": grouped(single_rounds, lambda low: f"{low}-{max(2 * low, SHORTEST_BUCKET) - 1}"),
        "distribution": (counts / max(counts.sum(), 1)).tolist(),
        "per_prompt": lengths,
        "p5": p5,
        "p50": p50,
    }


def samples(replies: Sequence[Walked], chat: Chat) -> list[SampleReply]:
    """The best, the middle and the worst reply, among those that are not much shorter than is usual."""
    usual = np.median([len(reply.turn.reply) for reply in replies])
    ranked = sorted(
        (found for found in replies if 2 * len(found.turn.reply) >= usual), key=lambda found: length_of([found.rounds])
    )
    picks = {len(ranked) - 1: "Best", 0: "Worst", len(ranked) // 2: "Typical"}
    found = []
    for place in sorted(picks, reverse=True):
        turn, rounds = reply = ranked[place]
        pieces = coloured(chat, [turn.reply[start:end] for start, end in pairwise([0, *reply.starts])])
        found.append(
            SampleReply(
                picks[place], turn.task, turn.question, length_of([rounds]), [TextPiece(*piece) for piece in pieces]
            )
        )
    return found


def _bucket(context: int) -> int:
    return 0 if context < SHORTEST_BUCKET else 1 << (context.bit_length() - 1)
