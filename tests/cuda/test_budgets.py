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


def test_a_block_drafters_step_keeps_to_its_budgets(tmp_path):
    """The shapes are the published ones: five layers and taps, 512 anchors a document, and the whole vocabulary.

    A step has two passes of 512 blocks. DFlash2 has all that DFlash has, and trains with the default loss and Muon.
    """
    common = [2, 1024, "drafter.depth=7", "drafter.vocab_size=128256"]
    cases = [
        [*common, "drafter.method=dspark", "train.loss=tv", "train.optimizer=adamw"],
        [*common, "drafter.method=dflash2"],
    ]
    dspark, dflash2 = last_json(simulated("support.counted_step", tmp_path, json.dumps(cases), valueless=True))
    assert 3000 < dspark.launches <= 5700
    assert 3000 < dflash2.launches <= 8600
    assert dspark.planned_flops == pytest.approx(dspark.flops, rel=0.05)
    for step in (dspark, dflash2):
        assert len(step.waits) == 1, step.waits
        assert step.unfused_attention == 0
        assert 0 < step.largest_mask <= 4 * 512 * (1024 + 512)  # a group's queries for one key head, by its keys
        assert 40e9 < step.peak <= 53e9
        assert step.planned_peak == pytest.approx(step.peak, rel=0.05)
