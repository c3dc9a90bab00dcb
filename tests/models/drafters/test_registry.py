"""Reading a stored config as the class of its method."""

import pytest
from pydantic import ValidationError

from drafthead.models.drafters.medusa import MedusaConfig
from drafthead.models.drafters.registry import parse_config

SIZES = {"depth": 3, "hidden_size": 8, "vocab_size": 20, "draft_vocab_size": 10}
# As the first release wrote it, with the fields of all methods.
STORED = {"method": "medusa", **SIZES, "layer": {}, "window": None, "blocks": 2, "language_model": {}}


def test_a_config_of_the_first_release_opens_as_its_methods_class():
    assert parse_config(STORED) == MedusaConfig(method="medusa", blocks=2, **SIZES)


@pytest.mark.parametrize("change", [{"window": 4}, {"switches": ["qk_norm"]}, {"method": ["medusa"]}, {"size": 1}])
def test_a_value_that_the_method_would_not_read_is_refused(change):
    with pytest.raises(ValidationError):
        parse_config(STORED | change)
