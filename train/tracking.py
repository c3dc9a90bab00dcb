"""Where metrics go: always to `metrics.jsonl`, and to Weights & Biases if the user has a login or asks for it."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from drafthead.configs.schema import Recipe
from drafthead.errors import InputError, first_line
from drafthead.eval.result import Evaluation
from drafthead.export.provenance.local_paths import without_paths
from drafthead.files import read_text, write_text
from drafthead.models import ranks
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS
from drafthead.models.target import lora
from drafthead.run_dir import RunFolder
from drafthead.train.eval_metrics import Table, evaluation_scalars, evaluation_tables
from drafthead.train.shareable import shareable_config, shareable_recipe

WandbMode = Literal["online", "offline"]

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
# What `tracking.wandb=auto` becomes for each value of WANDB_MODE. Any other value leaves it to the login.
MODE_BY_ENVIRONMENT = {"offline": "offline", "dryrun": "offline", "disabled": "off"}
STAGING_VARIABLE = "WANDB_DATA_DIR"
NEUTRAL_FOLDER = "/var/tmp"  # its path names nobody, and it outlives a restart


class Tracking:
    """Records the metrics of a training and of its evaluation. Only the first rank records anything.

    Both go to one W&B run, which starts when there is first something to log and ends with the `with` block.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.run_folder = RunFolder(recipe.output)
        self._is_first_rank = ranks.is_first()
        self._mode = wandb_mode(recipe.tracking.wandb) if self._is_first_rank else None
        self._wandb_run: Any = None
        self._staging_folder: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._wandb_run:
            self._wandb_run.finish(exit_code=0 if error_type is None else 1)
        if self._staging_folder and self._mode == "online":  # an offline run needs the folder until it is synced
            shutil.rmtree(self._staging_folder, ignore_errors=True)

    def begin_training(self, training_id: str, step: int) -> None:
        """Start logging after `step`. Lines of later steps are dropped, as those steps will be trained again."""
        if not self._is_first_rank:
            return
        path = self.run_folder.metrics
        lines = path.read_text(errors="replace").splitlines(keepends=True) if path.exists() else []
        write_text(path, "".join(line for line in lines if _is_logged_by(line, step)))
        if self._mode:
            self._start_wandb(training_id)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Record the metrics of one training step."""
        if not self._is_first_rank:
            return
        with self.run_folder.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        if self._wandb_run:
            self._wandb_run.log(dict(metrics))

    def log_evaluation(self, training_id: str, evaluation: Evaluation) -> None:
        """Send an evaluation's tables and figures to W&B, if that is in use."""
        if not self._mode:
            return
        self._start_wandb(training_id)
        for name, table in evaluation_tables(evaluation).items():
            if table:
                self._log_table(f"eval/{name}", table)
        self._wandb_run.log({f"eval/{name}": value for name, value in evaluation_scalars(evaluation).items()})

    def log_drafter(self, training_id: str, folder: Path) -> None:
        """Upload the drafter in this folder as a W&B artifact, if the recipe asks for that."""
        if not (self._mode and self.recipe.tracking.upload_drafter):
            return
        import wandb

        self._start_wandb(training_id)
        with self._neutral_staging():
            artifact = wandb.Artifact(f"drafter-{training_id}", type="model")
            _add_drafter_files(artifact, folder, with_adapter=self.recipe.train.joint is not None)
            self._wandb_run.log_artifact(artifact)

    def _start_wandb(self, training_id: str) -> None:
        """Start the training's W&B run, unless it has been started."""
        if self._wandb_run:
            return
        import wandb

        settings = self.recipe.tracking
        try:
            self._wandb_run = wandb.init(
                project=settings.project or os.environ.get("WANDB_PROJECT") or "drafthead",
                entity=settings.entity,
                id=training_id,
                name=os.environ.get("WANDB_NAME") or self.run_folder.root.resolve().name,
                mode=self._mode,
                resume="allow" if self._mode == "online" else None,  # offline attempts are joined by id when synced
                dir=self.run_folder.root,
                settings={**PRIVACY_SETTINGS, "silent": self._mode == "offline"},
            )
            self._wandb_run.config.update(shareable_recipe(self.recipe), allow_val_change=True)
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {first_line(error)}",
                "Check the `tracking` keys and your login, or set tracking.wandb=offline.",
            ) from None
        # W&B drops a step that is lower than its last, as after a resume. So our step is a metric like any other.
        self._wandb_run.define_metric("*", step_metric="step")

    def _log_table(self, key: str, rows: Table) -> None:
        """Log a table as a file of the run, so that an offline run's folder is complete wherever it is synced from.

        Unless the table is bound first, W&B also makes it an artifact, whose files lie elsewhere under local paths.
        """
        import wandb

        table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        table.bind_to_run(self._wandb_run, key, self._wandb_run.step)  # type: ignore[no-untyped-call]
        self._wandb_run.log({key: table})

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


def _add_drafter_files(artifact: Any, folder: Path, with_adapter: bool) -> None:
    """Add a drafter's files to an artifact one by one, as its folder also holds private ones.

    A jointly trained adapter is part of the drafter. Any other is the user's fine-tune, and stays here.
    """
    artifact.add_file(str(folder / WEIGHTS), name=WEIGHTS)
    config = shareable_config(json.loads(read_text(folder / CONFIG)))
    if not with_adapter:
        _add_json(artifact, CONFIG, config | {"adapter": None})
        return
    adapter_weights = f"{lora.FOLDER}/{lora.WEIGHTS}"
    adapter_config = f"{lora.FOLDER}/{lora.CONFIG}"
    artifact.add_file(str(folder / adapter_weights), name=adapter_weights)
    _add_json(artifact, CONFIG, config)
    _add_json(artifact, adapter_config, without_paths(json.loads(read_text(folder / adapter_config))))


def _add_json(artifact: Any, name: str, values: dict[str, Any]) -> None:
    with artifact.new_file(name, encoding="utf-8") as file:
        json.dump(values, file, indent=2)


def wandb_mode(requested: str) -> WandbMode | None:
    """Return the mode that `tracking.wandb` means here, or None for no W&B. It never prompts or uses the network."""
    if requested == "auto":
        requested = MODE_BY_ENVIRONMENT.get(os.environ.get("WANDB_MODE", ""), "auto")
    if requested == "off":
        return None
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # otherwise even offline runs send error reports
    if requested == "offline":
        return "offline"
    if _is_logged_in():
        return "online"
    if requested == "online":
        raise InputError("tracking.wandb=online needs a login", "Run `wandb login`, or set tracking.wandb=offline.")
    return None


def _is_logged_in() -> bool:
    try:
        import wandb
    except ImportError:
        return False
    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise InputError(
            f"The Weights & Biases login is unusable: {first_line(error)}",
            "Run `wandb login --relogin`, or set tracking.wandb=off.",
        ) from None


def _is_logged_by(line: str, step: int) -> bool:
    """Return whether a line of `metrics.jsonl` is complete, and is of this step or an earlier one."""
    try:
        return bool(json.loads(line)["step"] <= step)
    except (json.JSONDecodeError, LookupError, TypeError):  # it is damaged, or the run died while writing it
        return False
