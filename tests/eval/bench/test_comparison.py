"""Which sides can be compared, and how their prompts are grouped."""

import pytest

from drafthead.errors import InputError
from support.bench_sides import judged, side


def test_splits_follow_the_baseline():
    slow_at_b = side(changes=lambda _, prompt: {"finished": 0.12, "tokens": 99} if prompt % 2 else {})
    (load,) = judged(side(), slow_at_b).loads
    assert {task: pairs["latency_p50"].change for task, pairs in load.by_task.items()} == pytest.approx(
        {"a": 0, "b": 1}
    )
    counts = {label: pairs["requests"].candidate for label, pairs in load.by_prompt_length.items()}
    assert counts == {"1-31": 12, "32-63": 18, "64-127": 18}
    assert list(load.by_reply_length) == ["1-31"]


def test_different_loads_are_not_compared():
    with pytest.raises(InputError, match="differ in concurrency"):
        judged(side(), side(loads=(2,)))
