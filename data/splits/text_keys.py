"""Hash texts so that two spellings of one prompt are equal. A text of any length is hashed in little memory."""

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
_SUPERSCRIPTS = re.compile("[\u00b2\u00b3\u00b9\u2070-\u207f]+")
_SUBSCRIPTS = re.compile("[\u2080-\u209c]+")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_PUNCTUATION = "[,.;:?'\"\u3001\u3002]"
_PUNCTUATION_BETWEEN_WORDS = re.compile(rf"(?<=\w){_PUNCTUATION}+(?=[^\W\d])")
_NEEDLESS_SPACE = re.compile(r"(?<!\w) | (?!\w)")
_SENTENCE_ENDS = ".?!\u3002"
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
    hasher = sha256()
    for piece in _pieces(text):
        hasher.update(_normal_form(piece).encode(errors="replace"))
    return _as_key(hasher.hexdigest())


@_cached_if_short
def context_key(text: str) -> int:
    """Hash a text that the user did not write, without its dates, times and ids.

    Applications stamp these on each request. They would make every repeat of a question look like a new prompt.
    """
    return text_key(_STAMP.sub("0", text))


def word_key(text: str) -> int:
    """Hash the words of a text alone. Stored data holds these keys and is shuffled by them, so they cannot change.

    The key is the `digest` of the list of its words, or of the text if it has none. The list's JSON is hashed piece
    by piece, without building the list.
    """
    hasher = sha256(b'["')
    has_words = False
    previous_ended_in_word = False
    for piece in _pieces(text):
        spaced = re.sub(r"\W+", " ", _folded(piece))
        if words := spaced.strip():
            continues_word = previous_ended_in_word and not spaced.startswith(" ")
            if has_words and not continues_word:
                words = " " + words
            escaped = json.dumps(words)[1:-1]
            hasher.update(escaped.replace(" ", '", "').encode())
            has_words = True
        previous_ended_in_word = not spaced.endswith(" ")
    hasher.update(b'"]')
    return _as_key(hasher.hexdigest() if has_words else digest(text))


def _normal_form(text: str) -> str:
    text = _SUPERSCRIPTS.sub(r"^\g<0>", text)
    text = _SUBSCRIPTS.sub(r"_\g<0>", text)
    text = _folded(text).translate(_STRAIGHT_QUOTES)
    text = " ".join(text.split())
    text = _NEEDLESS_SPACE.sub("", text)
    text = _PUNCTUATION_BETWEEN_WORDS.sub(" ", text)
    return _without_final_punctuation(text)


def _without_final_punctuation(text: str) -> str:
    """Strip what ends a sentence, but not the "!" of a factorial, nor a text that is nothing else."""
    sentence = text.rstrip(_SENTENCE_ENDS)
    if not sentence:
        return text
    ends_in_operand = sentence[-1].isdigit() or sentence[-1] == ")"
    is_factorial = ends_in_operand and text.startswith("!", len(sentence))
    return sentence + "!" if is_factorial else sentence


def _pieces(text: str) -> Iterator[str]:
    return (match[0] for match in _PIECES.finditer(text))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _as_key(hexadecimal: str) -> int:
    return int(hexadecimal[:16], 16) >> 1  # fits a signed 64-bit tensor
