"""Faults with which the loss still falls."""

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
from drafthead.train import job
from drafthead.train import trainer as loop
from drafthead.train.dataloader import Source
from drafthead.train.loss import Objective
from drafthead.train.warm_start import plan_run
from support import tiny, twins
from support.runs import dying_at


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made within the block held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            self.alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("kind", ["eagle3", "medusa"])
def test_peak_memory_does_not_follow_tokens_times_vocabulary(kind):
    def peak(tokens, vocabulary):
        target = Target(tiny.random_model(vocab_size=vocabulary, num_hidden_layers=3), tiny.tokenizer(), "wide")
        drafter = build(
            configure(DrafterSettings(method=kind, vocab_size=vocabulary), target.identity, target.layer_config)
        )
        drafter.tie_to_target(target.embedding, target.teacher.weight)
        settings = TrainSettings(precision="float32")
        objective = Objective(drafter, Source(None), target.teacher, drafter.vocabulary, settings)
        with PeakMemory() as memory:
            batch = twins.batch_of(target, drafter, [Document.of_reply([5, 6], range(7, 7 + tokens))])
            objective(batch, torch.ones(4))[0].backward()
        return memory.peak

    narrow, wide = (peak(1024, vocabulary) - peak(512, vocabulary) for vocabulary in (8192, 16384))
    assert narrow > 0
    assert wide - narrow < 512 * 8192  # a quarter of what the added logits take at one depth


@pytest.fixture
def trainers(monkeypatch):
    """Those that have trained to the end."""
    found, run = [], loop.Trainer.run
    monkeypatch.setattr(loop.Trainer, "run", lambda self, *rest: (run(self, *rest), found.append(self))[0])
    return found


@pytest.mark.parametrize("overrides", [["drafter.method=eagle"], ["drafter.method=medusa", "train.joint={rank: 4}"]])
def test_the_optimiser_holds_no_weight_of_the_target(recipe, target, trainers, overrides):
    frozen = {weight.data_ptr() for weight in target.model.parameters()}
    job.train(plan_run(recipe(*overrides, "train.max_steps=1"), target))
    held = [weight for group in trainers[0].optimizer.param_groups for weight in group["params"]]
    assert held
    assert all(weight.requires_grad and weight.data_ptr() not in frozen for weight in held)


def test_resumed_on_a_bfloat16_target_norms_move_and_rotary_frequencies_are_exact(recipe, target, trainers):
    plan = plan_run(recipe("target.dtype=bfloat16", "train.precision=bfloat16", "train.learning_rate=1e-4"))
    with dying_at(5):
        job.train(plan)
    job.train(plan)
    (resumed,) = trainers
    assert_close(resumed.drafter.self_attn.rotary.inv_freq, target.model.model.rotary_emb.inv_freq, atol=0, rtol=0)
    assert {value.dtype for state in resumed.optimizer.state.values() for value in state.values()} == {torch.float32}
    norm = resumed.drafter.post_attention_layernorm.weight
    assert (norm != 1).all()
    assert (norm.bfloat16() == 1).all()
