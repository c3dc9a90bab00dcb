"""Run several commands on a CUDA device, and print what each said. Under the simulation, also what it launched.

A command line that begins with `kill=N` is killed as its training step N begins.
"""

import json
import sys
from contextlib import nullcontext

from drafthead.models.device import process_state
from support.commands import run_command
from support.runs import dying_at

simulation = sys.modules.get("support.simulated_cuda")


def run(arguments):
    if arguments[0].startswith("kill="):
        with dying_at(int(arguments[0].removeprefix("kill="))):
            run_command(arguments[1:], {})
        return {}
    with simulation.counting() if simulation else nullcontext() as tally:
        said = run_command(arguments, {})
    if not tally:
        return said
    counts = {"flash": tally.operators["_flash_attention_forward"], "overlapped_bytes": tally.overlapped_bytes}
    return (
        said | counts | {"launches": tally.launches, "threads": sorted(tally.threads), "devices": sorted(tally.devices)}
    )


if __name__ == "__main__":
    assert process_state().device.type == "cuda"
    print(json.dumps(list(map(run, json.loads(sys.argv[1])))))
