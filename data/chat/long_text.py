"""Tokenize a text of any length in little memory. A tokenizer takes about 200 bytes for each character it is given.

The text is encoded in pieces, which end at cuts. A cut is a position in the text that no token spans.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

Encode = Callable[[str], list[int]]
PIECE = 100_000  # characters that are tokenized at once
CONTEXT = 64  # characters on either side of a cut that may bear on its tokens
MAX_TRIES = 16  # positions that are tested in one search for a cut
# Tokenizers rarely join a word to the space behind it, or any text to a tag that follows.
_LIKELY_CUT = re.compile(r"(?<=\S)[\s<]")


def first_tokens(encode: Encode, text: str, count: int, start: int = 0) -> list[int]:
    """Return the first `count` tokens from `start` on, without tokenizing the rest of the text."""
    return list(islice(all_tokens(encode, text, start), count))


def all_tokens(encode: Encode, text: str, start: int = 0) -> Iterator[int]:
    """Yield the tokens from `start` on, which is the text's beginning or a cut that `last_cut` gave."""
    return chain.from_iterable(_encode_pieces(encode, text, start))


def last_cut(encode: Encode, text: str, start: int, end: int) -> int | None:
    """Return a late cut after `start` and at most at `end`, or None if none is found."""
    positions = [match.start() for match in _LIKELY_CUT.finditer(text, start + 1, end + 1)]
    return _first_cut_among(encode, text, reversed(positions[-MAX_TRIES:]))


def _encode_pieces(encode: Encode, text: str, start: int) -> Iterator[list[int]]:
    while len(text) - start > PIECE:
        end = _piece_end(encode, text, latest=start + PIECE)
        yield _encode_between(encode, text, start, end)
        start = end
    yield _encode_between(encode, text, start, len(text))


def _piece_end(encode: Encode, text: str, latest: int) -> int:
    """Return a likely cut, or else any cut just before `latest`, or else `latest` itself."""
    cut = last_cut(encode, text, latest - PIECE // 2, latest)
    if cut is None:
        cut = _first_cut_among(encode, text, range(latest, latest - MAX_TRIES, -1))
    return latest if cut is None else cut


def _encode_between(encode: Encode, text: str, start: int, end: int) -> list[int]:
    """Return the tokens between two cuts. They are encoded in context, as a text alone may gain a leading space."""
    context = text[max(start - CONTEXT, 0) : start]
    context_tokens = encode(context) if context else []
    tokens = encode(context + text[start:end])
    if tokens[: len(context_tokens)] == context_tokens:
        return tokens[len(context_tokens) :]
    return encode(text[start:end])


def _first_cut_among(encode: Encode, text: str, positions: Iterable[int]) -> int | None:
    for position in positions:
        before = text[max(position - CONTEXT, 0) : position]
        tokens_before = encode(before)
        tokens_across = encode(before + text[position : position + CONTEXT])
        if tokens_across[: len(tokens_before)] == tokens_before:
            return position
    return None
