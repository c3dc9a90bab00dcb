"""What `eval`, `bench` and `export` send to Weights & Biases. Each result gets a run of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from drafthead.configs.loader import is_saved_recipe, read_recipe
from drafthead.configs.sections.train import TrackingSettings, WandbChoice
from drafthead.configs.wandb_mode import wandb_mode
from drafthead.errors import InputError
from drafthead.progress import Progress
from drafthead.run_dir import RunFolder
from drafthead.train.wandb_run import RunDefaults, WandbRun

Result = TypeVar("Result")


@dataclass(frozen=True)
class Reporter:
    """Where one result of a command is logged."""

    settings: TrackingSettings
    defaults: RunDefaults

    @staticmethod
    def of(settings: TrackingSettings, defaults: RunDefaults, choice: WandbChoice | None) -> "Reporter":
        """Return the reporter for a recipe's settings and the flag --wandb, which is refused if it cannot be met."""
        if choice:
            wandb_mode(choice)
        elif settings.wandb == "online":
            choice = "auto"  # that was asked of a training, perhaps on another machine
        return Reporter(settings.changed(wandb=choice or settings.wandb), defaults)

    @staticmethod
    def for_drafter(place: str, command: str, choice: WandbChoice | None) -> "Reporter":
        """Return the reporter for a command on this drafter. It follows the `tracking` keys of the drafter's run.

        A drafter that a run has set aside follows them too, or it would be logged though they forbid that.
        """
        run = RunFolder.containing(Path(place))
        defaults = RunDefaults(job_type=command, name=f"{command}-{run.root.resolve().name}")
        outer_runs = (RunFolder(folder) for folder in run.root.resolve().parents)
        run = next((outer for outer in outer_runs if run.root.resolve().is_relative_to(outer.replaced)), run)
        if not is_saved_recipe(run.recipe):
            return Reporter.of(TrackingSettings(), defaults, choice)
        return Reporter.of(read_recipe(run.recipe).tracking, defaults._replace(folder=run.root), choice)

    def send(self, log: Callable[[WandbRun], Result]) -> Result | None:
        """Have `log` write to a W&B run, and return its result. Return None if W&B is not in use."""
        mode = wandb_mode(self.settings.wandb)
        if mode is None:
            return None
        with WandbRun(self.settings, mode, self.defaults) as run:
            return log(run)

    def try_to_send(self, log: Callable[[WandbRun], None], progress: Progress) -> None:
        """Send a result, and only note a failure of W&B, because the command's exit code is a verdict."""
        try:
            self.send(log)
        except InputError as error:
            progress.note(f"The result was not logged. {error}")
