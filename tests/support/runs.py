"""Run drafthead in other processes, and read what a run leaves."""

import json
import os
import socket
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from drafthead.data.shards import DataFolder
from drafthead.models.drafters.registry import METHODS
from drafthead.train.trainer import Trainer

ROOT = Path(__file__).resolve().parents[2]
VARIANTS = {method: [f"drafter.method={method}"] for method in METHODS}
VARIANTS["joint"] = ["drafter.method=medusa", "train.joint={rank: 4, heads_first: 0.2, head_weight: 0.3}"]
VARIANTS["lora"] = ["drafter.method=draft_model", "train.lora={rank: 4}"]


def python(*arguments, cwd=None, **environment):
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
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(module, *arguments):
    """Python's arguments and environment for two ranks."""
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return ["-m", "torch.distributed.run", *options, "-m", module, *map(str, arguments)], environment


def on_two_ranks(module, *arguments, **more):
    command, environment = launcher(module, *arguments)
    done = python(*command, cwd=ROOT / "tests", **environment, **more)
    assert done.returncode == 0, done.stderr
    return done


def in_one_launch(commands):
    """Run each (arguments, environment) of `drafthead` on the same two ranks. Gives their `out` and `err`."""
    given = json.dumps([(list(map(str, arguments)), environment) for arguments, environment in commands])
    return [SimpleNamespace(**said) for said in json.loads(on_two_ranks("support.commands", given).stdout)]


def last_weights(output):
    return load_file(max(Path(output).glob("checkpoints/step-*")) / "model.safetensors")


def metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def curve(output):
    timed = "tokens_per_second", "flops_per_second", "mfu"
    return [{key: value for key, value in line.items() if key not in timed} for line in metrics(output)]


def assert_same_training(one, other):
    """Up to the order of summation. Adam hides the gradient's scale, so its logged norm is compared too."""
    flips = []
    for ours, theirs in zip(curve(one), curve(other), strict=True):
        if counted := [key for key in ours if key.startswith("validation/") and key != "validation/kl"]:
            flips.append([ours.pop(key) for key in counted] != [theirs.pop(key) for key in counted])
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)
    assert sum(flips) <= 1 < len(flips)  # rounding may tip a near-tie between two proposals
    for ours, theirs in zip(last_weights(one).values(), last_weights(other).values(), strict=True):
        # On average: Adam turns the rounding of a gradient near zero into a whole step.
        assert (ours - theirs).float().abs().mean() < 2e-5


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit_json(path, **changes):
    """A value of `...` removes its key."""
    keys = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in keys.items() if value is not ...}))


class Killed(BaseException):
    pass


@contextmanager
def at_step(step, action):
    """Call `action` as this step begins."""
    train_step = Trainer._train_step

    def disturbed(trainer, *arguments):
        if trainer.position.step == step:
            action()
        return train_step(trainer, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_train_step", disturbed)
        yield


@contextmanager
def dying_at(step):
    """Expect the block to train, and kill it as it begins this step."""

    def die():
        raise Killed

    with at_step(step, die), pytest.raises(Killed):
        yield


def training_prompts(run, target):
    """Read them back from the prepared tokens, so that they do not come from the code under test."""
    documents = [document for shard in DataFolder(run / "data").shards("train") for document in shard.documents()]
    texts = [target.tokenizer.decode(document.tokens.tolist()) for document in documents]
    return [text.removeprefix("<|user|>").partition("<|end|>")[0] for text in texts]


def unpack_release_runs(folder):
    """Put the first release's runs, with their target, prompts and recipe, in this folder."""
    with tarfile.open(ROOT / "tests/release/runs.tar.xz") as archive:
        for member in archive:
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            held = archive.extractfile(member).read()
            path.write_bytes(held if path.suffix == ".safetensors" else held.replace(b"@FOLDER@", bytes(folder)))
