"""Checkpoints: the latest, to resume from, and the best by validation acceptance length."""

import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from pydantic import BaseModel
from torch import Tensor

from drafthead.files import damaged, read_versioned, remove, staged, write_versioned
from drafthead.models import ranks
from drafthead.models.device import snapshot
from drafthead.models.drafters.checkpoint import Drift, read_model
from drafthead.models.files.tensors import read_tensors, write_tensors
from drafthead.run_dir import TRAINING_RECORD

OWN_FILES = {"model.safetensors", "optimizer.safetensors", "position.json", ".DS_Store"}
LEFTOVER = re.compile(r"\.step-\d{8}\.(partial|previous)|\.discarded")


class Position(BaseModel):
    """How far training has come."""

    step: int = 0
    best_step: int = 0
    best_acceptance_length: float | None = None
    best_drift: Drift | None = None
    has_learnt: bool = False  # whether any step had a loss


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = folder / TRAINING_RECORD
        self._writer: ThreadPoolExecutor | None = None
        self._writing: Future[None] | None = None

    def manifest(self) -> dict[str, Any]:
        """The `id` and `settings` of the training that these belong to; empty if none has begun."""
        return read_versioned(self._manifest) if self._manifest.exists() else {}

    def begin(self, settings: dict[str, Any]) -> None:
        write_versioned(self._manifest, {"id": uuid4().hex[:12], "settings": settings})

    def saved(self) -> list[Path]:
        """Oldest first. One that was being written when the run died is not among them: it has another name."""
        return sorted(self.folder.glob("step-" + "[0-9]" * 8))

    def save(
        self, position: Position, weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, keep: int
    ) -> None:
        """Copy the state to the host, and write it on another thread while training goes on."""
        self.wait()  # so that the host holds one copy at most
        moments = {
            f"{index}.{name}": value
            for index, state in optimizer.state_dict()["state"].items()
            for name, value in state.items()
        }
        self._writer = self._writer or ThreadPoolExecutor(1)
        self._writing = self._writer.submit(
            self._write, position.model_copy(), snapshot(weights), snapshot(moments), keep
        )

    def wait(self) -> None:
        """Return once the latest checkpoint is on the disk, or raise the error that stopped its writing."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that goes on."""
        if self._writing and self._writing.done():
            self.wait()

    def close(self) -> None:
        """Let a write that has begun end, whatever has stopped the training."""
        if self._writer:
            self._writer.shutdown()
        self._writer = self._writing = None

    def _write(self, position: Position, weights: dict[str, Tensor], moments: dict[str, Tensor], keep: int) -> None:
        """All but the best and the latest `keep` are removed only once this one is whole."""
        with staged(self._path(position.step)) as partial:
            write_tensors(partial / "model.safetensors", weights)
            write_tensors(partial / "optimizer.safetensors", moments)
            write_versioned(partial / "position.json", position.model_dump())
        for path in set(self.saved()[:-keep]) - {self._path(position.best_step)}:
            if {file.name for file in path.iterdir()} <= OWN_FILES:  # what a user has put there is never deleted
                self._discard(path)

    def resume(self, weights: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> Position:
        for leftover in self.folder.glob(".*") if ranks.is_first() else ():  # of a save that was killed
            if LEFTOVER.fullmatch(leftover.name):
                remove(leftover)
        if not (saved := self.saved()):
            return Position()
        latest = saved[-1]
        position = read_model(Position, latest / "position.json")
        self.load_weights(weights, position.step)
        if position.best_step and self._path(position.best_step) not in saved:  # deleted: the latest takes its place
            position = Position(step=position.step, best_step=position.step, has_learnt=position.has_learnt)
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in read_tensors(latest / "optimizer.safetensors").items():
            index, name = key.split(".")
            state.setdefault(int(index), {})[name] = value.clone()  # off the file, which will be pruned
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        return position

    def load_weights(self, weights: Mapping[str, Tensor], step: int) -> None:
        """Into `weights`, in place."""
        stored = read_tensors(path := self._path(step) / "model.safetensors")
        for name, weight in weights.items():
            if name not in stored or stored[name].shape != weight.shape:
                raise damaged(path, f"it has no {name} of this drafter's shape")
            weight.copy_(stored[name])

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _discard(self, path: Path) -> None:
        """Renamed first, so that a kill cannot leave half a checkpoint under a real name."""
        remove(discarded := self.folder / ".discarded")
        remove(path.rename(discarded))
