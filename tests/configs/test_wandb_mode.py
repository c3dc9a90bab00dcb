"""Whether W&B is used, by the recipe and by W&B's own settings."""

from pathlib import Path

import pytest

from drafthead.configs.wandb_mode import wandb_mode
from drafthead.errors import InputError
from support.mock_wandb import KEY


@pytest.mark.parametrize(
    ("choice", "own_mode", "is_logged_in", "expected"),
    [
        ("auto", None, False, None),
        ("auto", None, True, "online"),
        ("auto", "offline", False, "offline"),
        ("auto", "dryrun", True, "offline"),
        ("auto", "disabled", True, None),
        ("online", "offline", True, "offline"),
        ("online", "disabled", True, None),
        ("offline", "online", True, "offline"),
        ("offline", "disabled", False, "offline"),
        ("off", "online", True, None),
    ],
)
@pytest.mark.parametrize("is_in_file", [False, True])
def test_the_mode_follows_the_variable_or_wandbs_settings_file(
    no_login, monkeypatch, choice, own_mode, is_logged_in, expected, is_in_file
):
    if is_logged_in:
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_SILENT", "true")  # or W&B asks its server whom to greet
    if own_mode and is_in_file:  # as `wandb offline` and `wandb disabled` write it
        Path("wandb").mkdir()
        Path("wandb/settings").write_text(f"[default]\nmode = {own_mode}\n")
    elif own_mode:
        monkeypatch.setenv("WANDB_MODE", own_mode)
    assert wandb_mode(choice) == expected


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [("WANDB_MODE", "of", "mode should be 'online'"), ("WANDB_RUN_ID", "a/b", "Run ID cannot contain")],
)
def test_a_bad_variable_is_named(no_login, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=words):
        wandb_mode("auto")
