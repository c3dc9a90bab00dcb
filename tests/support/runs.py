"""Run drafthead in other processes, and read what a run leaves."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file

from drafthead.train.loop import Trainer

ROOT = Path(__file__).resolve().parents[2]


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_two_ranks(module, *arguments):
    port = free_port()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = python(*launcher, "-m", module, *arguments, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback)
    assert done.returncode == 0, done.stderr
    return done


def last_weights(output):
    return load_file(max(Path(output).glob("checkpoints/step-*")) / "model.safetensors")


def metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    keys = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in keys.items() if value is not ...}))


class Killed(BaseException):
    pass


@contextmanager
def dying_at(step):
    """Expect the block to train, and kill it as it begins this step."""
    train_step = Trainer._train_step

    def mortal(trainer, *arguments):
        if trainer.position.step == step:
            raise Killed
        return train_step(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Trainer, "_train_step", mortal)
        yield
