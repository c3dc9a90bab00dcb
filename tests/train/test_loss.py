"""The chunked loss beside a plain twin, and faults with which the loss would still fall."""

import math
import weakref

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Document
from drafthead.models.drafters.registry import build, configure
from drafthead.models.target.model import Target
from drafthead.train.dataloader import with_noise
from drafthead.train.loss import Objective
from drafthead.train.target import TrainingTarget
from support import tiny, toy_method
from support.twins import batch_of, documents, joined

SCALES = torch.tensor([0.5, 0.3, 0.2, 0])  # of each depth, and of the target's own loss
TEMPERATURE = 0.7
REGRESSION_WEIGHT = 4.0
EAGLE_ONLY = pytest.mark.parametrize("any_drafter", ["eagle"], indirect=True)
TOY_ONLY = pytest.mark.parametrize("any_drafter", [toy_method.NAME], indirect=True)


def objective_of(drafter, target, **settings):
    # One that proposes from the whole vocabulary is still taught only a part of it.
    vocabulary = torch.arange(250, 310) if drafter.config.borrows_head else drafter.vocabulary
    train = TrainSettings(**{"precision": "float32"} | settings)
    return Objective(drafter, TrainingTarget(data=None), target.teacher, vocabulary, train)


def plain_token_loss(kind, logits, target_probs, is_label):
    """Return one prediction's loss. `target_probs` are those of the loss vocabulary, and not renormalised."""
    probs = target_probs / target_probs.sum()
    if kind == "soft":
        return cross_entropy(logits, probs)
    if kind == "hard":
        return cross_entropy(logits, is_label.float())
    if kind == "tv":
        return 0.1 * cross_entropy(logits, is_label.float()) + 0.9 * (logits.softmax(0) - probs).abs().sum()
    acceptance = torch.minimum(target_probs, logits.softmax(0)).sum()
    kl_weight = (-3 * acceptance.detach()).exp()
    return kl_weight * kl_div(logits.log_softmax(0), probs, reduction="sum") + (1 - kl_weight) * (1 - acceptance)


def plain_binary_cross_entropy(logit, label):
    return -(label * logit.sigmoid().log() + (1 - label) * (-logit).sigmoid().log())


def plain_aux_loss(drafter, state, previous_token, target_state, vocabulary, logits, taught, token_loss):
    """Return one prediction's own loss of its method. `taught` is the distribution over the loss vocabulary."""
    method = drafter.config.method
    if method == "eagle":
        error = ((state - target_state) / target_state.square().mean().sqrt()).abs()
        return REGRESSION_WEIGHT * torch.where(error < 1, error**2 / 2, error - 0.5).mean()
    if method == toy_method.NAME:
        label = (-token_loss.detach()).exp()
        return toy_method.CONFIDENCE_WEIGHT * plain_binary_cross_entropy(drafter.confidence(state)[0], label)
    if method == "dspark":
        inputs = torch.cat([state, drafter.markov_head.markov_w1.weight[previous_token]])
        acceptance = torch.minimum(logits.detach().softmax(0), taught).sum()
        return plain_binary_cross_entropy(drafter.confidence_head(inputs)[0], acceptance)
    if method == "dflash2":
        selector = drafter.candidate_selector
        top_logits, top = logits.detach().topk(16)
        wanted = selector.predecessor_codebook.weight[previous_token] * selector.hidden_projection(state)
        scores = top_logits + selector.successor_codebook.weight[vocabulary[top]] @ wanted / TEMPERATURE
        return -taught[top] @ scores.log_softmax(0)
    return 0


def plain_weights(drafter, label_probs):
    """Return the weight of each of an anchor's depths, which is 1 unless it is D-PACE's."""
    if getattr(drafter.config, "depth_weighting", None) != "dpace":
        return [1] * len(label_probs)
    reached = [math.prod(0.5 + 0.5 * prob for prob in label_probs[: index + 1]) for index in range(len(label_probs))]
    return [sum(reached[index:]) for index in range(len(reached))]


def plain_sums(target, drafter, samples, vocabulary, kind, anchor_indices=None):
    """Take one document and one prediction at a time, taught by the model's own logits and states.

    Return the summed loss of each depth, without and with the weight of each prediction.
    """
    sums = [0, 0, 0, torch.zeros(())]
    weighted_sums = [0, 0, 0, torch.zeros(())]
    for sample in samples:
        batch = batch_of(target, drafter, [sample])
        output = target.model(sample.tokens[None], output_hidden_states=True)
        states = drafter.unroll(batch)
        for index in anchor_indices or range(len(states)):
            anchor = batch.anchor_rows[index]
            losses = []
            label_probs = []
            for depth_index in range(min(3, len(sample) - anchor - 2)):
                row = anchor + depth_index + 1
                state = states[index, depth_index]
                previous_tokens = None if drafter.num_candidates else sample.tokens[row, None]  # a selector comes later
                (logits,) = drafter.logits(state[None], depth_index, previous_tokens)
                if drafter.config.borrows_head:
                    logits = logits[vocabulary] / TEMPERATURE
                is_label = vocabulary == sample.tokens[row + 1]
                token_loss = torch.zeros(())
                taught = is_label.float()
                if is_label.any():
                    target_probs = (output.logits[0, row] / TEMPERATURE).softmax(0)[vocabulary]
                    token_loss = plain_token_loss(kind, logits, target_probs, is_label)
                    taught = taught if kind == "hard" else target_probs / target_probs.sum()
                target_state = output.hidden_states[-1][0, row]
                arguments = (state, sample.tokens[row], target_state, vocabulary, logits, taught, token_loss)
                losses.append(token_loss + plain_aux_loss(drafter, *arguments))
                label_probs.append(float(logits.detach().softmax(0)[is_label].sum()))
            for depth_index, weight in enumerate(plain_weights(drafter, label_probs)):
                sums[depth_index] += losses[depth_index]
                weighted_sums[depth_index] += weight * losses[depth_index]
    return torch.stack(sums), torch.stack(weighted_sums)


