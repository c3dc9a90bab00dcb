"""python -m support.toy_training RECIPE OVERRIDES: run `drafthead.train` with the toy method registered."""

import runpy

from support.toy_method import toy_method

if __name__ == "__main__":
    with toy_method():
        runpy.run_module("drafthead.train", run_name="__main__")
