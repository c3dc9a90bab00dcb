"""python -m support.killer KILLS RECIPE FOLDER: kill -9 `drafthead run` at random moments, and let it finish.

Start it with `forked`, so that the kills fall on the work and not on imports. Runs go to FOLDER/0 (undisturbed),
FOLDER/1 and so on, until that many kills have hit a living process. It prints what each kill left in its folder.
"""

import json
import os
import random
import signal
import sys
import time
from itertools import count
from pathlib import Path

from drafthead.cli.main import main
from drafthead.configs.loader import load_recipe
from drafthead.train.warm_start import plan_run


def run_in_child(arguments, kill_after=None):
    """Run `drafthead run` in a forked process, kill it after so many seconds, and return whether it finished first."""
    child = os.fork()
    if child == 0:
        os.dup2(2, 1)  # standard output is for the parent's JSON
        sys.argv = ["drafthead", "run", *arguments]
        try:
            main()
        except SystemExit as stop:
            os._exit(stop.code or 0)
        os._exit(1)
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    exit_code = os.waitstatus_to_exitcode(status)
    assert exit_code in (0, -signal.SIGKILL), exit_code
    return exit_code == 0


def seconds_to_run(arguments):
    """Return how long an undisturbed run takes."""
    started = time.monotonic()
    run_in_child(arguments)
    return time.monotonic() - started


def kill_runs(num_kills, recipe_arguments, folder):
    """Kill and resume runs until enough kills have hit, and return the names that each left in its run folder."""
    undisturbed = [*recipe_arguments, f"output={folder / '0'}"]
    whole_seconds = seconds_to_run(undisturbed)
    idle_seconds = seconds_to_run(undisturbed)  # now there is nothing left to do
    rng = random.Random(0)
    names_after_kills = []
    for run_number in count(1):
        output = folder / str(run_number)
        arguments = [*recipe_arguments, f"output={output}"]
        while not run_in_child(arguments, kill_after=rng.uniform(idle_seconds / 2, idle_seconds + whole_seconds / 3)):
            names_after_kills.append(sorted(path.name for path in output.glob("[!.]*")))
            if len(names_after_kills) == num_kills:
                run_in_child(arguments)
                return names_after_kills


if __name__ == "__main__":
    kills, recipe, folder, *overrides = sys.argv[1:]
    plan_run(load_recipe(recipe, overrides))  # transformers imports a model's code at its first use
    print(json.dumps(kill_runs(int(kills), [recipe, *overrides], Path(folder))))
