import sys

import pytest

from support import tiny
from support.runs import ROOT, python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
def test_the_benchmark_runs_on_a_random_target_of_a_given_shape(tmp_path):
    """It judges no speed, and leaves out the peers."""
    tiny.random_model().config.save_pretrained(tmp_path)
    sizes = "--vocabulary 64 --long 1100 --lengths 64 128 --vocabularies 500 --depths 2 --prompts 4 --new-tokens 6"
    options = ["--target", tmp_path / "config.json", "--device", "cpu", "--peers", "--no-compile", "--rounds", "1"]
    done = python(ROOT / "benchmarks/speed/run.py", *options, *sizes.split())
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\n## ") == 8
    assert "Error" not in done.stdout
    assert done.stdout.count("| drafthead | trained head |") == 5
    assert done.stdout.count("| drafthead | frozen head, small passes |") == 3
    assert "| vocabulary | 500 |" in done.stdout
    assert done.stdout.count("| 4 of 4 |") == 2
