"""Hashes under which two spellings of one prompt are equal. A text of any length is hashed in little memory."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from hashlib import sha256

from drafthead.files import digest

PIECE = 2**17  # characters
# A piece ends before an ASCII character if it can, as normalisation never joins one to what precedes it.
_PIECES = re.compile(rf".{{1,{PIECE}}}[^\x00-\x7f]{{0,{PIECE}}}", re.DOTALL)
# Normalisation would turn 2³ into 23.
_RAISED, _LOWERED = re.compile("[\u00b2\u00b3\u00b9\u2070-\u207f]+"), re.compile("[\u2080-\u209c]+")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_MARK = "[,.;:?'\"\u3001\u3002]"
_BETWEEN_WORDS = re.compile(rf"(?<=\w){_MARK}+(?=[^\W\d])")
_NEEDLESS_SPACE = re.compile(r"(?<!\w) | (?!\w)")
_ENDINGS = ".?!\u3002"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_STAMPS = (
    r"(?=[\w:/+-]*\d)[\w:/+-]{8,}(?:\.\d[\w:+-]*)?",  # an id, or a date or a time in figures
    r"\d\d?:\d\d(?: ?[ap]m\b)?",  # 9:05 pm
    rf"{_WEEKDAY}(?:{_MONTH} \d\d?,?|\d\d? {_MONTH}) \d{{4}}",  # Monday, May 4, 2026
)
# A stamp begins neither inside a word nor among a number's decimals.
_STAMP = re.compile(rf"(?<![\w:/+-])(?<!\d\.)(?:{'|'.join(_STAMPS)})", re.ASCII | re.IGNORECASE)


def _cached_if_short(key_of: Callable[[str], int]) -> Callable[[str], int]:
    """Remember the latest keys, as system prompts and tools recur in every conversation. No long text is held."""
    cached = lru_cache(64)(key_of)

    @wraps(key_of)
    def key(text: str) -> int:
        return cached(text) if len(text) <= PIECE else key_of(text)

    return key


@_cached_if_short
def text_key(text: str) -> int:
    """Hash a text without its case, its spacing and the punctuation of prose. Operators and other symbols count."""
    hashed = sha256()
    for piece in _pieces(text):
        hashed.update(_normal_form(piece).encode(errors="replace"))
    return _as_key(hashed.hexdigest())


@_cached_if_short
def context_key(text: str) -> int:
    """Hash a text that the user did not write, without its dates, times and ids.

    Applications stamp these on each request. They would make every repeat of a question look like a new prompt.
    """
    return text_key(_STAMP.sub("0", text))


def word_key(text: str) -> int:
    """Hash the words of a text alone. Stored data holds these keys and is shuffled by them, so they cannot change."""
    hashed, has_words, in_word = sha256(b'["'), False, False
    for piece in _pieces(text):
        spaced = re.sub(r"\W+", " ", _folded(piece))
        if words := spaced.strip():
            gap = " " if has_words and (spaced[0] == " " or not in_word) else ""
            hashed.update(json.dumps(gap + words)[1:-1].replace(" ", '", "').encode())
            has_words = True
        in_word = not spaced.endswith(" ")
    hashed.update(b'"]')
    # The bytes that were hashed are the JSON of a list of the words.
    return _as_key(hashed.hexdigest() if has_words else digest(text))


def _normal_form(text: str) -> str:
    text = _LOWERED.sub(r"_\g<0>", _RAISED.sub(r"^\g<0>", text))
    text = " ".join(_folded(text).translate(_QUOTES).split())
    text = _BETWEEN_WORDS.sub(" ", _NEEDLESS_SPACE.sub("", text))
    sentence = text.rstrip(_ENDINGS)
    is_factorial = text[len(sentence) :].startswith("!") and (sentence[-1:].isdigit() or sentence.endswith(")"))
    return (sentence + "!" if is_factorial else sentence) or text


def _pieces(text: str) -> Iterator[str]:
    return (match[0] for match in _PIECES.finditer(text))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _as_key(hexadecimal: str) -> int:
    return int(hexadecimal[:16], 16) >> 1  # fits a signed 64-bit tensor
