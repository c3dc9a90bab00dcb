"""Several commands in one launch, as starting the ranks takes longer than a tiny run. It prints what each said."""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

from drafthead.cli.main import app


def call(arguments, environment):
    """Not through `main`, which ends the process group."""
    out, err = io.StringIO(), io.StringIO()
    with patch.dict(os.environ, environment), redirect_stdout(out), redirect_stderr(err):
        code = app(arguments, standalone_mode=False)
    assert not code, (arguments, err.getvalue())
    return {"out": out.getvalue(), "err": err.getvalue()}


if __name__ == "__main__":
    said = [call(*command) for command in json.loads(sys.argv[1])]
    if os.environ["RANK"] == "0":
        print(json.dumps(said))
    sys.modules["torch.distributed"].destroy_process_group()
