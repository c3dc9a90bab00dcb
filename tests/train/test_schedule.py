import pytest
from hypothesis import given
from hypothesis import strategies as st

from drafthead.configs.sections.train import TrainSettings
from drafthead.train.sampler import deal, learning_rate, plan_steps

lengths = st.lists(st.integers(3, 60), min_size=1, max_size=30)


@given(lengths, st.integers(1, 100))
def test_each_epoch_trains_every_document_once_within_the_budget(lengths, budget):
    steps = plan_steps(lengths, TrainSettings(epochs=2, batch_tokens=budget))
    order = [index for step in steps for index in step]
    assert sorted(order[: len(lengths)]) == sorted(order[len(lengths) :]) == list(range(len(lengths)))
    assert all(len(step) == 1 or sum(lengths[index] for index in step) <= budget for step in steps)


@given(lengths, st.integers(1, 5), st.integers(1, 100))
def test_dealing_loses_nothing_and_gives_all_ranks_as_many_micro_batches(lengths, ranks, budget):
    dealt = deal(range(len(lengths)), lengths, ranks, budget)
    assert len(dealt) == ranks
    assert len(set(map(len, dealt))) == 1
    assert sorted(index for own in dealt for micro_batch in own for index in micro_batch) == list(range(len(lengths)))


def test_max_steps_replaces_epochs():
    counts = [len(plan_steps([5] * 4, TrainSettings(epochs=1, batch_tokens=5, max_steps=n))) for n in (2, 9, None)]
    assert counts == [2, 9, 4]


def test_the_rate_warms_up_then_falls_and_is_never_zero():
    rates = [learning_rate(step, 20, TrainSettings(learning_rate=2, warmup=0.2)) for step in range(1, 21)]
    assert rates[:4] == pytest.approx([0.5, 1, 1.5, 2])
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert 0 < rates[-1] < 0.2
    assert learning_rate(1, 1, TrainSettings(learning_rate=2, warmup=0)) == 2
