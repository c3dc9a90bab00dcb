"""A method's own recipe keys, and registering a method from outside."""

import pytest

from drafthead.configs.loader import load_recipe, save_recipe
from drafthead.configs.methods import METHODS, register_method
from drafthead.errors import InputError
from support.toy_method import NAME, SPEC, toy_method

TOY = f"drafter.method={NAME}"


def load(*overrides):
    return load_recipe("quickstart", ["export.engines=[]", *overrides])


def test_a_method_is_known_only_while_it_is_registered():
    with toy_method():
        assert load(TOY).drafter.spec is SPEC
    with pytest.raises(InputError, match=r"It must be 'eagle3', 'eagle', 'medusa', .* or 'draft_model'"):
        load(TOY)


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="medusa"):
        register_method(METHODS["medusa"])


def test_a_methods_own_key_has_its_default_and_outlasts_saving(tmp_path):
    with toy_method():
        assert load(TOY).with_method_defaults().drafter.model_dump()["anchors"] == 6
        save_recipe(load(TOY, "drafter.anchors=9"), tmp_path / "recipe.yaml")
        assert load_recipe(tmp_path / "recipe.yaml").drafter.method_settings.anchors == 9


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([TOY, "drafter.anchors=0"], "`drafter.anchors` cannot be 0"),
        ([TOY, "drafter.anchor=3"], "(?s)unknown key `drafter.anchor`.*`drafter.anchors`"),
        (
            ["drafter.method=medusa", "drafter.anchors=3"],
            f"(?s)medusa takes no drafter.anchors.*to dspark or .* {NAME}",
        ),
        ([TOY, "drafter.norms=[fc_norm]"], f"(?s){NAME} takes no drafter.norms.*to eagle3"),
        ([TOY, "train.unroll_depth=2"], f"(?s){NAME} takes no train.unroll_depth.*to eagle3 or eagle"),
    ],
)
def test_a_key_is_checked_by_the_method_that_has_it(overrides, message):
    with toy_method(), pytest.raises(InputError, match=message):
        load(*overrides)


def test_a_new_method_changes_no_setting_of_the_others():
    """A run resumes only with the settings that it began with, which for the first release include `norms`."""
    expected = load("drafter.method=medusa").with_method_defaults().drafter.model_dump()
    assert expected["norms"] == []
    with toy_method():
        recipe = load("drafter.method=medusa", "drafter.anchors=6")  # as a saved recipe of the toy method has it
        assert recipe.with_method_defaults().drafter.model_dump() == expected