def assert_equals_plain_loss(target, drafter, kind, chunk_rows, samples, anchor_indices=None):
    objective = objective_of(
        drafter, target, loss=kind, teacher_temperature=TEMPERATURE, regression_weight=REGRESSION_WEIGHT
    )
    objective.chunk_rows = chunk_rows
    batch = batch_of(target, drafter, samples)
    if anchor_indices:
        batch = batch.select_anchors(anchor_indices)
    loss, sums = objective(batch, SCALES)
    expected, weighted = plain_sums(target, drafter, samples, objective.vocabulary, kind, anchor_indices)
    assert_close((loss, sums), (weighted @ SCALES, expected), atol=1e-4, rtol=1e-4)
    weights = list(drafter.parameters())
    gradients = torch.autograd.grad(3 * loss, weights)
    assert all(gradient.any() for gradient in gradients)
    assert_close(gradients, torch.autograd.grad(3 * weighted @ SCALES, weights), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "chunk_rows"), [("soft", 1), ("soft", 7), ("soft", 10_000), ("hard", 7), ("lk", 7), ("tv", 7)]
)
def test_chunked_loss_equals_plain_loss_gradients_too(target, any_drafter, kind, chunk_rows):
    vocabulary = objective_of(any_drafter, target).vocabulary
    with_untaught_tokens = Document.of_reply([5, 6], [300, 383, *vocabulary[:3].tolist()])
    assert_equals_plain_loss(target, any_drafter, kind, chunk_rows, [*documents(target, 3), with_untaught_tokens])


@pytest.mark.parametrize("anchors", [[0, 4, 9], [1, 2, 10]])
def test_anchors_with_gaps_are_taught_their_own_rows(target, any_drafter, anchors):
    vocabulary = objective_of(any_drafter, target).vocabulary
    document = Document.of_reply([5], vocabulary[:12].tolist())  # row 0 is its first anchor, and row 10 its last
    assert_equals_plain_loss(target, any_drafter, "soft", chunk_rows=4, samples=[document], anchor_indices=anchors)


@pytest.mark.parametrize("anchors", [None, [0, 4, 9]])
@TOY_ONLY
def test_some_depths_may_share_a_head_and_all_heads_a_bias(target, any_drafter, anchors):
    any_drafter.deep_head = torch.nn.Parameter(any_drafter.head(0).detach() / 2)
    heads = [any_drafter.head(0), any_drafter.deep_head, any_drafter.deep_head]
    any_drafter.head = heads.__getitem__
    document = Document.of_reply([5], any_drafter.vocabulary[:12].tolist())
    assert_equals_plain_loss(target, any_drafter, "soft", chunk_rows=4, samples=[document], anchor_indices=anchors)


@pytest.mark.parametrize("anchors", [None, [0, 1, 4, 9]])
@pytest.mark.parametrize("any_drafter", ["dflash2", "dspark"], indirect=True)
def test_decaying_weights_leave_each_prediction_its_plain_loss(target, any_drafter, anchors):
    any_drafter.config = any_drafter.config.model_copy(update={"depth_weighting": "decay", "decay_length": 2})
    assert_close(any_drafter.depth_weights(3), torch.tensor([1, math.exp(-0.5), math.exp(-1)]))
    document = Document.of_reply([5], range(250, 262))
    assert_equals_plain_loss(target, any_drafter, "soft", chunk_rows=7, samples=[document], anchor_indices=anchors)


@TOY_ONLY
def test_a_documents_anchors_follow_its_seed_alone_and_its_labels_are_counted_at_them(target, any_drafter):
    first, second = (Document.of_reply([5, 6], range(start, start + 20)) for start in (30, 60))
    objective = objective_of(any_drafter, target)

    def sampled(samples, seeds):
        return objective.with_sampled_anchors(batch_of(target, any_drafter, samples), seeds)

    both = sampled([first, second], [(0, 1), (0, 2)])
    alone = sampled([second], [(0, 2)])
    assert len(alone.anchors) == 6
    assert torch.equal(alone.labels, both.labels[both.spans[1].anchors])
    assert alone.anchor_rows != sampled([second], [(1, 2)]).anchor_rows
    for step in range(8):
        labels = sampled([second], [(step, 2)]).valid.sum(0)
        assert torch.equal(objective.count_labels(second, 3, (step, 2)), labels)


