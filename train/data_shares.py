"""Train a recipe on nested shares of its prepared data. A share that was trained before is not trained again."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from drafthead.data.context import RunContext
from drafthead.data.prepare import PreparedData
from drafthead.files import digest, read_text, remove, write_versioned
from drafthead.models import ranks
from drafthead.models.drafters.checkpoint import finished_settings, read_model
from drafthead.progress import Progress
from drafthead.run_dir import RunFolder
from drafthead.train import job
from drafthead.train.checkpoints import Checkpoints
from drafthead.train.sampler import plan_steps
from drafthead.train.tracking import Tracking

SHARES = (1 / 8, 1 / 4, 1 / 2, 1.0)


class ShareResult(BaseModel, frozen=True):
    """What the training on one share reached, and what it cost."""

    counts: list[tuple[int, int]]  # the rounds and the accepted drafts of each validation document
    seconds: float  # of its steps


class Share:
    """The recipe's training on a share of its documents. Every share is validated on all validation documents."""

    def __init__(self, context: RunContext, data: PreparedData, share: float) -> None:
        recipe = context.recipe
        order = np.random.default_rng(recipe.data.seed).permutation(len(data.train))
        documents = sorted(order[: math.ceil(share * len(order))].tolist())
        self.share = share
        self.data = replace(data, train=data.train.subset(documents))
        self.reply_tokens = sum(int(document.supervised.sum()) for document in self.data.train)

        self._run_context = context
        self._settings = job.training_settings(context, {})
        name = f"share-{digest([self._settings, share])}"
        self._folder = RunFolder(RunFolder(recipe.output).forecast / name)
        self._result_file = self._folder.root.with_suffix(".json")
        max_steps = recipe.train.max_steps and math.ceil(share * recipe.train.max_steps)  # so as many epochs
        recipe = recipe.changed(output=str(self._folder.root), tracking=recipe.tracking.changed(wandb="off"))
        self._context = replace(context, recipe=recipe.with_value("train.max_steps", max_steps))

    @property
    def num_steps(self) -> int:
        """The number of steps that the share trains for."""
        return len(plan_steps(self.data.train.lengths, self._context.recipe.with_method_defaults().train))

    def result(self, progress: Progress) -> ShareResult:
        """Return what the share reaches, training it unless that is done. All ranks must call this."""
        is_stored = self._result_file.exists()
        ranks.wait()  # all ranks look before the first writes
        if not is_stored:
            progress.note(f"Training on {self.share:.1%} of the data: {self.reply_tokens:,} reply tokens.")
            result = (self.share == 1 and self._train_as_the_run(progress)) or self._train_aside(progress)
            ranks.wait()
            if ranks.is_first():
                write_versioned(self._result_file, result.model_dump())
                remove(self._folder.root)
            ranks.wait()
        return read_model(ShareResult, self._result_file)

    def _train_as_the_run(self, progress: Progress) -> ShareResult | None:
        """Make this the run's own training, which `drafthead run` then keeps. Return None if the run has another."""
        run = RunFolder(self._run_context.recipe.output)
        checkpoints = Checkpoints(run.checkpoints)
        stored = finished_settings(run.drafter) or checkpoints.manifest().get("settings")
        # A training that was made longer had another schedule than the smaller shares.
        if stored not in (None, self._settings) or checkpoints.extensions():
            return None
        job.train(replace(self._run_context, note=None), progress=progress)  # the note has been shown
        return _read_result(run)

    def _train_aside(self, progress: Progress) -> ShareResult:
        checkpoints = Checkpoints(self._folder.checkpoints)
        if ranks.is_first() and not checkpoints.manifest():
            checkpoints.begin(self._settings)
        ranks.wait()
        with Tracking(self._context.recipe) as tracking:
            job.fit(self._context, self.data, checkpoints, tracking, progress)
        result = _read_result(self._folder)
        assert result is not None
        return result


def _read_result(run: RunFolder) -> ShareResult | None:
    """Return the result of a finished training, or None if its files no longer tell it."""
    checkpoints = Checkpoints(run.checkpoints)
    counts = checkpoints.latest_position().best_counts if checkpoints.saved() else []
    seconds = _training_seconds(run.metrics)
    return ShareResult(counts=counts, seconds=seconds) if counts and seconds else None


def _training_seconds(metrics: Path) -> float | None:
    lines = read_text(metrics).splitlines() if metrics.exists() else []
    if not lines:
        return None
    last = json.loads(lines[-1])
    return float(last["tokens"] / last["tokens_per_second"])
