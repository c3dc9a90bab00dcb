"""Where a training's metrics go: always to `metrics.jsonl`, and to Weights & Biases if that is in use."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from pydantic import BaseModel

from drafthead.configs.schema import Recipe
from drafthead.configs.wandb_mode import callers_run, wandb_mode
from drafthead.data.context import RunContext
from drafthead.data.prepare import PreparedData
from drafthead.errors import InputError
from drafthead.eval.result import Evaluation
from drafthead.export.exporter import Export
from drafthead.files import write_text, write_versioned
from drafthead.models import ranks
from drafthead.models.drafters.checkpoint import TrainedDrafter, read_model
from drafthead.run_dir import RunFolder
from drafthead.train.checkpoints import new_training_id
from drafthead.train.eval_metrics import log_evaluation
from drafthead.train.run_facts import data_statistics, resolved_recipe
from drafthead.train.shareable import shareable_recipe
from drafthead.train.wandb_artifacts import upload_drafter, upload_export, use_drafter
from drafthead.train.wandb_run import RunDefaults, WandbRun

LINK_FILE = "wandb/drafthead.json"  # in the run folder


class _Link(BaseModel):
    """Which W&B run a training logs to. It is stored before the data stage, when the training has no other record."""

    training: str
    has_begun: bool  # until then, the folder's next new training takes this id
    run: str | None = None  # None stands for the training's own id
    project: str | None = None
    entity: str | None = None


class Tracking:
    """Records the metrics of a training, and what comes before and after it. Only the first rank records anything.

    All of it goes to one W&B run, which ends with the `with` block unless it is the caller's.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.run_folder = RunFolder(recipe.output)
        self._is_first_rank = ranks.is_first()
        self._mode = wandb_mode(recipe.tracking.wandb) if self._is_first_rank else None
        self._link = _Link(training=new_training_id(), has_begun=False)
        self._link_file = self.run_folder.root / LINK_FILE
        self._context: RunContext | None = None
        self._run: WandbRun | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    @property
    def training_id(self) -> str:
        """The id of the training that `start` was given, or else the one that a new training is to have."""
        return self._link.training

    @property
    def is_open(self) -> bool:
        """Whether there is a W&B run by now."""
        return self._run is not None

    def start(self, context: RunContext, training_id: str | None, *, is_finished: bool = False) -> None:
        """Open the W&B run of the training with this id, or of a new training if that is None.

        The run of a training that `is_finished` is opened only once there is something new to log.
        """
        self._context = context
        self._link = self._link_for(training_id)
        if not is_finished or callers_run():
            self._opened()

    def log_data(self, data: PreparedData) -> None:
        """Record how much data there is."""
        if self._run:
            self._run.log({f"data/{name}": value for name, value in data_statistics(data).items()})

    def begin_training(self, training_id: str, step: int) -> None:
        """Start logging after `step`. Lines of later steps are dropped, as those steps will be trained again."""
        if not self._is_first_rank:
            return
        path = self.run_folder.metrics
        lines = path.read_text(errors="replace").splitlines(keepends=True) if path.exists() else []
        write_text(path, "".join(line for line in lines if _is_logged_by(line, step)))
        if not self._run:
            self._link = self._link_for(training_id)
        if self._opened() or self._link_file.exists():  # even without W&B now, no later training may take this id
            self._update_link(training=training_id, has_begun=True)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Record the metrics of one training step."""
        if not self._is_first_rank:
            return
        with self.run_folder.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        if self._run:
            self._run.log(metrics, x_key="step")

    def log_drafter(self, drafter: TrainedDrafter) -> None:
        """Upload the drafter that the run folder holds, if the recipe asks for it or for its exports."""
        settings = self.recipe.tracking
        if (settings.upload_drafter or settings.upload_exports) and (run := self._opened()):
            upload_drafter(run, drafter, self.run_folder.drafter)

    def log_evaluation(self, drafter: TrainedDrafter, evaluation: Evaluation) -> None:
        """Record an evaluation's figures and tables."""
        if run := self._opened():
            log_evaluation(run, evaluation, share_task_names=self.recipe.tracking.share_task_names)
            use_drafter(run, drafter)

    def log_exports(self, drafter: TrainedDrafter, exports: Sequence[Export]) -> None:
        """Upload the drafter's exports, if the recipe asks for that."""
        if exports and self.recipe.tracking.upload_exports and (run := self._opened()):
            use_drafter(run, drafter)
            for export in exports:
                upload_export(run, drafter, export.folder)

    def _opened(self) -> WandbRun | None:
        """Return the W&B run, which is started if need be, or None if W&B is not in use."""
        if self._run or not self._mode:
            return self._run
        link = self._link
        is_users_run = link.run not in (None, link.training)
        defaults = RunDefaults(
            job_type=None if is_users_run else "train",
            name=None if is_users_run else self.run_folder.root.resolve().name,
            folder=self.run_folder.root,
            id=link.run or link.training,
            project=link.project,
            entity=link.entity,
        )
        run = self._cleanup.enter_context(WandbRun(self.recipe.tracking, self._mode, defaults))
        self._run = run
        if not run.is_callers:
            self._update_link(run=run.run.id, project=run.run.project, entity=run.run.entity or None)
        context = self._context
        run.set_config(shareable_recipe(resolved_recipe(context) if context else self.recipe))
        if context and context.init_drafter:
            use_drafter(run, context.init_drafter)
        return run

    def _link_for(self, training_id: str | None) -> _Link:
        """Return the stored link if it is that of this training, where None is one that has not begun."""
        with suppress(InputError):  # without the file, the training's id is that of its run
            stored = read_model(_Link, self._link_file)
            if stored.training == training_id or (training_id is None and not stored.has_begun):
                return stored
        return _Link(training=training_id, has_begun=True) if training_id else self._link

    def _update_link(self, **changes: object) -> None:
        self._link = self._link.model_copy(update=changes)
        write_versioned(self._link_file, self._link.model_dump())


def _is_logged_by(line: str, step: int) -> bool:
    """Return whether a line of `metrics.jsonl` is complete, and is of this step or an earlier one."""
    try:
        return bool(json.loads(line)["step"] <= step)
    except (json.JSONDecodeError, LookupError, TypeError):  # it is damaged, or the run died while writing it
        return False
