"""Fixtures for the tests of training."""

import pytest

from drafthead.train import job
from drafthead.train.warm_start import plan_run


@pytest.fixture
def train(recipe, target):
    """Return a function that trains the tiny recipe with overrides, on the target that all tests share."""

    def train_with(*overrides, force=False):
        return job.train(plan_run(recipe(*overrides), target), force)

    return train_with
