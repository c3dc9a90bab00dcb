"""`accelerate launch -m drafthead.train RECIPE` is `drafthead train RECIPE` on every rank."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    runpy.run_module("drafthead", run_name="__main__")
