"""Speed and memory: drafthead's training steps beside speculators' and SpecForge's, and the target's passes.

    make bench ARGS="--device cuda --target config.json --vocabulary 32000"

It prints Markdown tables. Compare figures only within one run. On a CPU, memory is read from Linux's /proc.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from cases import PROMPTS, open_target
from passes import measure_extraction, measure_regeneration
from steps import PEERS, StepBenchmark, trainer_python
from tables import print_table

from drafthead.errors import InputError

MAX_PROMPTS = 2 * len(PROMPTS)  # each seed prompt is asked in two ways
PART_TITLES = {
    "step": "EAGLE-3's training step",
    "memory": "EAGLE-3 on one long document",
    "dflash": "DFlash's training step",
    "dspark": "DSpark's training step",
    "block-memory": "DSpark on one long document",
    "growth": "Growth",
    "regeneration": "Regeneration",
    "extraction": "Feature extraction",
}


def parse_args():
    """Read the command line, and refuse what cannot run here."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-like model, or its config.json")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--precision", choices=["float32", "bfloat16"], help="by default float32 on a CPU, bfloat16 on a GPU")
    add("--threads", type=int, default=torch.get_num_threads(), help="the CPU threads of each process")
    add("--parts", nargs="+", choices=PART_TITLES, default=list(PART_TITLES), help="the tables to print")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="the other trainers to compare with")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="try the compiled modes too")
    add("--rounds", type=int, default=3, help="the timings of which each figure is the median")
    add("--vocabulary", type=int, default=8192, help="the draft vocabulary")
    add("--long", type=int, default=4096, help="the tokens of the long document")
    add("--lengths", nargs="*", type=int, default=[512, 1024, 2048, 4096, 8192, 16384], help="for `growth`")
    add("--vocabularies", nargs="*", type=int, default=[8192, 32000, 151936], help="for `growth`")
    add("--depths", nargs="*", type=int, default=[3, 5, 7], help="for `growth`")
    add("--prompts", type=int, choices=range(2, MAX_PROMPTS + 1), metavar="N", default=256, help="the replies to write")
    add("--new-tokens", type=int, default=512, help="the most tokens of a reply, as in data.max_new_tokens")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here: pass --device cpu")
    if args.target.endswith(".json") and not Path(args.target).is_file():
        parser.error(f"{args.target} is not a file: give a model, or the path of its config.json")
    if missing := [name for name in args.peers if not trainer_python(name).exists()]:
        parser.error(f"{missing[0]} is not installed: run `make bench`, or leave it out with --peers")
    args.precision = args.precision or ("bfloat16" if args.device == "cuda" else "float32")
    args.device = torch.device(args.device)
    return args


def main():
    """Print a table for each part that the command line names."""
    args = parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # for the trainers' processes
    torch.set_num_threads(args.threads)
    target = open_target(args.target, args.device, args.precision)
    print(f"{args.target} on {args.device}, {args.precision}, {args.threads} threads, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder, StepBenchmark(target, Path(folder), args) as steps:
        measurements = {
            "step": lambda: steps.compare_speed("eagle3"),
            "memory": lambda: steps.compare_memory("eagle3"),
            "dflash": lambda: steps.compare_speed("dflash"),
            "dspark": lambda: steps.compare_speed("dspark"),
            "block-memory": lambda: steps.compare_memory("dspark"),
            "growth": steps.measure_growth,
            "regeneration": lambda: measure_regeneration(target, args),
            "extraction": lambda: measure_extraction(target, args),
        }
        for part in args.parts:
            print(f"\n## {PART_TITLES[part]}\n", flush=True)
            rows = measurements[part]()
            print_table(rows)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
