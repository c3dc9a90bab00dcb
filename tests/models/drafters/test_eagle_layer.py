"""EAGLE-3 with several layers, as other trainers make it."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from drafthead.models.batch import Document
from drafthead.models.costs.sizes import served_drafter_size
from drafthead.models.costs.text import Text
from support.random_drafter import layered_eagle3, random_drafter
from support.twins import batch_of, proposed_logits, unrolled_logits


@pytest.mark.parametrize("changes", [{}, {"window": 4, "switches": ("norm_output", "qk_norm", "attention_bias")}])
@torch.no_grad()
def test_the_unroll_of_any_anchors_equals_the_proposals(target, changes):
    drafter = layered_eagle3(target, 3, **changes).network
    reply = drafter.vocabulary.tolist()  # only such tokens can be proposed, and so be fed to the next depth
    documents = [Document.of_reply(range(20, 25), reply[:10]), Document.of_reply(range(50, 59), reply[10:17])]
    batch = batch_of(target, drafter, documents).select_anchors([0, 3, 6, 10, 12])
    assert batch.valid.all()
    unrolled = unrolled_logits(drafter, batch)
    for document, span in zip(documents, batch.spans, strict=True):
        for row, logits in zip(batch.anchor_rows[span.anchors], unrolled[span.anchors], strict=True):
            proposed = proposed_logits(drafter, document.tokens, batch.features[span.rows], row - span.rows.start, 3)
            assert_close(logits, proposed, atol=1e-4, rtol=1e-4)


def test_every_layer_is_trained_and_counted(target):
    drafter = layered_eagle3(target, 3).network
    assert served_drafter_size(drafter, reduced_head=True).layers == 3
    batch = batch_of(target, drafter, [Document.of_reply([5] * 10, [300] * 90)])
    with FlopCounterMode(display=False) as counter:
        drafter.unroll(batch).square().sum().backward()
    assert all(weight.grad.any() for name, weight in drafter.named_parameters() if name != "lm_head.weight")
    counts = counter.get_flop_counts()["Global"]
    products = sum(count for name, count in counts.items() if "mm" in str(name) and "bmm" not in str(name))
    text = Text(len(batch.tokens), len(batch.anchors), length=0)  # attention aside
    assert drafter.training_flops(text, batch.depth) == pytest.approx(products, rel=0.1)


def test_one_layer_is_stored_without_a_trace_of_the_others(target):
    """Checkpoints know parameters by their index, and the fingerprint follows their order."""
    one, several = random_drafter("eagle3", target).network, layered_eagle3(target, 2).network
    assert "num_hidden_layers" not in one.config.model_dump_json()
    assert list(one.state_dict()) == [name for name in several.state_dict() if not name.startswith("later_layers.")]
    assert set(several.config.shape.traits) - set(one.config.shape.traits) == {"several_layers"}
