"""`make test-gpu`, rehearsed on the simulated device with a tiny target."""

import json
import re

import pytest

from support import tiny
from support.cuda import NEEDS_SIMULATION, simulated
from support.runs import ROOT, python

SCRIPT = ROOT / "benchmarks/gpu/run.py"
GPU_MARK = re.compile(r"marks?\s*=\s*ON_GPU|mark\.gpu")


@pytest.mark.slow
@NEEDS_SIMULATION
@pytest.mark.usefixtures("target_folder", "small_folder")
def test_the_gpu_tests_pass(shared_folder):
    """Whole runs are left out: they have simulated twins, and compiling needs a real device."""
    options = ["-m", "gpu", "-k", "not test_runs and not compiled_run", "-q", "-p", "no:cacheprovider"]
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if GPU_MARK.search(path.read_text())]
    # As one more worker, it finds the models that these tests have made.
    done = simulated("pytest", *options, f"--basetemp={shared_folder / 'gpu'}", *files, PYTEST_XDIST_WORKER="gpu")
    assert done.returncode == 0, done.stdout
    assert re.search(r"^\d+ passed, \d+ deselected", done.stdout, re.MULTILINE), done.stdout


@pytest.mark.slow
@NEEDS_SIMULATION
def test_the_measurements_fill_one_json_file(tmp_path):
    tiny.random_model(head_dim=16).config.save_pretrained(tmp_path)
    sizes = "--length 32 --batch-tokens 128 --steps 4 --prompts 6 --new-tokens 8 --batches 1 2 --depths 1 3"
    options = ["--target", tmp_path / "config.json", "--output", tmp_path / "gpu.json", "--no-tests"]
    done = simulated(SCRIPT, *options, *sizes.split())
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert results["data_sheet"] == "H100"
    assert results["failed"] == []
    assert results["live"]["packed"]
    for features in ("live", "cached"):
        assert results[features]["features"] == features
        for key in ("tokens_per_second", "planned_tokens_per_second", "share_of_peak", "peak_bytes", "planned_bytes"):
            assert results[features][key] > 0, key
    assert results["replies"]["replies"] == 6
    assert results["replies"]["fused"]
    assert results["replies"]["replies_per_second"] > 0
    passes = [(row["batch"], row["depth"]) for row in results["verification"]]
    assert passes == [(batch, depth) for batch in (1, 2) for depth in (0, 1, 3)]
    for row in results["verification"]:
        assert row["seconds"] > 0
        assert row["model_seconds"] > 0


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    done = python(SCRIPT, "--output", tmp_path / "gpu.json", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "no CUDA device" in done.stderr
    assert not list(tmp_path.iterdir())
