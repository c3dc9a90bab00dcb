"""Fixtures that the tests of several engines' exports share."""

import pytest

from drafthead.configs.sections.target import TargetSettings
from drafthead.models.target.model import load_target
from support import tiny


@pytest.fixture(scope="session")
def bfloat16_target(tmp_path_factory):
    """An untrained target that is stored in bfloat16, with enough layers for the published taps."""
    folder = tiny.save(tiny.random_model(num_hidden_layers=8, dtype="bfloat16"), tmp_path_factory.mktemp("target"))
    return load_target(TargetSettings(model=str(folder), dtype="float32"))
