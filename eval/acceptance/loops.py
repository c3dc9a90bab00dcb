"""Detect replies that are stuck in a loop. Any drafter guesses those, so they say nothing about real traffic."""

import re
from collections.abc import Hashable, Sequence

# A loop repeats at least this many tokens. In a short reply half of it is enough, down to the second number.
REPEATED_TOKENS = 16
MIN_REPEATED_TOKENS = 4
_ITEM_NUMBER = re.compile(r"^([ \t#*-]*(?:[^\W\d]+ )?)\d+(?=[.):](?!\d)|、)", re.MULTILINE)  # "3." or "**Step 3:"
_WORD_OR_MARK = re.compile(r"\w+|\S")


def is_looping(reply: Sequence[Hashable]) -> bool:
    """Return whether a reply ends by repeating, token for token, the passage that stands just before."""
    tokens = reply[:-1]  # the last one may be the end of the turn
    half = len(tokens) // 2
    required = max(MIN_REPEATED_TOKENS, min(REPEATED_TOKENS, half))
    return any(_ends_in_repeats(tokens, period, count=max(period, required)) for period in range(1, half + 1))


def is_numbered_loop(text: str) -> bool:
    """Return whether a reply ends in a list that would be a loop if its items were not numbered."""
    same_numbers, num_items = _ITEM_NUMBER.subn(r"\g<1>0", text)
    return num_items > 1 and is_looping(_WORD_OR_MARK.findall(same_numbers))


def _ends_in_repeats(tokens: Sequence[Hashable], period: int, count: int) -> bool:
    """Return whether each of the last `count` tokens equals the one that stands `period` places before it."""
    if count + period > len(tokens):
        return False
    return all(tokens[-offset] == tokens[-offset - period] for offset in range(1, count + 1))
