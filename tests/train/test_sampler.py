"""Which documents each step and each rank gets."""

from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drafthead.configs.sections.train import TrainSettings
from drafthead.train.sampler import max_anchors_per_pass, plan_steps, split_into_micro_batches

LENGTHS = st.lists(st.integers(3, 60), min_size=1, max_size=30)


@given(LENGTHS, st.integers(1, 100))
def test_each_epoch_trains_every_document_once_within_the_budget(lengths, budget):
    steps = plan_steps(lengths, TrainSettings(epochs=2, batch_tokens=budget))
    order = list(chain(*steps))
    all_documents = list(range(len(lengths)))
    assert sorted(order[: len(lengths)]) == all_documents
    assert sorted(order[len(lengths) :]) == all_documents
    for step in steps:
        assert len(step) == 1 or sum(lengths[index] for index in step) <= budget


@given(LENGTHS, st.integers(1, 5), st.integers(1, 100))
def test_dealing_loses_nothing_and_gives_all_ranks_as_many_micro_batches(lengths, num_ranks, budget):
    by_rank = split_into_micro_batches(range(len(lengths)), lengths, num_ranks, budget)
    assert len(by_rank) == num_ranks
    assert len({len(micro_batches) for micro_batches in by_rank}) == 1
    micro_batches = chain(*by_rank)
    assert sorted(chain(*micro_batches)) == list(range(len(lengths)))


def test_max_steps_replaces_epochs():
    def count_steps(max_steps):
        return len(plan_steps([5] * 4, TrainSettings(epochs=1, batch_tokens=5, max_steps=max_steps)))

    assert count_steps(2) == 2
    assert count_steps(9) == 9
    assert count_steps(None) == 4


@pytest.mark.parametrize(
    ("device", "given_tokens", "longest", "slots"),
    [
        ("cpu", None, 200, 512),
        ("cpu", 1024, 200, 512),
        ("cpu", 768, 200, 512),
        ("cpu", 256, 200, 256),
        ("cpu", None, 5000, 1024),
        ("cpu", 2048, 200, 2048),
        ("cuda", None, 200, 4096),
    ],
)
def test_a_cpu_takes_fewer_blocks_at_once_from_short_documents(device, given_tokens, longest, slots):
    settings = TrainSettings(micro_batch_tokens=given_tokens)
    drafter = SimpleNamespace(tokens_per_anchor=8)
    assert max_anchors_per_pass(settings, drafter, torch.device(device), longest) == slots // 8
