"""What a step for an 8B target asks of a GPU. These are counts, not times."""

import json

import pytest

from support.cuda import NEEDS_SIMULATION, last_json, simulated

pytestmark = [NEEDS_SIMULATION, pytest.mark.slow]
CASES = [(8, 512), (32, 128), (128, 32)]  # documents, and the tokens of each


def test_a_live_step_keeps_to_its_budgets_however_many_documents(tmp_path):
    steps = last_json(simulated("support.counted_step", tmp_path, json.dumps(CASES), valueless=True))
    assert [(step.documents, step.tokens) for step in steps] == [(documents, 4096) for documents, _ in CASES]
    for step in steps:
        assert 1000 < step.launches <= 3500
        assert len(step.waits) == 1, step.waits
        assert step.largest_mask == 0
        assert 20e9 < step.peak <= 28e9
        assert step.peak <= step.planned_peak <= 1.15 * step.peak
        assert step.planned_flops == pytest.approx(step.flops, rel=0.15)
