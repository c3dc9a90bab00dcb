"""Speed and memory: drafthead's EAGLE-3 training step beside speculators' and SpecForge's, and the target's passes.

    make bench ARGS="--device cuda --target config.json --vocabulary 32000"

It prints Markdown tables. Only figures of one run compare. On a CPU, memory is read from Linux's /proc.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from cases import PROMPTS, open_target
from passes import extraction, regeneration
from steps import MODES, Steps, peer_python
from tables import print_table

from drafthead.errors import InputError

PARTS = {
    "step": "The training step",
    "memory": "One long document",
    "growth": "Growth",
    "regeneration": "Regeneration",
    "extraction": "Feature extraction",
}


def parse_args():
    """Read the command line, and refuse what cannot run here."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    peers = list(MODES)[1:]
    add("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-like model, or its config.json")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--precision", choices=["float32", "bfloat16"], help="by default float32 on a CPU, bfloat16 on a GPU")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--peers", nargs="*", choices=peers, default=peers)
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="try the compiled modes too")
    add("--rounds", type=int, default=3)
    add("--vocabulary", type=int, default=8192, help="the draft vocabulary")
    add("--long", type=int, default=4096, help="the tokens of the long document")
    add("--lengths", nargs="*", type=int, default=[512, 1024, 2048, 4096, 8192, 16384])
    add("--vocabularies", nargs="*", type=int, default=[8192, 32000, 151936])
    add("--depths", nargs="*", type=int, default=[3, 5, 7])
    add("--prompts", type=int, choices=range(2, 2 * len(PROMPTS) + 1), metavar="N", default=256)
    add("--new-tokens", type=int, default=512, help="the default of data.max_new_tokens")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here: pass --device cpu")
    if args.target.endswith(".json") and not Path(args.target).is_file():
        parser.error(f"{args.target} is not a file: give a model, or the path of its config.json")
    if missing := [name for name in args.peers if not peer_python(name).exists()]:
        parser.error(f"{missing[0]} is not installed: run `make bench`, or leave it out with --peers")
    args.precision = args.precision or ("bfloat16" if args.device == "cuda" else "float32")
    args.device = torch.device(args.device)
    return args


def main():
    args = parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # for the trainers' processes
    torch.set_num_threads(args.threads)
    target = open_target(args.target, args.device, args.precision)
    print(f"{args.target} on {args.device}, {args.precision}, {args.threads} threads, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder, Steps(target, Path(folder), args) as steps:
        parts = {
            "step": steps.compare,
            "memory": steps.long_document,
            "growth": steps.growth,
            "regeneration": lambda: regeneration(target, args),
            "extraction": lambda: extraction(target, args),
        }
        for part in args.parts:
            print(f"\n## {PARTS[part]}\n", flush=True)
            print_table(parts[part]())


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
