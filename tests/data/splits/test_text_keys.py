"""Which spellings of a prompt count as the same."""

import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafthead.data.chat.conversation import Conversation
from drafthead.files import digest


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("17 + 3", "17 * 3"),
        ("is a < b", "is a > b"),
        ("a != b", "a = b"),
        ("What is 5!", "What is 5?"),
        ("round 1.5", "round 1,5"),
        ("square -4", "square 4"),
        ("(1 + 2) * 3", "1 + (2 * 3)"),
        ("2\u00b3", "23"),
        ("Explain C++", "Explain C#"),
        ("f'(x)", "f(x)"),
        ("a[1:]", "a[:1]"),
        ("5 $", "5 \u20ac"),
        ("I feel \U0001f600", "I feel \U0001f622"),
        ("\u0915\u093f", "\u0915\u0940"),
    ],
)
def test_symbols_tell_prompts_apart(first, second):
    assert Conversation.of_prompt(first).key != Conversation.of_prompt(second).key


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("What is 17 + 3.", " what  is\n17+3"),
        ("Hello, world!", "hello world"),
        ("f(a, b) ?", "F( a,b )"),
        ("What\u2019s \uff11+1\uff1f", "what's 1 + 1"),
    ],
)
def test_case_spacing_and_the_punctuation_of_prose_do_not(first, second):
    assert Conversation.of_prompt(first).key == Conversation.of_prompt(second).key


def whole_word_key(text):
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
    return int(digest(words or text), 16) >> 1


@pytest.mark.slow
@given(st.text(st.sampled_from("ab ,\u00e9\u0301\u4f60\ufb01\U0001d400")) | st.text(), st.integers(0, 8))
def test_the_stored_key_of_a_text_in_pieces_is_that_of_the_whole(text, shift):
    for whole in (text, " " * (2**17 - shift) + text):
        assert Conversation.of_prompt(whole).prompt_keys == [whole_word_key(whole)]
