"""A training's checkpoints: the latest, to resume from, and the best by validation acceptance length."""

import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import torch
from pydantic import BaseModel
from torch import Tensor

from drafthead.files import damaged_file_error, read_versioned, remove, staged, write_versioned
from drafthead.models import ranks
from drafthead.models.device import snapshot
from drafthead.models.drafters.checkpoint import ADAPTER, CONFIG, HISTORY, Drift, read_model
from drafthead.models.drafters.stored_weights import FROZEN_WEIGHTS, WEIGHTS
from drafthead.models.files.tensors import read_tensors, write_tensors
from drafthead.models.target.lora import Adapter
from drafthead.run_dir import POSITION_FILE, TRAINING_RECORD
from drafthead.train.schedule import Extension
from drafthead.train.sharded_tensors import sharded_like, snapshot_on_first_rank

OPTIMIZER_FILE = "optimizer.safetensors"
# A checkpoint that holds any other file is never deleted, as a user has put that there.
DELETABLE_FILES = {WEIGHTS, OPTIMIZER_FILE, POSITION_FILE, CONFIG, HISTORY, ADAPTER, ".DS_Store"}
# What a process leaves behind if it is killed while it saves or deletes a checkpoint.
LEFTOVER = re.compile(r"\.step-\d{8}\.(partial|previous)|\.discarded")


class TrainingPosition(BaseModel):
    """How far a training has come, and which of its checkpoints is the best so far."""

    step: int = 0
    best_step: int = 0
    best_acceptance_length: float | None = None
    best_counts: list[tuple[int, int]] = []  # the rounds and the accepted drafts of each validation document
    best_drift: Drift | None = None
    has_learnt: bool = False  # whether any step had a loss other than 0
    awaits_validation: bool = False  # it was saved because the validation of this step could not be finished


class Description(NamedTuple):
    """What a checkpoint holds beside its weights so that it can be opened as a drafter."""

    config: dict[str, Any]
    history: dict[str, Any]  # of its training prompts
    adapter: Adapter | None  # of the target


