import json

import pytest

from drafthead.eval.speedup import timing
from support.runs import metrics

pytestmark = [pytest.mark.real_model, pytest.mark.slow]


def test_the_quickstart_small(cli, tmp_path, monkeypatch):
    # Each kind of pass is still timed, but nothing here needs the times to be steady.
    monkeypatch.setattr(timing, "MAX_REPEATS", 1)
    monkeypatch.setattr(timing, "MAX_CONCURRENCY", 1)
    data = ["data.max_samples=24", "data.validation_samples=2", "data.max_new_tokens=32"]
    rest = ["train.batch_tokens=256", "eval.limit=4", "eval.max_new_tokens=32", "tracking.wandb=off"]
    result = cli("run", "quickstart", *data, *rest, f"output={tmp_path}")
    assert result.code == 0, result.err
    assert "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct" in result.out
    first, *_, last = metrics(tmp_path)
    assert max(first["loss"], last["loss"]) < 4  # from the first step, as the first weights are fitted
    replayed = json.loads((tmp_path / "eval/eval.json").read_text())
    assert replayed["acceptance_length"] > 1
    options = ["--limit", 4, "--max-new-tokens", 32, "--accelerator", "H100"]  # the run has timed this machine
    decoded = cli("eval", tmp_path / "export/vllm", *options, "--decode", "--json")
    assert json.loads(decoded.out)["by_task"] == replayed["by_task"]
