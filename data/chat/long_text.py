"""Tokenize a text of any length in little memory. A tokenizer takes about 200 bytes for each character it is given."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, islice

Encode = Callable[[str], list[int]]
PIECE = 100_000  # characters that are tokenized at once
CONTEXT = 64  # characters on either side of a cut that may bear on its tokens
TRIES = 16
# Tokenizers rarely join a word to the space behind it, or any text to a tag that follows.
_LIKELY_CUT = re.compile(r"(?<=\S)[\s<]")


def first_tokens(encode: Encode, text: str, count: int, start: int = 0) -> list[int]:
    """Return the first `count` tokens from `start` on, without tokenizing the rest of the text."""
    return list(islice(all_tokens(encode, text, start), count))


def all_tokens(encode: Encode, text: str, start: int = 0) -> Iterator[int]:
    """Yield the tokens from `start` on. That is the text's beginning, or a place that `last_cut` gave."""
    return chain.from_iterable(_pieces(encode, text, start))


def last_cut(encode: Encode, text: str, start: int, end: int) -> int | None:
    """Return a place behind `start`, and at most at `end`, that no token spans. It prefers a late one."""
    places = [match.start() for match in _LIKELY_CUT.finditer(text, start + 1, end + 1)]
    return next((place for place in reversed(places[-TRIES:]) if _is_cut(encode, text, place)), None)


def encode_between(encode: Encode, text: str, start: int, end: int) -> list[int]:
    """Return the tokens between two cuts. They are encoded in context, as a text alone may gain a leading space."""
    context = text[max(start - CONTEXT, 0) : start]
    known = encode(context) if context else []
    tokens = encode(context + text[start:end])
    return tokens[len(known) :] if tokens[: len(known)] == known else encode(text[start:end])


def _pieces(encode: Encode, text: str, start: int) -> Iterator[list[int]]:
    while len(text) - start > PIECE:
        end = start + PIECE
        anywhere = (place for place in range(end, end - TRIES, -1) if _is_cut(encode, text, place))
        end = last_cut(encode, text, end - PIECE // 2, end) or next(anywhere, end)
        yield encode_between(encode, text, start, end)
        start = end
    yield encode_between(encode, text, start, len(text))


def _is_cut(encode: Encode, text: str, place: int) -> bool:
    before = text[max(place - CONTEXT, 0) : place]
    known = encode(before)
    return encode(before + text[place : place + CONTEXT])[: len(known)] == known
