"""`python -m drafthead`, the form that `accelerate launch -m` needs."""

import runpy

if __name__ == "__main__":
    runpy.run_module("drafthead.cli.main", run_name="__main__")
