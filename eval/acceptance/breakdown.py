"""Show where a drafter gains: group its rounds by task, style, turn and context length, and pick replies to quote."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypedDict, TypeVar

import numpy as np

from drafthead.data.chat.tokenization import Chat
from drafthead.eval.acceptance.replay import Rounds
from drafthead.eval.acceptance.statistics import Acceptance, pooled_acceptance_length, summarize
from drafthead.eval.references import Turn, text_pieces
from drafthead.eval.result import SampleReply

FIRST_BUCKET_SIZE = 128  # contexts are grouped as 0-127, 128-255, 256-511, ...
GroupKey = TypeVar("GroupKey", int, str)


class ReplyRounds(NamedTuple):
    """One reply of the target, with the number of drafts that were accepted in each of its rounds."""

    turn: Turn
    rounds: Rounds

    @property
    def round_starts(self) -> list[int]:
        """The number of reply tokens before each round, and lastly after them all. The prefill writes the first."""
        return list(accumulate((accepted + 1 for accepted in self.rounds), initial=1))


class Breakdown(TypedDict):
    """The fields of an `Evaluation` that say how acceptance varies."""

    by_task: dict[str, Acceptance]
    by_style: dict[str, Acceptance]
    by_turn: dict[str, Acceptance]
    by_context: dict[str, Acceptance]
    distribution: list[float]
    per_prompt: list[float | None]
    p5: float
    p50: float


def group_by_prompt(replies: Sequence[ReplyRounds]) -> list[Rounds]:
    """Return the rounds of each conversation. Its turns are joined, so that the bootstrap draws them together."""
    rounds_by_prompt: dict[int, Rounds] = defaultdict(list)
    for reply in replies:
        rounds_by_prompt[reply.turn.prompt_index].extend(reply.rounds)
    return list(rounds_by_prompt.values())


def breakdown(replies: Sequence[ReplyRounds], depth: int) -> Breakdown:
    """Return the acceptance of each group of replies, and its spread over rounds and over prompts."""
    per_prompt = [pooled_acceptance_length([rounds]) if rounds else None for rounds in group_by_prompt(replies)]
    lengths = [length for length in per_prompt if length is not None]
    p5, p50 = np.percentile(lengths or [1], [5, 50])
    return Breakdown(
        by_task=_score_groups(replies, depth, key=lambda turn: turn.task),
        by_style=_score_groups(replies, depth, key=lambda turn: turn.style),
        by_turn=_score_groups(replies, depth, key=lambda turn: turn.number),
        by_context=_score_by_context(replies, depth),
        distribution=_distribution(replies, depth),
        per_prompt=per_prompt,
        p5=p5,
        p50=p50,
    )


def pick_sample_replies(replies: Sequence[ReplyRounds], chat: Chat) -> list[SampleReply]:
    """Return the best, a typical and the worst reply, among those that are at least half the median length."""
    median_length = np.median([len(reply.turn.reply) for reply in replies])
    long_enough = [reply for reply in replies if 2 * len(reply.turn.reply) >= median_length]
    worst_first = sorted(long_enough, key=lambda reply: pooled_acceptance_length([reply.rounds]))
    # With fewer than three replies some indices coincide, and the later label wins.
    labels = {len(worst_first) - 1: "Best", 0: "Worst", len(worst_first) // 2: "Typical"}
    return [_sample_reply(worst_first[index], labels[index], chat) for index in sorted(labels, reverse=True)]


def _sample_reply(reply: ReplyRounds, label: str, chat: Chat) -> SampleReply:
    turn = reply.turn
    tokens_by_round = [turn.reply[start:end] for start, end in pairwise([0, *reply.round_starts])]
    return SampleReply(
        label=label,
        task=turn.task,
        question=turn.question,
        acceptance_length=pooled_acceptance_length([reply.rounds]),
        pieces=list(text_pieces(chat, tokens_by_round)),
    )


def _score_groups(replies: Sequence[ReplyRounds], depth: int, key: Callable[[Turn], GroupKey]) -> dict[str, Acceptance]:
    """Return the acceptance of the replies that share each value of `key`, in the order of those values."""
    groups: dict[GroupKey, list[ReplyRounds]] = defaultdict(list)
    for reply in replies:
        groups[key(reply.turn)].append(reply)
    return {str(value): summarize(group_by_prompt(groups[value]), depth) for value in sorted(groups)}


def _score_by_context(replies: Sequence[ReplyRounds], depth: int) -> dict[str, Acceptance]:
    """Return the acceptance by context length. Each round counts by its own context, so a reply may span buckets."""
    buckets: dict[tuple[int, int], list[ReplyRounds]] = defaultdict(list)
    for reply in replies:
        prompt_length = len(reply.turn.request.prompt)
        for num_written, accepted in zip(reply.round_starts, reply.rounds, strict=False):
            buckets[_context_bucket(prompt_length + num_written)].append(ReplyRounds(reply.turn, [accepted]))
    return {f"{low}-{high}": summarize(group_by_prompt(buckets[low, high]), depth) for low, high in sorted(buckets)}


def _context_bucket(context_length: int) -> tuple[int, int]:
    """Return the shortest and the longest context of the bucket that holds this one."""
    if context_length < FIRST_BUCKET_SIZE:
        return 0, FIRST_BUCKET_SIZE - 1
    power_of_two = 1 << (context_length.bit_length() - 1)
    return power_of_two, 2 * power_of_two - 1


def _distribution(replies: Sequence[ReplyRounds], depth: int) -> list[float]:
    """Return the share of rounds that accept 0, 1, ... `depth` drafts."""
    accepted = np.array([count for reply in replies for count in reply.rounds], dtype=int)
    num_rounds = np.bincount(accepted, minlength=depth + 1)
    shares: list[float] = (num_rounds / max(num_rounds.sum(), 1)).tolist()
    return shares
