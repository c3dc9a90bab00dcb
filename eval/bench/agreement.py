"""How far replies agree with what the baseline answered in its other repeats.

The baseline's own replies are held to the same tests. Its shares are the floor that half precision and sampling cause.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from drafthead.eval.bench.measurement import Reply
from drafthead.eval.bench.metrics import Values

# Lengths are in bytes of UTF-8, of which a token has about four in most scripts.
OPENING = 16  # past the first token, which the target writes before any draft
START = 32
END = 32
NGRAM = 4
LEAST_FAMILIAR = 1 / 4  # of the n-grams in a reply's start


class Reference:
    """The baseline's replies at one load, repeat by repeat."""

    def __init__(self, repeats: Sequence[Sequence[Reply]], greedy: bool) -> None:
        self._greedy = greedy
        self._texts: list[dict[int, str]] = []
        self._ngrams: list[set[bytes]] = []
        self._repeats_with_ngram: Counter[bytes] = Counter()
        self._repeats_with_opening: dict[int, dict[bytes, set[int]]] = defaultdict(lambda: defaultdict(set))
        for number, replies in enumerate(repeats):
            answered = [reply for reply in replies if not reply.error]
            self._texts.append({reply.prompt: reply.text for reply in answered})
            distinct = {reply.text for reply in answered}
            self._ngrams.append({ngram for text in distinct for ngram in _ngrams(_bytes(text))})
            self._repeats_with_ngram.update(self._ngrams[-1])
            for reply in answered:
                self._repeats_with_opening[reply.prompt][_bytes(reply.text)[:OPENING]].add(number)

    def shares(self, replies: Sequence[Reply], repeat: int) -> Values:
        """Return the shares of one repeat's replies that differ, diverge and are garbled."""
        answered = [reply for reply in replies if not reply.error]
        before = self._texts[repeat - 1]
        different = [reply.text != before[reply.prompt] for reply in answered if reply.prompt in before]
        return {
            "different_replies": _share(different) if self._greedy else None,
            "diverged_replies": _share([self._diverges(reply, repeat) for reply in answered]),
            "garbled_replies": _share([self._is_garbled(reply, repeat) for reply in answered]),
        }

    def share_of_worst_prompt(self, figure: str, repeats: Sequence[Sequence[Reply]]) -> float:
        """Return how much the prompt with the most diverged, or garbled, replies adds to that figure."""
        is_wrong = {"diverged_replies": self._diverges, "garbled_replies": self._is_garbled}[figure]
        answered = [(reply, number) for number, replies in enumerate(repeats) for reply in replies if not reply.error]
        wrong = Counter(reply.prompt for reply, number in answered if is_wrong(reply, number))
        return max(wrong.values(), default=0) / len(answered)

    def _diverges(self, reply: Reply, repeat: int) -> bool:
        """Return whether the baseline always opens its reply to this prompt in one way, and this reply in another."""
        openings = self._repeats_with_opening[reply.prompt]
        usual = [opening for opening, repeats in openings.items() if repeats != {repeat}]
        return len(usual) == 1 and _bytes(reply.text)[:OPENING] != usual[0]

    def _is_garbled(self, reply: Reply, repeat: int) -> bool:
        """Return whether the reply ends stuck, or starts unlike any of the baseline's. Sampling hides neither."""
        if _ends_stuck(reply.text):
            return True
        own = self._ngrams[repeat]
        start = _ngrams(_bytes(reply.text)[:START])
        familiar = [self._repeats_with_ngram[ngram] > (ngram in own) for ngram in start]
        return fmean(familiar) < LEAST_FAMILIAR


def _ends_stuck(text: str) -> bool:
    """Return whether the end repeats a few bytes, as when a server's numbers overflow in the middle of a reply."""
    end = _bytes(text)[-END:]
    return len(end) == END and any(end[period:] == end[:-period] for period in range(1, END // 4 + 1))


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")  # JSON can carry half of a surrogate pair


def _ngrams(text: bytes) -> list[bytes]:
    """Return every run of NGRAM bytes. A shorter text, even an empty one, is its own only run."""
    return [text[i : i + NGRAM] for i in range(max(len(text) - NGRAM + 1, 1))]


def _share(flags: Sequence[bool]) -> float | None:
    return fmean(flags) if flags else None
