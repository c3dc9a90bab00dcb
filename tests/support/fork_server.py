"""python -m support.fork_server DESCRIPTOR: import the large libraries once, and fork a process for each request.

`support/forked.py` is the client. For each request it is sent the process's id, and later its exit code.
"""

import gc
import os
import runpy
import sys
import tempfile
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

# What nearly every run imports, at its start or later.
PRELOADED = [
    "drafthead.cli.main",
    "drafthead.cli.pipeline",
    "drafthead.cli.summaries",
    "matplotlib.backends.backend_svg",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
]


def serve(connection):
    """Fork for one request after another, until the client ends. It returns only in a fork, with that one's request."""
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        child = os.fork()
        if child == 0:
            connection.close()
            return request
        connection.send(child)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def enter(cwd, environment, outputs):
    """Give this process what a new one would have started with."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, start=1):
        with path.open("wb") as file:
            os.dup2(file.fileno(), descriptor)
    tempfile.tempdir = None
    # Python's own generator is seeded anew in a fork, and these are not.
    torch.default_generator.seed()
    np.random.seed()


def run(arguments):
    """Do what Python does with these arguments."""
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path[0] = str(Path.cwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.path[0] = str(Path.cwd())
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv = arguments
            sys.path[0] = str(Path(script).parent)
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    gc.freeze()  # a collection in a fork would otherwise search all this, and so copy its pages
    gc.enable()
    arguments, *surroundings = serve(Connection(int(sys.argv[1])))
    enter(*surroundings)
    run(arguments)
