"""Metrics go to `metrics.jsonl` always, and to Weights & Biases when the user has a login or asks for it."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin

from drafthead.configs.schema import Recipe
from drafthead.errors import InputError, first_line
from drafthead.eval.acceptance.statistics import Acceptance
from drafthead.eval.result import Evaluation, Range
from drafthead.export.provenance.local_paths import without_paths
from drafthead.files import read_text, write_text
from drafthead.models.device import process
from drafthead.models.drafters.checkpoint import CONFIG, WEIGHTS
from drafthead.models.target import lora as adapter
from drafthead.run_dir import RunFolder
from drafthead.train.shareable import shareable_config, shareable_recipe, task_labels

# Left to itself, W&B collects the console, the command line, paths, the host's and user's names, git's state and code.
PRIVATE = {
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


class Tracking:
    """One W&B run for a training and its evaluation, opened when there is first something to say."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.folder = recipe, RunFolder(recipe.output)
        self._main = process().is_main_process
        self._mode = wandb_mode(recipe.tracking.wandb) if self._main else None
        self._staging: str | None = None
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
        if self._staging and self._mode == "online":  # an offline run needs it until it is synced
            shutil.rmtree(self._staging, ignore_errors=True)

    def begin_training(self, training_id: str, step: int) -> None:
        """Drop the lines logged after the checkpoint at `step`: those steps are about to be trained again."""
        if self._main:
            metrics = self.folder.metrics
            lines = metrics.read_text(errors="replace").splitlines(True) if metrics.exists() else []
            write_text(metrics, "".join(line for line in lines if _logged_by(line, step)))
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
                    _log_table(tracker.tracker, f"eval/{name}", rows)
            tracker.log(_figures(evaluation))

    def log_drafter(self, training_id: str, folder: Path) -> None:
        if self.recipe.tracking.upload_drafter and (tracker := self._open(training_id)):
            import wandb

            with self._neutral_staging():
                artifact = wandb.Artifact(f"drafter-{training_id}", type="model")
                _add_drafter(artifact, folder, joint=self.recipe.train.joint is not None)
                tracker.tracker.log_artifact(artifact)

    @contextmanager
    def _neutral_staging(self) -> Iterator[None]:
        """Have W&B stage artifacts outside the user's home, as their manifests tell the server where they lay.

        A folder that the user has chosen for this stays.
        """
        if STAGING_VARIABLE in os.environ:
            yield
            return
        if self._staging is None:
            parent = NEUTRAL_FOLDER if os.access(NEUTRAL_FOLDER, os.W_OK) else None
            self._staging = tempfile.mkdtemp(prefix="drafthead-wandb-", dir=parent)
        os.environ[STAGING_VARIABLE] = self._staging
        try:
            yield
        finally:
            del os.environ[STAGING_VARIABLE]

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
                "settings": {**PRIVATE, "silent": self._mode == "offline"},
            }
            project = settings.project or os.environ.get("WANDB_PROJECT") or "drafthead"
            try:
                self.accelerator.init_trackers(project, shareable_recipe(self.recipe), {"wandb": options})
            except wandb.Error as error:
                self.accelerator.trackers.clear()
                raise InputError(
                    f"Weights & Biases did not start: {first_line(error)}",
                    "Check the `tracking` keys and your login, or set tracking.wandb=offline.",
                ) from None
            # W&B drops a step lower than its last, as after a resume, so ours is a metric of its own.
            self.accelerator.trackers[0].tracker.define_metric("*", step_metric="step")
        return next(iter(self.accelerator.trackers), None)


def _log_table(run: Any, key: str, rows: list[dict[str, object]]) -> None:
    """Log a table as a file of the run, so that an offline run's folder is whole wherever it is synced from.

    Unless it is bound first, W&B makes it an artifact too, whose files lie elsewhere and go by their local paths.
    """
    import wandb

    table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
    table.bind_to_run(run, key, run.step)  # type: ignore[no-untyped-call]
    run.log({key: table})


def _figures(evaluation: Evaluation) -> dict[str, float]:
    """Return the evaluation's single numbers. One that is unknown is left out."""
    figures: dict[str, float | None] = {
        "acceptance_length": evaluation.acceptance_length,
        "trained_on_prompts": evaluation.trained_on_prompts,
        "looping_replies": evaluation.looping_replies,
    }
    if evaluation.without_loops and evaluation.without_loops.prompts:
        figures["acceptance_length_without_loops"] = evaluation.without_loops.acceptance_length
    if speed := evaluation.speedup:
        figures |= _with_range("per_token", speed.served.per_token, speed.served.per_token_range)
    return {f"eval/{name}": value for name, value in figures.items() if value is not None}


def _with_range(name: str, value: float, bounds: Range) -> dict[str, float]:
    return {name: value, f"{name}_low": bounds[0], f"{name}_high": bounds[1]}


def _tables(evaluation: Evaluation) -> dict[str, list[dict[str, object]]]:
    def figures(found: Acceptance) -> dict[str, object]:
        interval = dict(zip(("ci95_low", "ci95_high"), found.ci95, strict=True))
        return {
            "acceptance_length": found.acceptance_length,
            **interval,
            "prompts": found.prompts,
            "rounds": found.rounds,
        }

    labels = task_labels(evaluation.by_task)
    by_label = {labels[task]: found for task, found in evaluation.by_task.items()}
    tables: dict[str, list[dict[str, object]]] = {
        f"by_{kind}": [
            {kind: name, **figures(found), **{f"depth_{k}": rate for k, rate in enumerate(found.per_depth, 1)}}
            for name, found in [("overall", evaluation), *parts.items()]
        ]
        for kind, parts in (evaluation.breakdowns | {"task": by_label}).items()
    }
    judged = evaluation.judged  # without the replies that loop, as the speed-up is
    tables["by_depth"] = [{"depth": chain.depth, **figures(chain)} for chain in judged.by_depth]
    tables["trees"] = [{"nodes": tree.nodes, "depth": tree.depth, **figures(tree)} for tree in judged.trees]
    tables["ngram"] = [figures(judged.ngram)]
    if speed := evaluation.speedup:
        tables["speedup"] = [
            {
                "device": speed.where,
                "concurrency": load.concurrency,
                "depth": index + 1,
                **_with_range("per_token", load.per_token[index], load.per_token_range[index]),
                **_with_range("end_to_end", load.end_to_end[index], load.end_to_end_range[index]),
            }
            for load in speed.by_load
            for index in range(len(load.per_token))
        ]
    return tables


def _add_drafter(artifact: Any, folder: Path, joint: bool) -> None:
    """Add the drafter's own files, each by its name: the folder also holds private ones.

    A jointly trained adapter is part of the drafter. Any other is the user's fine-tune.
    """
    config = shareable_config(json.loads(read_text(folder / CONFIG)))
    configs = {CONFIG: config if joint else config | {"adapter": None}}
    artifact.add_file(str(folder / WEIGHTS), name=WEIGHTS)
    if joint:
        config_name, weights_name = (f"{adapter.FOLDER}/{name}" for name in (adapter.CONFIG, adapter.WEIGHTS))
        configs[config_name] = without_paths(json.loads(read_text(folder / config_name)))
        artifact.add_file(str(folder / weights_name), name=weights_name)
    for name, values in configs.items():
        with artifact.new_file(name, encoding="utf-8") as file:
            json.dump(values, file, indent=2)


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
    except (json.JSONDecodeError, LookupError, TypeError):  # damaged, or the run died while writing it
        return False
