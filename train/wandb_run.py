"""One run in Weights & Biases: the one that the caller has open, or else one that is started and finished here."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from drafthead.configs.sections.train import TrackingSettings
from drafthead.configs.wandb_mode import WandbMode, callers_run, wandb_settings
from drafthead.errors import InputError, first_line

if TYPE_CHECKING:
    import wandb

Row = dict[str, object]
Table = list[Row]

DEFAULT_PROJECT = "drafthead"
CONFIG_KEY = "drafthead"  # under which our settings stand in a run that has the caller's own
# Left to itself, W&B collects the console, the command line, paths, the host's and user's names, git's state and code.
PRIVACY_SETTINGS = {
    "console": "off",
    "host": "withheld",
    "x_label": "withheld",
    "username": "",
    "docker": "",
    "program": "drafthead",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
STAGING_VARIABLE = "WANDB_DATA_DIR"
NEUTRAL_FOLDER = "/var/tmp"  # its path names nobody, and it outlives a restart


class RunDefaults(NamedTuple):
    """What a run is started with, wherever neither the recipe nor W&B's own settings say otherwise."""

    job_type: str | None
    name: str | None = None
    folder: Path | None = None  # in which W&B makes its `wandb` folder
    id: str | None = None  # a run that has it already is continued
    project: str | None = None
    entity: str | None = None


class WandbRun:
    """A run to log to. Leaving its `with` block finishes it, unless it is the caller's."""

    def __init__(self, settings: TrackingSettings, mode: WandbMode, defaults: RunDefaults) -> None:
        run = callers_run()
        if run and mode == "offline" and not run.offline:
            run = None  # it would send what the recipe keeps offline
        self.is_callers = run is not None
        self.is_online = mode == "online"
        with explaining_wandb_errors("Weights & Biases did not start"):
            self.run = run or _start(settings, mode, defaults)
        self._defined_keys: set[str] = set()
        self._uploads: list[wandb.Artifact] = []
        self._staging_folder: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        has_failed = True
        try:
            if error_type is None:
                self.wait_for_uploads()
                has_failed = False
        finally:
            if not self.is_callers:
                self.run.finish(exit_code=int(has_failed))
            # An offline run needs the folder until it is synced, and the caller's may still be uploading.
            if self._staging_folder and self.is_online and not (self.is_callers and has_failed):
                shutil.rmtree(self._staging_folder, ignore_errors=True)

    def set_config(self, config: Mapping[str, Any]) -> None:
        """Record the settings that the figures were made with."""
        values = {CONFIG_KEY: config} if self.is_callers else config
        self.run.config.update(values, allow_val_change=True)  # type: ignore[no-untyped-call]

    def log(self, values: Mapping[str, object], x_key: str | None = None) -> None:
        """Log one row of values. They are plotted against the one that has the key `x_key`."""
        # W&B drops a step that is lower than its last, as after a resume. So our step is a metric like any other.
        for key in values:
            if x_key and key != x_key and key not in self._defined_keys:
                self.run.define_metric(key, step_metric=x_key)  # not "*", which would take the caller's metrics too
                self._defined_keys.add(key)
        self.run.log(dict(values))

    def log_table(self, key: str, rows: Table) -> None:
        """Log a table as a file of the run, so that an offline run's folder is complete wherever it is synced from.

        Unless the table is bound first, W&B also makes it an artifact, whose files lie elsewhere under local paths.
        """
        import wandb

        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        table.bind_to_run(self.run, key, self.run.step)  # type: ignore[no-untyped-call]
        self.run.log({key: table})

    @contextmanager
    def new_model(self, name: str, metadata: dict[str, Any], aliases: Sequence[str] = ()) -> Iterator["wandb.Artifact"]:
        """Yield an empty artifact to add a model's files to, and then begin to upload it."""
        import wandb

        with self._neutral_staging():
            artifact = wandb.Artifact(name, type="model", metadata=metadata)
            yield artifact
            with explaining_wandb_errors(f"The artifact {name} was not uploaded"):
                self._uploads.append(self.run.log_artifact(artifact, aliases=list(aliases)))

    def use_model(self, name: str) -> None:
        """Record an artifact as an input of this online run, if the server has one of this name."""
        from wandb.errors import CommError

        self.wait_for_uploads()  # it may be among them
        with explaining_wandb_errors(f"The use of {name} was not recorded"), suppress(CommError):
            self.run.use_artifact(name)

    def wait_for_uploads(self) -> None:
        """Return once the server has every artifact of this run. Offline, they wait for `wandb sync`."""
        while self.is_online and self._uploads:
            artifact = self._uploads.pop()
            with explaining_wandb_errors(f"The artifact {artifact.name} was not uploaded"):
                artifact.wait()

    @contextmanager
    def _neutral_staging(self) -> Iterator[None]:
        """Have W&B stage artifacts outside the user's home, as their manifests tell the server where they lay.

        If the user has chosen a staging folder, that one is used.
        """
        if STAGING_VARIABLE in os.environ:
            yield
            return
        if self._staging_folder is None:
            parent = NEUTRAL_FOLDER if os.access(NEUTRAL_FOLDER, os.W_OK) else None
            self._staging_folder = tempfile.mkdtemp(prefix="drafthead-wandb-", dir=parent)
        os.environ[STAGING_VARIABLE] = self._staging_folder
        try:
            yield
        finally:
            del os.environ[STAGING_VARIABLE]


@contextmanager
def explaining_wandb_errors(problem: str) -> Iterator[None]:
    """Turn a refusal by W&B into an `InputError` that begins with `problem`."""
    try:
        yield
    except Exception as error:  # W&B, its service and its HTTP client each raise types of their own.
        raise InputError(
            f"{problem}: {first_line(error)}",
            "Check the `tracking` keys, the WANDB_ variables and your login, or set WANDB_MODE=offline.",
        ) from None


def _start(settings: TrackingSettings, mode: WandbMode, defaults: RunDefaults) -> "wandb.Run":
    """Start a run. What is passed to W&B overrides its own settings, so a default is passed only where it has none."""
    import wandb

    own = wandb_settings()
    start: dict[str, Any] = {"reinit": "create_new"}  # so that it is never taken for a caller's run
    if mode == "offline":
        start |= {"mode": mode, "silent": True}
    if "root_dir" not in own.model_fields_set and defaults.folder:
        start["root_dir"] = str(defaults.folder)
    if not own.sweep_id:  # a sweep decides where its trials go
        start["project"] = settings.project or own.project or defaults.project or DEFAULT_PROJECT
        start["entity"] = settings.entity or own.entity or defaults.entity
    # A run that the user has chosen may exist, and keeps its name then.
    if not (own.run_id or own.resume_from or own.sweep_id):
        start["run_id"] = defaults.id
        start["run_name"] = own.run_name or defaults.name
        start["run_job_type"] = own.run_job_type or defaults.job_type
    # An offline run is joined to an earlier one only if it records `allow` or `must`.
    if own.resume in (None, "auto") and not (own.resume_from or own.fork_from):
        start["resume"] = "allow"
    return wandb.init(settings=PRIVACY_SETTINGS | start)
