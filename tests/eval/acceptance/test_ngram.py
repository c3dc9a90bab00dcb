from hypothesis import given
from hypothesis import strategies as st

from drafthead.eval.acceptance.ngram import lookup_rounds

TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=30)


def slow_lookup(text, depth):
    for size in (5, 4, 3, 2):
        for start in range(len(text) - size):
            if text[start : start + size] == text[-size:]:
                return text[start + size :][:depth]
    return []


@given(prompt=TOKENS, reply=TOKENS, depth=st.integers(1, 5))
def test_lookup_equals_decoding_with_a_search_in_every_round(prompt, reply, depth):
    whole = prompt + reply
    text = prompt + reply[:1]
    rounds = []
    drafted = 0
    while text != whole:
        drafts = slow_lookup(text, depth)
        before = len(text)
        for token in drafts:
            if token != whole[len(text)] or len(text) + 1 == len(whole):
                break
            text.append(token)
        rounds.append(len(text) - before)
        text.append(whole[len(text)])
        drafted += len(drafts)
    assert lookup_rounds(prompt, reply, depth) == (rounds, drafted)
