"""Run drafthead in other processes, disturb a training, and read what a run leaves."""

import json
import os
import socket
import subprocess
import sys
import tarfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from drafthead.configs.methods import METHODS
from drafthead.data.shards import DataFolder
from drafthead.train.trainer import Trainer
from drafthead.train.validation import Validation
from support.forked import Fork, fork_server, wait_for_all

ROOT = Path(__file__).resolve().parents[2]
# The overrides for each way of training, by name.
VARIANTS = {method: [f"drafter.method={method}"] for method in METHODS}
VARIANTS["joint"] = ["drafter.method=medusa", "train.joint={rank: 4, heads_first: 0.2, head_weight: 0.3}"]
VARIANTS["lora"] = ["drafter.method=draft_model", "train.lora={rank: 4}"]
RANK_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TIMED_METRICS = ("tokens_per_second", "flops_per_second", "mfu")


def python(*arguments, cwd=None, **environment):
    """Run Python with these arguments and further environment variables, and return the finished process."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def free_port():
    """Return a port of this machine on which nothing listens."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(module, *arguments):
    """Return Python's arguments and the environment variables with which torchrun runs a module on two ranks."""
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", *options, "-m", module, *map(str, arguments)], RANK_ENVIRONMENT


def on_two_ranks(module, *arguments, **environment):
    """Run a module on two forked ranks, require that both succeed, and return their `stdout` and `stderr`."""
    environment |= RANK_ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    servers = [fork_server(), fork_server(rank=1)]
    with ExitStack() as stack:
        forks = []
        for rank, server in enumerate(servers):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            fork = Fork("-m", module, *arguments, server=server, cwd=ROOT / "tests", **environment, **place)
            forks.append(stack.enter_context(fork))
        exit_codes = wait_for_all(forks)
        stdout, stderr = map("".join, zip(*(fork.written() for fork in forks), strict=True))
    assert exit_codes == [0, 0], stderr
    return SimpleNamespace(stdout=stdout, stderr=stderr)


def in_one_launch(commands):
    """Run each (arguments, environment) of `drafthead` on the same two ranks, and return each one's `out` and `err`."""
    encoded = json.dumps([(list(map(str, arguments)), environment) for arguments, environment in commands])
    outputs = json.loads(on_two_ranks("support.commands", encoded).stdout)
    return [SimpleNamespace(**output) for output in outputs]


def last_weights(output):
    """Return the weights of a run's latest checkpoint."""
    return load_file(max(Path(output).glob("checkpoints/step-*")) / "model.safetensors")


def metrics(output):
    """Return the lines of a run's `metrics.jsonl`."""
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def curve(output):
    """Return a run's metrics without those that depend on the clock."""
    lines = metrics(output)
    for line in lines:
        for key in TIMED_METRICS:
            line.pop(key, None)
    return lines


def assert_same_training(output, other_output):
    """Assert that two runs differ only by the order of summation.

    Adam hides the gradient's scale, so its logged norm is compared too.
    """
    validation_differs = []
    for line, other_line in zip(curve(output), curve(other_output), strict=True):
        # These figures count tokens, so they are equal or differ by a whole token.
        counted = [
            key for key in line if key.startswith("validation/") and key not in ("validation/kl", "validation/loss")
        ]
        if counted:
            validation_differs.append([line.pop(key) for key in counted] != [other_line.pop(key) for key in counted])
        for key in [key for key in line if key.startswith("accuracy/")]:  # one token, in a short step
            assert line.pop(key) == pytest.approx(other_line.pop(key), abs=0.1)
        assert line == pytest.approx(other_line, rel=1e-3, abs=1e-6)
    assert len(validation_differs) > 1
    assert sum(validation_differs) <= 1  # rounding may tip a near-tie between two proposals
    for weight, other_weight in zip(last_weights(output).values(), last_weights(other_output).values(), strict=True):
        # Only on average, as Adam turns the rounding of a gradient near zero into a whole step.
        # Rounding can also rotate the principal axes in EAGLE-3's fit. The bound is a tenth of one step.
        assert (weight - other_weight).float().abs().mean() < 2e-4


def contents(folder):
    """Return the bytes of every file under a folder, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_json(path, **changes):
    """Change keys of a JSON file. A value of `...` removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def fake_validation(monkeypatch, rounds_at):
    """Make each validation find one document, whose rounds `rounds_at` returns for the step."""

    def validation(trainer):
        return Validation([rounds_at(trainer.position.step)], [[0.0] * trainer.depth], [[1] * trainer.depth])

    monkeypatch.setattr(Trainer, "validation", validation)


class Killed(BaseException):
    """Stands for the death of the process. No `except Exception` catches it."""


@contextmanager
def at_step(step, action):
    """Call `action` as this training step begins."""
    train_step = Trainer._train_step

    def disturbed_step(trainer, *arguments):
        if trainer.position.step == step:
            action()
        return train_step(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_train_step", disturbed_step)
        yield


@contextmanager
def dying_at(step):
    """Expect the block to train, and kill it as it begins this step."""

    def die():
        raise Killed

    with at_step(step, die), pytest.raises(Killed):
        yield


def training_prompts(run, target):
    """Return a run's first prompts, decoded from its prepared tokens, so that they come from no code under test."""
    prompts = []
    for shard in DataFolder(run / "data").shards("train"):
        for document in shard.documents():
            text = target.tokenizer.decode(document.tokens.tolist())
            prompts.append(text.removeprefix("<|user|>").partition("<|end|>")[0])
    return prompts


def unpack_release_runs(folder):
    """Put the first release's runs, with their target, prompts and recipe, in this folder."""
    with tarfile.open(ROOT / "tests/release/runs.tar.xz") as archive:
        for member in archive:
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            content = archive.extractfile(member).read()
            if path.suffix != ".safetensors":
                content = content.replace(b"@FOLDER@", bytes(folder))
            path.write_bytes(content)