class Checkpoints:
    """The folder of one training's checkpoints. They are written on a thread, while training goes on.

    A checkpoint holds whole tensors, so it resumes on any number of ranks, whether they shard the drafter or not.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest_path = folder / TRAINING_RECORD
        self._writer: ThreadPoolExecutor | None = None
        self._pending_write: Future[None] | None = None

    def manifest(self) -> dict[str, Any]:
        """Return the `id` and `settings` of the training in this folder, or an empty dict if none has begun."""
        return read_versioned(self._manifest_path) if self._manifest_path.exists() else {}

    def begin(self, settings: dict[str, Any], training_id: str | None = None) -> None:
        """Record that a new training with these settings begins. It gets an id, unless it has been given one."""
        write_versioned(self._manifest_path, {"id": training_id or new_training_id(), "settings": settings})

    def extend(self, settings: dict[str, Any], at: Extension) -> None:
        """Record that the training goes on from this point with these settings. It keeps its id."""
        extensions = [*(earlier for earlier in self.extensions() if earlier.step < at.step), at]
        write_versioned(self._manifest_path, self.manifest() | {"settings": settings, "extensions": extensions})

    def extensions(self) -> list[Extension]:
        """Return the points at which the training was made longer."""
        return [Extension(*point) for point in self.manifest().get("extensions", [])]

    def save_frozen(self, weights: Mapping[str, Tensor]) -> None:
        """Store once the weights that are not trained, which every checkpoint needs to be a drafter."""
        if weights and not (self.folder / FROZEN_WEIGHTS).exists():
            write_tensors(self.folder / FROZEN_WEIGHTS, snapshot(weights))

    def latest_position(self) -> TrainingPosition:
        """Return the position of the latest checkpoint. There must be one."""
        return read_model(TrainingPosition, self.saved()[-1] / POSITION_FILE)

    def saved(self) -> list[Path]:
        """Return the folders of the complete checkpoints, oldest first. A half-written one has another name."""
        return sorted(self.folder.glob("step-" + "[0-9]" * 8))

    def save(
        self,
        position: TrainingPosition,
        weights: Mapping[str, Tensor],
        optimizer: torch.optim.Optimizer,
        description: Description | None,
        keep: int,
    ) -> None:
        """Copy the state to the first rank's host, and start writing it there. All ranks must call this.

        Afterwards the best checkpoint and the latest `keep` remain.
        """
        self.wait()  # so that the host holds one copy at most
        ranks.wait()  # a slow disk must not time out the gathers of sharded tensors
        weights_on_host = snapshot_on_first_rank(weights)
        optimizer_state = snapshot_on_first_rank(_flat_state(optimizer))
        if not ranks.is_first():
            return
        if self._writer is None:
            self._writer = ThreadPoolExecutor(max_workers=1)
        self._pending_write = self._writer.submit(
            self._write,
            position=position.model_copy(),
            weights=weights_on_host,
            optimizer_state=optimizer_state,
            description=description,
            keep=keep,
        )

    def wait(self) -> None:
        """Return once the latest checkpoint is on the disk, or raise the error that stopped its writing."""
        pending_write = self._pending_write
        self._pending_write = None
        if pending_write:
            pending_write.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that is still going on."""
        if self._pending_write and self._pending_write.done():
            self.wait()

    def close(self) -> None:
        """Let a write that has begun finish, whatever has stopped the training."""
        if self._writer:
            self._writer.shutdown()
        self._writer = None
        self._pending_write = None

    def resume(self, weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> TrainingPosition:
        """Load the latest checkpoint, if there is one, into the weights and the optimizer, and return its position."""
        if ranks.is_first():
            self._remove_leftovers()
        saved = self.saved()
        if not saved:
            return TrainingPosition()
        latest = saved[-1]
        position = self.latest_position()
        self.load_weights(weights, position.step)
        _load_flat_state(optimizer, read_tensors(latest / OPTIMIZER_FILE))
        if position.best_step and self._path(position.best_step) not in saved:
            # The best checkpoint was deleted, so the latest takes its place.
            return TrainingPosition(step=position.step, best_step=position.step, has_learnt=position.has_learnt)
        return position

    def load_weights(self, weights: Mapping[str, Tensor], step: int) -> None:
        """Copy the weights of this step's checkpoint into `weights`, in place."""
        path = self._path(step) / WEIGHTS
        stored = read_tensors(path)
        for name, weight in weights.items():
            if name not in stored or stored[name].shape != weight.shape:
                raise damaged_file_error(path, f"it has no {name} of this drafter's shape")
            weight.copy_(sharded_like(stored[name], weight))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _write(
        self,
        position: TrainingPosition,
        weights: dict[str, Tensor],
        optimizer_state: dict[str, Tensor],
        description: Description | None,
        keep: int,
    ) -> None:
        """Write a checkpoint, and delete older ones only once it is complete."""
        with staged(self._path(position.step)) as staging:
            write_tensors(staging / WEIGHTS, weights)
            write_tensors(staging / OPTIMIZER_FILE, optimizer_state)
            write_versioned(staging / POSITION_FILE, position.model_dump())
            if description:
                write_versioned(staging / CONFIG, description.config)
                write_versioned(staging / HISTORY, description.history)
                if description.adapter:
                    description.adapter.save(staging / ADAPTER)
        best = self._path(position.best_step)
        for path in self.saved()[:-keep]:
            if path != best and all(file.name in DELETABLE_FILES for file in path.iterdir()):
                self._delete(path)

    def _delete(self, path: Path) -> None:
        """Rename a checkpoint before deleting it, so that a kill cannot leave half of it under a real name."""
        discarded = self.folder / ".discarded"
        remove(discarded)
        path.rename(discarded)
        remove(discarded)

    def _remove_leftovers(self) -> None:
        for path in self.folder.glob(".*"):
            if LEFTOVER.fullmatch(path.name):
                remove(path)


def new_training_id() -> str:
    """Return an id that no training has."""
    return uuid4().hex[:12]


def _flat_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the optimizer's tensors by keys such as `3.exp_avg`: the parameter's index, and the tensor's name."""
    tensors = {}
    for index, state in optimizer.state_dict()["state"].items():
        for name, tensor in state.items():
            tensors[f"{index}.{name}"] = tensor
    return tensors


def _load_flat_state(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        index, name = key.split(".")
        is_step_count = tensor.ndim == 0
        placed = tensor if is_step_count else sharded_like(tensor, weights[int(index)])
        state.setdefault(int(index), {})[name] = placed.clone()  # the tensor maps a file, which will be deleted
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
