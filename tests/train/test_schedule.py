"""The learning rate and the share that is done, in a training as planned and in one that was made longer."""

import pytest

from drafthead.configs.sections.train import TrainSettings
from drafthead.train.schedule import Extension, Schedule

SETTINGS = TrainSettings(learning_rate=2, warmup=0.2)


def rates_of(schedule):
    return [schedule.learning_rate(step) for step in range(1, schedule.total_steps + 1)]


def test_the_rate_warms_up_then_falls_and_is_never_zero():
    rates = rates_of(Schedule(SETTINGS, 20))
    assert rates[:4] == pytest.approx([0.5, 1, 1.5, 2])
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert 0 < rates[-1] < 0.2
    assert rates_of(Schedule(TrainSettings(learning_rate=2, warmup=0), 1)) == [2]


def test_after_an_extension_the_rate_warms_up_to_that_of_a_training_planned_so_long():
    planned = rates_of(Schedule(SETTINGS, 40))
    extended = rates_of(Schedule(SETTINGS, 40, [Extension(20, 1.0)]))
    shares = [rate / planned_rate for rate, planned_rate in zip(extended[20:], planned[20:], strict=True)]
    assert shares == pytest.approx([0.25, 0.5, 0.75] + [1] * 17)


def test_an_extension_never_takes_back_how_far_the_training_has_come():
    assert Schedule(SETTINGS, 40).fraction_done(10) == 0.25
    finished = Schedule(SETTINGS, 100, [Extension(20, 1.0)])
    assert [finished.fraction_done(step) for step in (10, 20, 21, 100)] == [0.5, 1, 1, 1]
    stopped_halfway = Schedule(SETTINGS, 110, [Extension(10, 0.5)])
    assert [stopped_halfway.fraction_done(step) for step in (10, 60, 110)] == [0.5, 0.75, 1]
