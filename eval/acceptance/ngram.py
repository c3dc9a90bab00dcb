"""N-gram prompt lookup, the baseline that needs no training.

It follows the default engine's rule: find the longest ending of the text that has occurred before, and draft what
followed its first occurrence.
"""

from collections.abc import Sequence
from typing import NamedTuple

from drafthead.configs.engines.registry import NGRAM_RULE
from drafthead.eval.acceptance.replay import Rounds

Tokens = tuple[int, ...]


class NgramRounds(NamedTuple):
    """What n-gram lookup does on one reply."""

    rounds: Rounds
    num_drafted: int  # in all rounds together; a round with no match drafts nothing


def lookup_rounds(prompt: Sequence[int], reply: Sequence[int], depth: int) -> NgramRounds:
    """Return the rounds in which n-gram lookup would decode this reply, with up to `depth` drafts in each."""
    text = (*prompt, *reply)
    first_end = _index_ngrams(text)
    rounds = []
    num_drafted = 0
    length = len(prompt) + 1  # of the text so far; the prefill writes one token
    while length < len(text):
        drafts = _draft(text, length, first_end, depth)
        # The reply's last token counts as the target's own.
        accepted = _common_prefix_length(drafts, text[length:-1])
        rounds.append(accepted)
        num_drafted += len(drafts)
        length += accepted + 1
    return NgramRounds(rounds, num_drafted)


def lookup_hits(prompt: Sequence[int], reply: Sequence[int]) -> list[bool]:
    """Return for each token of the reply whether the lookup would draft it from the text before it."""
    text = (*prompt, *reply)
    first_end = _index_ngrams(text)
    return [_draft(text, length, first_end, depth=1) == (text[length],) for length in range(len(prompt), len(text))]


def _index_ngrams(text: Tokens) -> dict[Tokens, int]:
    """Return, for each n-gram of the text, the position just after its first occurrence."""
    first_end: dict[Tokens, int] = {}
    for size in range(NGRAM_RULE.shortest, NGRAM_RULE.longest + 1):
        for end in range(size, len(text)):
            first_end.setdefault(text[end - size : end], end)
    return first_end


def _draft(text: Tokens, length: int, first_end: dict[Tokens, int], depth: int) -> Tokens:
    """Return the drafts that follow the first `length` tokens of the text, taken from those tokens alone."""
    for size in range(min(NGRAM_RULE.longest, length), NGRAM_RULE.shortest - 1, -1):
        start = first_end[text[length - size : length]]
        if start < length:  # or else the ending itself is the first occurrence
            return text[start : min(start + depth, length)]
    return ()


def _common_prefix_length(first: Tokens, second: Tokens) -> int:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length
