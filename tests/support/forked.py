"""Run Python in a process of its own without paying for the imports, which take longer than a tiny run.

The process is forked from a server that has imported drafthead and has done nothing else. It takes signals and ends
as any other does. A test of the imports, of a real launcher, or of a variable that a library reads when it is imported
needs `runs.python` instead.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
TIMEOUT = 600
# Taken before any test changes it. The second variable makes torch look for a GPU in a way that allows a fork.
SERVER_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

_server_processes = []  # Python warns of one that is dropped while it runs
_busy_servers = set()


@cache
def fork_server(*runner, rank=0, **environment):
    """Return the connection to a server, which has one fork at a time and ends when this process does.

    `runner` are Python's arguments before the server's module. Each rank has a server of its own, so that the ranks
    hash strings differently, as real ones do.
    """
    ours, theirs = Pipe()
    with theirs:
        command = [sys.executable, "-m", *map(str, runner), "support.fork_server", str(theirs.fileno())]
        options = {"cwd": TESTS, "env": SERVER_ENVIRONMENT | environment, "pass_fds": [theirs.fileno()]}
        _server_processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))
    return ours


class Fork:
    """A running process, given Python's arguments and further environment variables. Leaving its block kills it."""

    def __init__(self, *arguments, server=None, cwd=None, **environment):
        self.arguments = list(map(str, arguments))
        self.server = server or fork_server()
        self.returncode = None
        self._folder = tempfile.TemporaryDirectory(prefix="drafthead-fork-")
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for path in self._outputs:
            path.touch()
        assert self.server not in _busy_servers, "A server has one fork at a time."
        self.server.send((self.arguments, cwd or Path.cwd(), os.environ | environment, self._outputs))
        self.pid = self.server.recv()
        _busy_servers.add(self.server)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send_signal(signal.SIGKILL)
        self.wait()
        self._folder.cleanup()

    def poll(self, seconds=0):
        """Return the exit code, or None if the process is still running after so many seconds."""
        if self.returncode is None and self.server.poll(seconds):
            self.returncode = self.server.recv()
            _busy_servers.remove(self.server)
        return self.returncode

    def wait(self, timeout=TIMEOUT):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.arguments, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):  # it has just ended
                os.kill(self.pid, number)

    def written(self):
        """Return what the process has written so far, to standard output and to standard error."""
        return [path.read_text() for path in self._outputs]

    def finished(self):
        """Wait for the end, and return the exit code with what the process wrote."""
        return subprocess.CompletedProcess(self.arguments, self.wait(), *self.written())


def forked(*arguments, **options):
    """Run a `Fork` to its end, and return the finished process."""
    with Fork(*arguments, **options) as fork:
        return fork.finished()


def wait_for_all(forks):
    """Return the exit codes once all have succeeded, or one has failed, or time is up. One still running has None."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        exit_codes = [fork.poll(0.05) for fork in forks]
        if any(exit_codes) or None not in exit_codes or time.monotonic() > deadline:
            return exit_codes
