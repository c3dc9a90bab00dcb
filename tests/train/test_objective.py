"""Faults of the objective with which the loss would still fall: its memory, and the scale of its gradient."""

import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.train import TrainSettings
from drafthead.models.batch import Document
from drafthead.models.drafters.registry import build, configure
from drafthead.models.target.model import Target
from drafthead.train.loss import Objective
from drafthead.train.target import TrainingTarget
from support import tiny, twins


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


def objective_for(drafter, target):
    settings = TrainSettings(precision="float32")
    return Objective(drafter, TrainingTarget(data=None), target.teacher, drafter.vocabulary, settings)


def peak_bytes(method, num_tokens, vocab_size):
    """Return the peak memory of a forward and backward pass over one reply of this length."""
    target = Target(tiny.random_model(vocab_size=vocab_size, num_hidden_layers=3), tiny.tokenizer(), "wide")
    settings = DrafterSettings(method=method, vocab_size=vocab_size)
    drafter = build(configure(settings, target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    objective = objective_for(drafter, target)
    with PeakMemory() as memory:
        batch = twins.batch_of(target, drafter, [Document.of_reply([5, 6], range(7, 7 + num_tokens))])
        loss, _ = objective(batch, torch.ones(4))
        loss.backward()
    return memory.peak


@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
def test_peak_memory_does_not_follow_tokens_times_vocabulary(kind):
    def cost_of_512_tokens(vocab_size):
        return peak_bytes(kind, 1024, vocab_size) - peak_bytes(kind, 512, vocab_size)

    narrow = cost_of_512_tokens(8192)
    wide = cost_of_512_tokens(16384)
    assert narrow > 0
    assert wide - narrow < 512 * 8192  # a quarter of what the added logits take at one depth


def test_a_loss_scale_scales_every_gradient_alike_over_several_micro_batches(target, drafter):
    objective = objective_for(drafter, target)
    batches = [twins.batch_of(target, drafter, twins.documents(target, 2, seed)) for seed in (1, 2, 3)]

    def gradients(scale):
        drafter.zero_grad()
        for batch in batches:
            loss, _ = objective(batch, torch.ones(4))
            (scale * loss).backward()
        return [weight.grad / scale for weight in drafter.parameters()]

    assert_close(gradients(1024), gradients(1), atol=0, rtol=0)
