"""Replies that are stuck in a loop. Any drafter guesses those, so they say nothing about real traffic."""

import re
from collections.abc import Hashable, Sequence

ENOUGH_REPEATED = 16  # tokens; half of a shorter reply is enough too
LEAST_REPEATED = 4
_ITEM_NUMBER = re.compile(r"^([ \t#*-]*(?:[^\W\d]+ )?)\d+(?=[.):](?!\d)|、)", re.MULTILINE)  # "3." or "**Step 3:"
_WORD_OR_MARK = re.compile(r"\w+|\S")


def is_looping(reply: Sequence[Hashable]) -> bool:
    """Say whether a reply ends by repeating, token for token, the passage that stands just before."""
    tokens = reply[:-1]  # the last one may be the end of the turn
    enough = max(LEAST_REPEATED, min(ENOUGH_REPEATED, len(tokens) // 2))
    periods = range(1, len(tokens) // 2 + 1)
    return any(_ends_in_repeats(tokens, period, count=max(period, enough)) for period in periods)


def is_numbered_loop(text: str) -> bool:
    """Say whether a reply ends in a list that would be a loop, if its items were not numbered."""
    unnumbered, items = _ITEM_NUMBER.subn(r"\g<1>0", text)
    return items > 1 and is_looping(_WORD_OR_MARK.findall(unnumbered))


def _ends_in_repeats(tokens: Sequence[Hashable], period: int, count: int) -> bool:
    """Say whether each of the last `count` tokens equals the one that stands `period` places before it."""
    if count + period > len(tokens):
        return False
    return all(tokens[-place] == tokens[-place - period] for place in range(1, count + 1))
