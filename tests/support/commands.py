"""python -m support.commands JSON: run several commands in one launch, and print what each wrote.

Starting the ranks takes longer than a tiny run. The JSON is a list of [arguments, environment].
"""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

from drafthead.cli.main import app


def run_command(arguments, environment):
    """Run one command, and return its output. It bypasses `main`, which would end the process group."""
    out = io.StringIO()
    err = io.StringIO()
    with patch.dict(os.environ, environment), redirect_stdout(out), redirect_stderr(err):
        exit_code = app(arguments, standalone_mode=False)
    assert not exit_code, (arguments, err.getvalue())
    return {"out": out.getvalue(), "err": err.getvalue()}


if __name__ == "__main__":
    outputs = [run_command(arguments, environment) for arguments, environment in json.loads(sys.argv[1])]
    if os.environ["RANK"] == "0":
        print(json.dumps(outputs))
