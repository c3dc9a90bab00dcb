"""The script that compares training settings."""

import pytest

from support.forked import forked
from support.runs import ROOT

NO_GAIN = "+0.000 (+0.000 to +0.000)"


@pytest.mark.slow
def test_the_ablation_compares_arms_with_the_first(recipe_file, tmp_path):
    arms = ["--arms", "plain", "muon", "--arm", "again", "train.seed=0", "--arm", "taps", "drafter.taps=[1]"]
    arms += ["--arm", "few tokens", "drafter.vocab_size=4"]
    result = forked(ROOT / "benchmarks/ablation.py", recipe_file, f"output={tmp_path}", *arms)
    assert result.returncode == 0, result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    gains = {name: gain for name, _, _, gain, _ in rows}
    assert list(gains) == ["plain", "muon", "again", "taps", "few tokens"]
    assert gains["plain"] == NO_GAIN
    assert gains["again"] == NO_GAIN
    assert gains["few tokens"].startswith("-")
