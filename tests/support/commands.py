"""python -m support.commands JSON: run several commands in one launch, and print what each wrote.

Starting the ranks takes longer than a tiny run. The JSON is a list of [arguments, environment]. Of arguments that
begin with `stop=N`, the second rank alone gets SIGTERM as training step N begins.
"""

import io
import json
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest
import torch

from drafthead.cli.main import app
from drafthead.models import ranks
from drafthead.signals import Stopped
from drafthead.train.sharded_tensors import local_part
from drafthead.train.trainer import Trainer
from support.runs import at_step


def run_command(arguments, environment):
    """Run one command, and return its output. It bypasses `main`, which would end the process group."""
    out = io.StringIO()
    err = io.StringIO()
    with patch.dict(os.environ, environment), redirect_stdout(out), redirect_stderr(err):
        exit_code = app(arguments, standalone_mode=False)
    assert not exit_code, (arguments, err.getvalue())
    return {"out": out.getvalue(), "err": err.getvalue()}


def run_on_rank(arguments, environment):
    """Run one command. Return its output, and the share of a training's weights and moments that this rank held."""
    print("Running", *arguments, file=sys.stderr, flush=True)  # so that a hang shows its case
    held = {}
    save = Trainer._save

    def measure_and_save(trainer, wait):
        moments = [tensor for state in trainer.optimizer.state.values() for tensor in state.values()]
        tensors = [*trainer.objective.parameters(), *moments]
        held["share"] = sum(local_part(tensor).numel() for tensor in tensors) / sum(map(torch.numel, tensors))
        save(trainer, wait)

    with patch.object(Trainer, "_save", measure_and_save):
        if not arguments[0].startswith("stop="):
            return run_command(arguments, environment) | held
        step = int(arguments[0].removeprefix("stop="))
        with at_step(step, lambda: ranks.is_first() or signal.raise_signal(signal.SIGTERM)), pytest.raises(Stopped):
            run_command(arguments[1:], environment)
        return held


if __name__ == "__main__":
    outputs = [run_on_rank(arguments, environment) for arguments, environment in json.loads(sys.argv[1])]
    if os.environ["RANK"] == "0":
        print(json.dumps(outputs))
