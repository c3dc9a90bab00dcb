"""Run the `gpu` tests, then measure drafthead on this GPU with a random target, and write one JSON file.

    make test-gpu ARGS="--output gpu.json"

It needs no network. The default target has Llama-3.1-8B's shape, and takes 32 GB of the GPU and 30 GB in TMPDIR.
A part that fails is recorded, the others still run, and the exit code is 1.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import traceback
from functools import cache, partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # before transformers reads it

import measurements
import torch
import transformers
from inputs import write_conversations, write_target

from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.sections.target import TargetSettings
from drafthead.files import write_json
from drafthead.models.device import free_memory
from drafthead.models.target.model import load_target

HERE = Path(__file__).resolve().parent


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, default=Path("runs/gpu.json"), help="default: %(default)s")
    add("--target", type=Path, default=HERE / "llama-8b.json", help="the config.json of another shape")
    add("--data-sheet", choices=ACCELERATORS, help="the accelerator to compare with; by default from the GPU's name")
    add("--tests", action=argparse.BooleanOptionalAction, default=True, help="run the `gpu` tests first")
    add("--length", type=int, default=512, help="the mean tokens of a document, and the context of a verification")
    add("--batch-tokens", type=int, default=32768, help="the tokens of a training step")
    add("--steps", type=int, default=8, help="the training steps, of which the second half is timed")
    add("--prompts", type=int, default=512, help="the replies to write")
    add("--new-tokens", type=int, default=512, help="the longest of them")
    add("--batches", nargs="+", type=int, default=[1, 8, 32, 64, 128], help="the requests that are verified at once")
    add("--depths", nargs="+", type=int, default=[1, 3, 5, 7], help="the drafts that are verified for each")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device here. `make test` rehearses this on a simulated one")
    if not given.target.is_file():
        parser.error(f"{given.target} is not a file: give the path of a config.json")
    if given.steps < 2:
        parser.error("--steps must be at least 2, as the first half only warms up")
    words = torch.cuda.get_device_name().replace("-", " ").split()
    given.data_sheet = given.data_sheet or next((name for name in ACCELERATORS if name in words), None)
    return given


def run_tests():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-n", "logical", "--maxprocesses", "8"]
    subprocess.run(command, cwd=HERE.parents[1], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return "passed"


def main():
    given = arguments()
    results = {"device": torch.cuda.get_device_name(), "data_sheet": given.data_sheet, "target": given.target.name}
    results |= {"torch": torch.__version__, "transformers": transformers.__version__, "failed": [], "seconds": {}}
    write_json(given.output, results)  # a path that cannot be written fails now

    def record(name, measure):
        started = time.perf_counter()
        try:
            results[name] = measure()
        except Exception as error:
            traceback.print_exc()
            results[name] = {"error": repr(error)}
            results["failed"].append(name)
        results["seconds"][name] = time.perf_counter() - started
        free_memory()
        write_json(given.output, results)
        print(f"{name}: {results[name]}", flush=True)

    if given.tests:
        record("tests", run_tests)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        vocab_size = write_target(folder / "target", given.target)
        free_memory()
        two_steps = 2 * given.batch_tokens // given.length  # they are repeated, which keeps the cache small
        write_conversations(folder / "conversations.jsonl", vocab_size, two_steps, given.length)
        for features in ("live", "cached"):
            record(features, partial(measurements.training, folder, features, given))
        target = cache(partial(load_target, TargetSettings(model=str(folder / "target"))))
        record("replies", lambda: measurements.replies(target(), given))
        record("verification", lambda: measurements.verification(target(), given))
    print(f"Wrote {given.output}")
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
