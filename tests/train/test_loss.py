import pytest
import torch
from torch.testing import assert_close

from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Document
from drafthead.train.dataloader import Source, with_noise
from drafthead.train.loss import Objective
from support.twins import batch_of, documents

SCALES = torch.tensor([0.5, 0.3, 0.2, 0])  # of each depth, and of the source's own loss


def objective_of(drafter, target, **settings):
    # One that proposes from the whole vocabulary is still taught only a part of it.
    taught = torch.arange(250, 310) if drafter.config.borrows_head else drafter.vocabulary
    return Objective(
        drafter, Source(None), target.teacher, taught, TrainSettings(**{"precision": "float32"} | settings)
    )


def plain_loss(kind, logits, whole_law, taught, label):
    law, draft = whole_law[taught] / whole_law[taught].sum(), logits.softmax(0)
    if kind != "lk":
        return torch.nn.functional.cross_entropy(logits, law if kind == "soft" else (taught == label).float())
    acceptance = torch.minimum(whole_law[taught], draft).sum()
    blend = (-3 * acceptance.detach()).exp()
    return blend * torch.nn.functional.kl_div(logits.log_softmax(0), law, reduction="sum") + (1 - blend) * (
        1 - acceptance
    )


def plain_sums(target, drafter, samples, taught, kind, temperature, regression_weight):
    """One document and one row at a time, taught by the model's own logits and states."""
    sums = [0, 0, 0, torch.zeros(())]
    for sample in samples:
        batch = batch_of(target, drafter, [sample])
        own = target.model(sample.tokens[None], output_hidden_states=True)
        for states, t in zip(drafter.unroll(batch), batch.anchors.tolist(), strict=True):
            for k in range(1, min(3, len(sample) - t - 2) + 1):
                logits = drafter.logits(states[k - 1], k - 1)
                logits = logits[taught] / temperature if drafter.config.borrows_head else logits
                if sample.tokens[t + k + 1] in taught:
                    law = (own.logits[0, t + k] / temperature).softmax(0)
                    sums[k - 1] += plain_loss(kind, logits, law, taught, sample.tokens[t + k + 1])
                if regression_weight:
                    wanted = own.hidden_states[-1][0, t + k]
                    error = ((states[k - 1] - wanted) / wanted.square().mean().sqrt()).abs()
                    sums[k - 1] += regression_weight * torch.where(error < 1, error**2 / 2, error - 0.5).mean()
    return torch.stack(sums)


@pytest.mark.parametrize(("kind", "chunk_rows"), [("soft", 1), ("soft", 7), ("soft", 10_000), ("hard", 7), ("lk", 7)])
def test_chunked_loss_equals_plain_loss_gradients_too(target, drafter, method, kind, chunk_rows):
    regression_weight = 4.0 if method == "eagle" else 0.0
    objective = objective_of(drafter, target, loss=kind, teacher_temperature=0.7, regression_weight=regression_weight)
    objective.chunk_rows, taught = chunk_rows, objective.vocabulary
    samples = [*documents(target, 3), Document.of_reply([5, 6], [300, 383, *taught[:3].tolist()])]
    loss, sums = objective(batch_of(target, drafter, samples), SCALES)
    expected = plain_sums(target, drafter, samples, taught, kind, 0.7, regression_weight)
    assert_close((loss, sums), (expected @ SCALES, expected), atol=1e-4, rtol=1e-4)
    weights = list(drafter.parameters())
    gradients = torch.autograd.grad(3 * loss, weights)
    assert all(gradient.any() for gradient in gradients)
    assert_close(gradients, torch.autograd.grad(3 * expected @ SCALES, weights), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("most", [1, 4, 13])
def test_pieces_add_up_to_the_whole_gradients_too(target, drafter, most):
    first, second, third = documents(target, 3)
    two_turns = Document(torch.cat([first.tokens, second.tokens]), torch.cat([first.supervised, second.supervised]))
    batch = batch_of(target, drafter, [third, Document.of_reply([5, 6], [7]), two_turns])
    objective, pieces = objective_of(drafter, target), batch.pieces(most)
    assert len(pieces) > 1
    assert max(len(piece.anchors) for piece in pieces) <= most
    assert len(pieces[0].tokens) < len(batch.tokens)
    whole, parts = objective(batch, SCALES), [objective(piece, SCALES) for piece in pieces]
    assert_close(sum(sums for _, sums in parts), whole[1], atol=1e-4, rtol=1e-4)
    losses = whole[0], sum(loss for loss, _ in parts)
    assert_close(*(torch.autograd.grad(loss, list(drafter.parameters())) for loss in losses), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("method", ["eagle"], indirect=True)
def test_noise_follows_each_rows_size_and_each_documents_seed(target, drafter):
    first, second = documents(target, 2)
    both, alone = batch_of(target, drafter, [first, second]), batch_of(target, drafter, [second])
    noisy = with_noise(both, 0.1, [(0, 1), (0, 2)]).features.final
    relative = (noisy - both.features.final) / both.features.final.square().mean(1, keepdim=True).sqrt()
    assert 0.09 < relative.abs().max() < 0.1001
    assert torch.equal(with_noise(alone, 0.1, [(0, 2)]).features.final, noisy[both.spans[1].rows])
    assert not torch.equal(with_noise(alone, 0.1, [(1, 2)]).features.final, noisy[both.spans[1].rows])


@pytest.mark.parametrize("method", ["eagle"], indirect=True)
def test_noise_reaches_the_drafter_and_not_its_teacher(target, drafter, monkeypatch):
    batch, objective = (
        batch_of(target, drafter, documents(target, 2)),
        objective_of(drafter, target, regression_weight=1),
    )
    noisy, clean_loss = with_noise(batch, 1.0, [(1,), (2,)]), objective(batch, SCALES)[0]
    assert objective(batch, SCALES, noisy)[0] > clean_loss
    states = drafter.unroll(batch)
    monkeypatch.setattr(drafter, "unroll", lambda _: states)
    assert objective(batch, SCALES, noisy)[0] == clean_loss
