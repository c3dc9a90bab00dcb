import pytest
import torch
from torch.testing import assert_close

from drafthead.models.batch import Document
from drafthead.train.loss import Objective
from support.twins import batch_of, documents

SCALES = torch.tensor([0.5, 0.3, 0.2])


def plain_sums(target, drafter, samples, temperature):
    """One document and one row at a time, taught by the model's own logits."""
    sums = [0, 0, 0]
    for sample in samples:
        batch = batch_of(target, drafter, [sample])
        logits = target.model(sample.tokens[None]).logits[0]
        for states, t in zip(drafter.unroll(batch), batch.anchors.tolist(), strict=True):
            for k in range(1, min(3, len(sample) - t - 2) + 1):
                if sample.tokens[t + k + 1] in drafter.vocabulary:
                    law = (logits[t + k, drafter.vocabulary] / temperature).softmax(0)
                    sums[k - 1] += torch.nn.functional.cross_entropy(drafter.logits(states[k - 1], k - 1), law)
    return torch.stack(sums)


@pytest.mark.parametrize("chunk_rows", [1, 7, 10_000])
def test_chunked_loss_equals_plain_loss_gradients_too(target, drafter, chunk_rows):
    samples = [*documents(target, 3), Document.of_reply([5, 6], [300, 383, *drafter.vocabulary[:3].tolist()])]
    objective = Objective(drafter, target.teacher, temperature=0.7)
    objective.chunk_rows = chunk_rows
    loss, sums = objective(batch_of(target, drafter, samples), SCALES)
    expected = plain_sums(target, drafter, samples, 0.7)
    assert_close((loss, sums), (expected @ SCALES, expected), atol=1e-4, rtol=1e-4)
    weights = list(drafter.parameters())
    gradients = torch.autograd.grad(3 * loss, weights)
    assert all(gradient.any() for gradient in gradients)
    assert_close(gradients, torch.autograd.grad(3 * expected @ SCALES, weights), atol=2e-4, rtol=1e-3)


def test_bfloat16_follows_float32_and_keeps_float32_gradients(target, drafter):
    batch, found = batch_of(target, drafter, documents(target, 4)), {}
    for precision in ("float32", "bfloat16"):
        loss, _ = Objective(drafter, target.teacher, 1.0, precision)(batch, SCALES)
        found[precision] = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(drafter.parameters()))])
    assert found["bfloat16"].dtype == torch.float32
    assert not torch.equal(*found.values())
    assert torch.cosine_similarity(*found.values(), dim=0) > 0.99
