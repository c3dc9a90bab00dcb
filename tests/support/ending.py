"""python -m support.ending FOLDER EXIT_CODE: on two ranks, write down the gloo threads that are alive at exit.

Rank 1 ends with the exit code. If that is a failure, rank 0 is waiting for it at the time.
"""

import atexit
import json
import os
import sys
from pathlib import Path


def gloo_threads():
    names = [(thread / "comm").read_text().strip() for thread in Path("/proc/self/task").iterdir()]
    return [name for name in names if "gloo" in name]


def write_report(path, threads):
    threads["at_exit"] = gloo_threads()
    path.write_text(json.dumps(threads))


if __name__ == "__main__":
    report = Path(sys.argv[1]) / f"rank-{os.environ['RANK']}.json"
    exit_code = int(sys.argv[2])
    threads = {}
    # Handlers run last to first, so this one must be registered before drafthead is imported.
    atexit.register(write_report, report, threads)

    from drafthead.models import ranks

    ranks.wait()
    threads["at_work"] = gloo_threads()
    if ranks.index() == 1:
        sys.exit(exit_code)
    if exit_code:
        ranks.wait()
