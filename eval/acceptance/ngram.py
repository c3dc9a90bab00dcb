"""N-gram prompt lookup by vLLM's rule: draft what followed when the text's longest repeated ending first occurred."""

from collections.abc import Sequence

from drafthead.eval.acceptance.replay import Rounds

SHORTEST, LONGEST = 2, 5  # vLLM's prompt_lookup_min and prompt_lookup_max


def lookup_rounds(prompt: Sequence[int], reply: Sequence[int], depth: int) -> tuple[Rounds, int]:
    """The rounds of a reply, and how many tokens they draft: with no match, there is none to verify."""
    text, rounds, drafted = (*prompt, *reply), [], 0
    first_ends: dict[tuple[int, ...], int] = {}
    for size in range(SHORTEST, LONGEST + 1):
        for end in range(size, len(text)):
            first_ends.setdefault(text[end - size : end], end)
    known = len(prompt) + 1
    while known < len(text):
        ends = (first_ends[text[known - size : known]] for size in range(min(LONGEST, known), SHORTEST - 1, -1))
        start = next((end for end in ends if end < known), known)
        drafts, coming = text[start : min(start + depth, known)], text[known:-1]
        accepted = 0
        while accepted < min(len(drafts), len(coming)) and drafts[accepted] == coming[accepted]:
            accepted += 1
        rounds.append(accepted)
        known, drafted = known + accepted + 1, drafted + len(drafts)
    return rounds, drafted
