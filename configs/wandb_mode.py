"""Whether Weights & Biases is used, and how: by `tracking.wandb`, W&B's own settings and the user's login.

Nothing here prompts. Without a login, W&B's service is not started either. W&B is slow to import, so that is done late.
"""

import os
import sys
from typing import TYPE_CHECKING, Literal

from pydantic import ValidationError

from drafthead.configs.sections.train import WandbChoice
from drafthead.errors import InputError, first_line

if TYPE_CHECKING:
    import wandb

WandbMode = Literal["online", "offline"]


def wandb_mode(choice: WandbChoice) -> WandbMode | None:
    """Return the mode that `tracking.wandb` means here, or None for no W&B.

    No choice goes online once W&B itself has been set to be offline or disabled.
    """
    if choice == "off" or os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes", "on"):
        return None
    if choice != "offline" and os.environ.get("WANDB_MODE") == "disabled" and not callers_run():
        return None
    own_mode = wandb_settings().mode
    if choice == "offline":
        return "offline"
    if run := callers_run():
        own_mode = run.settings.mode
    if own_mode == "disabled":
        return None
    if own_mode in ("offline", "dryrun"):
        return "offline"
    if run or _is_logged_in():
        return "online"
    if choice == "online":
        raise InputError("Logging to W&B online needs a login", "Run `wandb login`, or choose `offline`.")
    return None


def require_online(purpose: str, other_cure: str) -> None:
    """Refuse to go on unless W&B's server may be asked. `purpose` says what it is needed for."""
    mode = wandb_mode("auto")
    if mode == "online":
        return
    if mode == "offline" or wandb_settings().mode == "disabled":
        cause = f"{purpose} needs W&B online, and WANDB_MODE or W&B's settings forbid that"
        raise InputError(cause, f"Set WANDB_MODE=online, or {other_cure}.")
    raise InputError(f"{purpose} needs a W&B login", f"Run `wandb login`, or {other_cure}.")


def is_run_chosen() -> bool:
    """Return whether everything is to be logged to one run, which the user has opened or named."""
    return bool(callers_run() or os.environ.get("WANDB_RUN_ID"))


def callers_run() -> "wandb.Run | None":
    """Return the run that the calling program has opened, if it has one."""
    run: wandb.Run | None = getattr(sys.modules.get("wandb"), "run", None)  # a program that has one has imported W&B
    return run


def wandb_settings() -> "wandb.Settings":
    """Return what W&B has read from its environment variables and settings files."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # otherwise even offline runs send error reports
    import wandb
    from wandb.sdk import wandb_setup

    try:
        return wandb_setup.singleton().settings  # `wandb.setup()` has the same, but starts the service
    except ValidationError as error:  # its own message quotes the value, which may be a key
        problem = error.errors()[0]
        cause = " ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Input ")])
    except wandb.Error as error:
        cause = first_line(error)
    raise InputError(f"A setting of W&B is unusable: {cause}", "Correct its WANDB_ variable, or unset that.")


def _is_logged_in() -> bool:
    import wandb

    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise InputError(
            f"The Weights & Biases login is unusable: {first_line(error)}",
            "Run `wandb login --relogin`, or set WANDB_MODE=disabled.",
        ) from None
