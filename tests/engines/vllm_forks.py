"""Run several `vllm serve` commands as engines without a server, in vLLM's own Python.

Importing vLLM takes longer than a small target does, so it is imported once, and each case runs in a fork.
"""

import json
import multiprocessing
import shlex
import sys
from pathlib import Path

from vllm import LLM, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

SMALL_AND_EXACT = "--dtype float32 --enforce-eager --max-num-seqs 8"


def start_engine(command, cache_bytes=10**8):
    """Return the engine of a `vllm serve` command. Its worker is in this process."""
    _, _, target, *flags = shlex.split(command)
    flags += [*SMALL_AND_EXACT.split(), "--kv-cache-memory-bytes", str(cache_bytes)]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", target, *flags])
    return LLM.from_engine_args(EngineArgs.from_cli_args(arguments))


def count_rounds(engine):
    """Return the number of rounds in which the engine has verified drafts."""
    (rounds,) = (metric.value for metric in engine.get_metrics() if metric.name == "vllm:spec_decode_num_drafts")
    return rounds


def run_cases(serve):
    """Write `serve(case)` to FOLDER/NAME.json for each case in FOLDER/cases.json. FOLDER is the script's argument."""
    folder = Path(sys.argv[1])

    def write_result(name, case):
        (folder / f"{name}.json").write_text(json.dumps(serve(case)))

    for name, case in json.loads((folder / "cases.json").read_text()).items():
        process = multiprocessing.get_context("fork").Process(target=write_result, args=(name, case))
        process.start()
        process.join()