@pytest.mark.parametrize("stride", [1, 2], ids=["all anchors", "every other anchor"])
@pytest.mark.parametrize("most", [1, 4, 13])
def test_pieces_add_up_to_the_whole_gradients_too(target, any_drafter, most, stride):
    first, second, third = documents(target, 3)
    batch = batch_of(target, any_drafter, [third, Document.of_reply([5, 6], [7]), joined(first, second), first])
    batch = batch.select_anchors(range(0, len(batch.anchors), stride))
    pieces = batch.pieces(most)
    assert len(pieces) > 1
    assert max(len(piece.anchors) for piece in pieces) <= most
    assert len(pieces[0].tokens) < len(batch.tokens)

    objective = objective_of(any_drafter, target)
    loss, sums = objective(batch, SCALES)
    piece_losses, piece_sums = zip(*(objective(piece, SCALES) for piece in pieces), strict=True)
    assert_close(sum(piece_sums), sums, atol=1e-4, rtol=1e-4)
    weights = list(any_drafter.parameters())
    gradients = torch.autograd.grad(loss, weights)
    assert_close(torch.autograd.grad(sum(piece_losses), weights), gradients, atol=2e-4, rtol=1e-3)


def test_a_batch_without_anchors_has_no_loss_and_a_gradient_for_every_weight(target, any_drafter):
    batch = batch_of(target, any_drafter, [Document.of_reply([5, 6], [7])])
    loss, sums = objective_of(any_drafter, target)(batch, SCALES)
    assert not sums.any()
    gradients = torch.autograd.grad(loss, list(any_drafter.parameters()))  # other ranks wait for each of them
    assert not any(gradient.any() for gradient in gradients)


@EAGLE_ONLY
def test_noise_follows_each_rows_size_and_each_documents_seed(target, any_drafter):
    first, second = documents(target, 2)
    both = batch_of(target, any_drafter, [first, second])
    alone = batch_of(target, any_drafter, [second])
    noisy = with_noise(both, 0.1, [(0, 1), (0, 2)]).features.final
    relative = (noisy - both.features.final) / both.features.final.square().mean(1, keepdim=True).sqrt()
    assert 0.09 < relative.abs().max() < 0.1001
    assert torch.equal(with_noise(alone, 0.1, [(0, 2)]).features.final, noisy[both.spans[1].rows])
    assert not torch.equal(with_noise(alone, 0.1, [(1, 2)]).features.final, noisy[both.spans[1].rows])


@EAGLE_ONLY
def test_noise_reaches_the_drafter_and_not_its_teacher(target, any_drafter, monkeypatch):
    batch = batch_of(target, any_drafter, documents(target, 2))
    objective = objective_of(any_drafter, target, regression_weight=1)
    noisy = with_noise(batch, 1.0, [(1,), (2,)])
    clean_loss, _ = objective(batch, SCALES)
    assert objective(batch, SCALES, noisy)[0] > clean_loss
    states = any_drafter.unroll(batch)
    monkeypatch.setattr(any_drafter, "unroll", lambda _: states)
    assert objective(batch, SCALES, noisy)[0] == clean_loss


class PeakMemory(TorchDispatchMode):
    """Finds the most bytes that the tensors made within the block held at once."""

    def __init__(self):
        super().__init__()
        self.bytes_by_storage = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            self.bytes_by_storage[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.bytes_by_storage.values()))
        return result


def peak_bytes(method, num_tokens, vocab_size):
    """Return the peak memory of a forward and backward pass over one reply of this length."""
    target = Target(tiny.random_model(vocab_size=vocab_size, num_hidden_layers=3), tiny.tokenizer(), "wide")
    settings = DrafterSettings(method=method, vocab_size=vocab_size)
    drafter = build(configure(settings, target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    objective = objective_of(drafter, target)
    with PeakMemory() as memory:
        batch = batch_of(target, drafter, [Document.of_reply([5, 6], range(7, 7 + num_tokens))])
        loss, _ = objective(batch, torch.ones(4))
        loss.backward()
    return memory.peak


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "medusa", "dspark"])
def test_peak_memory_does_not_follow_tokens_times_vocabulary(kind):
    def cost_of_512_tokens(vocab_size):
        return peak_bytes(kind, 1024, vocab_size) - peak_bytes(kind, 512, vocab_size)

    narrow = cost_of_512_tokens(8192)
    wide = cost_of_512_tokens(16384)
    assert narrow > 0
    assert wide - narrow < 512 * 8192  # a quarter of what the added logits take at one depth


def test_a_loss_scale_scales_every_gradient_alike_over_several_micro_batches(target, any_drafter):
    objective = objective_of(any_drafter, target)
    batches = [batch_of(target, any_drafter, documents(target, 2, seed)) for seed in (1, 2, 3)]

    def gradients(scale):
        any_drafter.zero_grad()
        for batch in batches:
            loss, _ = objective(batch, torch.ones(4))
            (scale * loss).backward()
        return [weight.grad / scale for weight in any_drafter.parameters()]

    assert_close(gradients(1024), gradients(1), atol=0, rtol=0)
