"""Metrics go to `metrics.jsonl` always, and to Weights & Biases when the user has a login or asks for it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin

from drafthead.configs.schema import Recipe
from drafthead.errors import InputError, first_line
from drafthead.eval.acceptance import Acceptance
from drafthead.eval.result import Evaluation
from drafthead.files import write_text
from drafthead.layout import RunFolder
from drafthead.models.device import process


class Tracking:
    """One W&B run for a training and its evaluation, opened when there is first something to say."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.folder = recipe, RunFolder(recipe.output)
        self._main = process().is_main_process
        self._mode = wandb_mode(recipe.tracking.wandb) if self._main else None
        self.accelerator = Accelerator(
            cpu=process().device.type == "cpu",
            mixed_precision="no",  # the objective casts, by the recipe
            dynamo_backend="no",  # and compiles
            # The loop accumulates, by tokens. A plain number would give way to the launcher's.
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            log_with="wandb" if self._mode else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for tracker in self.accelerator.trackers:
            tracker.tracker.finish(exit_code=int(error_type is not None))

    def begin_training(self, training_id: str, step: int) -> None:
        """Drop the lines logged after the checkpoint at `step`: those steps are about to be trained again."""
        if self._main:
            lines = self.folder.metrics.read_text().splitlines(True) if self.folder.metrics.exists() else []
            write_text(self.folder.metrics, "".join(line for line in lines if _logged_by(line, step)))
            self._open(training_id)

    def log(self, metrics: Mapping[str, float]) -> None:
        if self._main:
            with self.folder.metrics.open("a") as file:
                file.write(json.dumps(metrics) + "\n")
            self.accelerator.log(dict(metrics))

    def log_evaluation(self, training_id: str, evaluation: Evaluation) -> None:
        if tracker := self._open(training_id):
            for name, rows in _tables(evaluation).items():
                if rows:
                    tracker.log_table(f"eval/{name}", columns=list(rows[0]), data=[list(row.values()) for row in rows])
            tracker.log({"eval/acceptance_length": evaluation.acceptance_length})

    def log_drafter(self, training_id: str, folder: Path) -> None:
        if self.recipe.tracking.upload_drafter and (tracker := self._open(training_id)):
            tracker.tracker.log_artifact(str(folder), name=f"drafter-{training_id}", type="model")

    def _open(self, training_id: str) -> Any:
        """Accelerate's W&B tracker, or None when W&B is not in use."""
        if self._mode and not self.accelerator.trackers:
            import wandb

            settings = self.recipe.tracking
            options = {
                "id": training_id,
                "resume": "allow" if self._mode == "online" else None,  # offline halves join by id at sync
                "mode": self._mode,
                "entity": settings.entity,
                "name": os.environ.get("WANDB_NAME") or self.folder.root.resolve().name,
                "dir": self.folder.root,
                # The console may show users' text, which stays in the run folder.
                "settings": {"console": "off", "silent": self._mode == "offline"},
            }
            project = settings.project or os.environ.get("WANDB_PROJECT") or "drafthead"
            try:
                self.accelerator.init_trackers(project, self.recipe.model_dump(), {"wandb": options})
            except wandb.Error as error:
                self.accelerator.trackers.clear()
                raise InputError(
                    f"Weights & Biases did not start: {first_line(error)}",
                    "Check the `tracking` keys and your login, or set tracking.wandb=offline.",
                ) from None
            # W&B drops a step lower than its last, as after a resume, so ours is a metric of its own.
            self.accelerator.trackers[0].tracker.define_metric("*", step_metric="step")
        return next(iter(self.accelerator.trackers), None)


def _tables(evaluation: Evaluation) -> dict[str, list[dict[str, object]]]:
    def figures(found: Acceptance) -> dict[str, object]:
        interval = dict(zip(("ci95_low", "ci95_high"), found.ci95, strict=True))
        return {
            "acceptance_length": found.acceptance_length,
            **interval,
            "prompts": found.prompts,
            "rounds": found.rounds,
        }

    tables: dict[str, list[dict[str, object]]] = {
        f"by_{kind}": [
            {kind: name, **figures(found), **{f"depth_{k}": rate for k, rate in enumerate(found.per_depth, 1)}}
            for name, found in [("overall", evaluation), *parts.items()]
        ]
        for kind, parts in evaluation.breakdowns.items()
    }
    tables["by_depth"] = [{"depth": chain.depth, **figures(chain)} for chain in evaluation.by_depth]
    tables["trees"] = [{"nodes": tree.nodes, "depth": tree.depth, **figures(tree)} for tree in evaluation.trees]
    tables["ngram"] = [figures(evaluation.ngram)]
    if speed := evaluation.speedup:
        tables["speedup"] = [
            {"device": speed.where, "concurrency": load.concurrency, "depth": k, "per_token": pace, "end_to_end": whole}
            for load in speed.by_load
            for k, (pace, whole) in enumerate(zip(load.per_token, load.end_to_end, strict=True), 1)
        ]
    return tables


def wandb_mode(requested: str) -> str | None:
    """`online`, `offline` or None. Finding out never prompts and never uses the network."""
    from_environment = {"offline": "offline", "dryrun": "offline", "disabled": "off"}
    mode = from_environment.get(os.environ.get("WANDB_MODE", ""), "auto") if requested == "auto" else requested
    if mode == "off":
        return None
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # sent even by offline runs otherwise
    if mode == "offline":
        return mode
    if _logged_in():
        return "online"
    if mode == "online":
        raise InputError("tracking.wandb=online needs a login", "Run `wandb login`, or set it to offline.")
    return None


def _logged_in() -> bool:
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


def _logged_by(line: str, step: int) -> bool:
    try:
        return bool(json.loads(line)["step"] <= step)
    except json.JSONDecodeError:  # the run died while writing it
        return False
