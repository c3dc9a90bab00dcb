"""Overrides in the form in which a sweep's agent passes them."""

import pytest
import typer

from drafthead.cli.main import app
from drafthead.configs.loader import load_recipe

COMMANDS = typer.main.get_command(app).commands
RECIPE_COMMANDS = sorted(
    name for name, command in COMMANDS.items() if command.params[:1] and command.params[0].metavar == "RECIPE"
)


def parsed(command, *arguments):
    return COMMANDS[command].make_context(command, list(arguments)).params


@pytest.mark.parametrize("command", RECIPE_COMMANDS)
def test_every_recipe_command_takes_keys_beside_its_flags(command):
    given = parsed(command, "--train.epochs=7", "quickstart", "--json", "train.epochs=1", "--output=a=b")
    recipe = load_recipe(given["name"], given["overrides"])
    assert (recipe.train.epochs, recipe.output, given["as_json"]) == (7, "a=b", True)


def test_a_flag_with_a_value_stays_a_flag():
    given = parsed("plan", "quickstart", "--devices=8", "--reply-tokens", "9")
    assert (given["devices"], given["reply_tokens"]) == (8, 9)
    assert not given["overrides"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train.learning_rate", 1e-05),
        ("train.learning_rate", 0.0003),
        ("train.compile", True),
        ("train.compile", False),
        ("train.optimizer", None),
        ("drafter.init", None),
        ("drafter.taps", [1, 2, 3]),
        ("export.engines", ["sglang", "vllm"]),
        ("generation.template_args", {"enable_thinking": False, "style": None, "word": "None"}),
        ("tracking.wandb", "off"),
        ("tracking.project", "Nonesuch"),
    ],
)
def test_a_value_is_read_as_python_prints_it(key, value):
    given = parsed("train", "quickstart", f"--{key}={value}")
    assert load_recipe("quickstart", given["overrides"]).value(key) == value


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--train.learning-rate=1"], "Did you mean `train.learning_rate`?"),
        (["--lr=1"], "Did you mean `train.learning_rate`?"),
        (["--epochs=1"], "Did you mean `train.epochs`?"),
        (["--train.epochs", "2"], "`--train.epochs` has no value. Write it as one word"),
        (["--train.epochs=many"], "`train.epochs` cannot be 'many'"),
        (["--devcies=2"], "--devices"),
        (["--jsno"], "--json"),
    ],
)
def test_a_misspelt_key_or_flag_is_named_with_its_cure(cli, arguments, words):
    done = cli("plan", "quickstart", *arguments)
    assert done.code == 2
    assert words in done.err
