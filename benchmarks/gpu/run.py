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

import torch
import transformers
from inputs import write_conversations, write_target
from measurements import measure_replies, measure_training, measure_verification

from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.methods import METHODS
from drafthead.configs.sections.target import TargetSettings
from drafthead.files import write_json
from drafthead.models.device import free_memory
from drafthead.models.target.model import load_target

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
TRAINED_METHODS = [name for name, spec in METHODS.items() if not spec.starts_from_language_model]


class Report:
    """The JSON file of results. It is written again after each part, so that a crash loses no finished part."""

    def __init__(self, args):
        self.path = args.output
        self.results = {
            "device": torch.cuda.get_device_name(),
            "data_sheet": args.data_sheet,
            "target": args.target.name,
            "method": args.method,
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "failed": [],
            "seconds": {},
        }
        write_json(self.path, self.results)  # a path that cannot be written fails before any work

    def record(self, name, measure):
        """Call `measure`, and save under this name what it returns or the error that it raises."""
        started = time.perf_counter()
        try:
            self.results[name] = measure()
        except Exception as error:
            traceback.print_exc()
            self.results[name] = {"error": repr(error)}
            self.results["failed"].append(name)
        self.results["seconds"][name] = time.perf_counter() - started
        free_memory()
        write_json(self.path, self.results)
        print(f"{name}: {self.results[name]}", flush=True)


def parse_args():
    """Read the command line, and refuse what cannot run here."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, default=Path("runs/gpu.json"), help="default: %(default)s")
    add("--target", type=Path, default=HERE / "llama-8b.json", help="the config.json of another shape")
    add("--data-sheet", choices=ACCELERATORS, help="the accelerator to compare with; by default from the GPU's name")
    add("--method", choices=TRAINED_METHODS, default="eagle3", help="the drafter to train; default: %(default)s")
    add("--tests", action=argparse.BooleanOptionalAction, default=True, help="run the `gpu` tests first")
    add("--length", type=int, default=512, help="the mean tokens of a document, and the context of a verification")
    add("--batch-tokens", type=int, default=32768, help="the tokens of a training step")
    add("--steps", type=int, default=8, help="the training steps, of which the second half is timed")
    add("--prompts", type=int, default=512, help="the replies to write")
    add("--new-tokens", type=int, default=512, help="the tokens of the longest reply")
    add("--batches", nargs="+", type=int, default=[1, 8, 32, 64, 128], help="the requests that are verified at once")
    add("--depths", nargs="+", type=int, default=[1, 3, 5, 7], help="the drafts that are verified per request")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device here. `make test-all` rehearses this on a simulated one")
    if not args.target.is_file():
        parser.error(f"{args.target} is not a file: give the path of a config.json")
    if args.steps < 2:
        parser.error("--steps must be at least 2, as the first half only warms up")
    args.data_sheet = args.data_sheet or data_sheet_of_this_gpu()
    return args


def data_sheet_of_this_gpu():
    """Return the known accelerator whose name is a word of this GPU's name, or None if there is none."""
    words = torch.cuda.get_device_name().replace("-", " ").split()
    return next((name for name in ACCELERATORS if name in words), None)


def run_tests():
    """Run the tests that are marked `gpu`, and raise an error if one fails."""
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-n", "logical", "--maxprocesses", "8"]
    subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return "passed"


def record_measurements(report, folder, args):
    """Write a target and conversations into the folder, and record each measurement on them."""
    vocab_size = write_target(folder / "target", args.target)
    free_memory()
    # There are conversations for only two steps. Training repeats them, which keeps the feature cache small.
    num_conversations = 2 * args.batch_tokens // args.length
    write_conversations(folder / "conversations.jsonl", vocab_size, num_conversations, args.length)
    for features in ("live", "cached"):
        report.record(features, partial(measure_training, folder, features, args))

    @cache
    def loaded_target():  # called inside a part, so that a failure to load is recorded too
        return load_target(TargetSettings(model=str(folder / "target")))

    report.record("replies", lambda: measure_replies(loaded_target(), args))
    report.record("verification", lambda: measure_verification(loaded_target(), args))


def main():
    """Run the tests and the measurements, and return the exit code."""
    args = parse_args()
    report = Report(args)
    if args.tests:
        report.record("tests", run_tests)
    with tempfile.TemporaryDirectory() as folder:
        record_measurements(report, Path(folder), args)
    print(f"Wrote {args.output}")
    return 1 if report.results["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
