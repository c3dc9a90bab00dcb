import pytest

from drafthead.eval.acceptance.loops import is_looping, is_numbered_loop


@pytest.mark.parametrize(
    ("reply", "looping"),
    [
        ([7] * 128, True),
        ([7] * 8, True),
        ([7] * 30 + [0], True),  # it ends its turn after the loop
        ([*range(100, 1500), *[1, 2, 3] * 9], True),  # it begins late
        ([*range(100, 120), *range(50), *range(50), *range(8)], True),  # a long passage, twice
        ([*range(100, 120), *range(50), *range(30)], False),  # only part of it again
        ([*range(100, 130), *[7] * 30, *range(40)], False),  # a run of zeros in the middle
        ([*range(100, 130), 7, 7, 7, 7, 7, 7, 0], False),  # a million at the end
        ([token for row in range(20) for token in (1, 2, 100 + row, 3)], False),  # the rows of a table
        ([7, 7, 7], False),
        ([7], False),
    ],
)
def test_a_reply_loops_if_its_end_repeats(reply, looping):
    assert is_looping(reply) == looping


@pytest.mark.parametrize(
    ("item", "looping"),
    [
        ("{n}. The Great Wall of China", True),
        ("**Step {n}:** Stir for 2 minutes.\n", True),
        ("{n}、请保持耐心。", True),
        ("{n}. Add {square} grams of flour", False),
        ("{n}", False),  # it was asked to count
        ("{n}.5", False),
        ("| {n} | yes | no |", False),
    ],
)
def test_a_list_loops_if_its_items_differ_only_in_their_numbers(item, looping):
    text = "Here you are:\n" + "\n".join(item.format(n=n, square=n * n) for n in range(1, 14))
    assert is_numbered_loop(text) == is_numbered_loop(text[:-7]) == looping
