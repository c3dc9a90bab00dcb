"""How far replies agree with what the baseline answered in its other repeats.

The baseline's own replies are held to the same tests. Its shares are the floor that half precision and sampling cause.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from drafthead.eval.bench.measurement import TimedReply, successful
from drafthead.eval.bench.metrics import FigureValues

# Lengths are in bytes of UTF-8, of which a token has about four in most scripts.
OPENING_BYTES = 16  # that must not diverge: past the first token, which the target writes before any draft
START_BYTES = 32  # that must look familiar
END_BYTES = 32  # that must not be stuck
LONGEST_STUCK_PERIOD = 8
NGRAM_BYTES = 4
MIN_FAMILIAR_SHARE = 1 / 4  # of the n-grams in a reply's start


class BaselineTexts:
    """The baseline's replies at one load, repeat by repeat, to compare any reply with.

    A reply of repeat N is never compared with the baseline's repeat N, or the baseline would always agree with itself.
    """

    def __init__(self, replies_by_repeat: Sequence[Sequence[TimedReply]], is_greedy: bool) -> None:
        self._is_greedy = is_greedy
        self._texts_by_repeat: list[dict[int, str]] = []  # each by the prompt's index
        self._ngrams_by_repeat: list[set[bytes]] = []
        self._num_repeats_with_ngram: Counter[bytes] = Counter()
        # For each prompt, the openings of its replies, and the repeats in which each of them occurred.
        self._openings: dict[int, dict[bytes, set[int]]] = defaultdict(lambda: defaultdict(set))
        for repeat_index, replies in enumerate(replies_by_repeat):
            self._add_repeat(repeat_index, successful(replies))

    def _add_repeat(self, repeat_index: int, replies: Sequence[TimedReply]) -> None:
        self._texts_by_repeat.append({reply.prompt: reply.text for reply in replies})
        ngrams = set()
        for text in {reply.text for reply in replies}:
            ngrams.update(_ngrams(_utf8(text)))
        self._ngrams_by_repeat.append(ngrams)
        self._num_repeats_with_ngram.update(ngrams)
        for reply in replies:
            self._openings[reply.prompt][_opening(reply)].add(repeat_index)

    def shares(self, replies: Sequence[TimedReply], repeat_index: int) -> FigureValues:
        """Return the shares of one repeat's replies that differ, diverge and are garbled."""
        answered = successful(replies)
        other_texts = self._texts_by_repeat[repeat_index - 1]  # the first repeat is compared with the last
        differs = [reply.text != other_texts[reply.prompt] for reply in answered if reply.prompt in other_texts]
        return {
            "different_replies": _share(differs) if self._is_greedy else None,
            "diverged_replies": _share([self._diverges(reply, repeat_index) for reply in answered]),
            "garbled_replies": _share([self._is_garbled(reply, repeat_index) for reply in answered]),
        }

    def share_of_worst_prompt(self, figure: str, replies_by_repeat: Sequence[Sequence[TimedReply]]) -> float:
        """Return how much the prompt with the most diverged, or garbled, replies adds to that figure."""
        is_broken = {"diverged_replies": self._diverges, "garbled_replies": self._is_garbled}[figure]
        broken_by_prompt: Counter[int] = Counter()
        num_answered = 0
        for repeat_index, replies in enumerate(replies_by_repeat):
            answered = successful(replies)
            num_answered += len(answered)
            broken_by_prompt.update(reply.prompt for reply in answered if is_broken(reply, repeat_index))
        return max(broken_by_prompt.values(), default=0) / num_answered

    def _diverges(self, reply: TimedReply, repeat_index: int) -> bool:
        """Return whether the baseline always opens its reply to this prompt in one way, and this reply in another."""
        openings = self._openings[reply.prompt]
        in_other_repeats = [opening for opening, repeats in openings.items() if repeats != {repeat_index}]
        return len(in_other_repeats) == 1 and _opening(reply) != in_other_repeats[0]

    def _is_garbled(self, reply: TimedReply, repeat_index: int) -> bool:
        """Return whether the reply ends stuck, or starts unlike any of the baseline's. Sampling hides neither."""
        if _ends_stuck(reply.text):
            return True
        in_same_repeat = self._ngrams_by_repeat[repeat_index]
        is_familiar = []
        for ngram in _ngrams(_utf8(reply.text)[:START_BYTES]):
            num_repeats_needed = 2 if ngram in in_same_repeat else 1
            is_familiar.append(self._num_repeats_with_ngram[ngram] >= num_repeats_needed)
        return fmean(is_familiar) < MIN_FAMILIAR_SHARE


def _ends_stuck(text: str) -> bool:
    """Return whether the end repeats a few bytes, as when a server's numbers overflow in the middle of a reply."""
    end = _utf8(text)[-END_BYTES:]
    if len(end) < END_BYTES:
        return False
    return any(end[period:] == end[:-period] for period in range(1, LONGEST_STUCK_PERIOD + 1))


def _opening(reply: TimedReply) -> bytes:
    return _utf8(reply.text)[:OPENING_BYTES]


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")  # JSON can carry half of a surrogate pair


def _ngrams(text: bytes) -> list[bytes]:
    """Return every run of NGRAM_BYTES bytes. A shorter text, even an empty one, is its own only run."""
    num_ngrams = max(len(text) - NGRAM_BYTES + 1, 1)
    return [text[start : start + NGRAM_BYTES] for start in range(num_ngrams)]


def _share(flags: Sequence[bool]) -> float | None:
    return fmean(flags) if flags else None
