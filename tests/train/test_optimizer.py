"""Muon: its steps, and how the ranks share its work."""

import copy

import pytest
import torch

from drafthead.configs.sections.train import TrainSettings
from drafthead.models import ranks
from drafthead.train.optimizer import (
    MUON_RATE,
    Optimizer,
    assign_matrices,
    muon_flops,
    set_learning_rate,
    set_momentum,
)

EAGLE3_ONLY = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


@pytest.mark.parametrize("any_drafter", ["eagle3", "dspark"], indirect=True)
@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_weight_of_any_shape_is_trained_once(any_drafter, kind):
    any_drafter.gate = torch.nn.Parameter(torch.ones(()))
    any_drafter.kernel = torch.nn.Parameter(torch.ones(2, 3, 4))
    groups = Optimizer(any_drafter, [], TrainSettings(optimizer=kind)).param_groups
    held = [id(weight) for group in groups for weight in group["params"]]
    assert sorted(held) == sorted(map(id, any_drafter.parameters()))


@EAGLE3_ONLY
def test_muon_steps_the_hidden_matrices_as_torchs_does_and_adamw_the_rest(drafter):
    initial_weights = copy.deepcopy(drafter.state_dict())
    twin = copy.deepcopy(drafter)
    optimizer = Optimizer(drafter, [], TrainSettings(optimizer="muon", weight_decay=0.1))
    set_learning_rate(optimizer, 0.01)
    matrices = [weight for name, weight in twin.named_parameters() if weight.ndim == 2 and "lm_head" not in name]
    norms = [weight for weight in twin.parameters() if weight.ndim == 1]
    torch_optimizers = [
        torch.optim.Muon(matrices, lr=0.01 * MUON_RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([twin.head(0)], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
        torch.optim.AdamW(norms, lr=0.01, betas=(0.9, 0.95), weight_decay=0),
    ]
    torch.manual_seed(0)
    for _ in range(3):
        for weight, twin_weight in zip(drafter.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            twin_weight.grad = weight.grad.clone()
        optimizer.step()
        for torch_optimizer in torch_optimizers:
            torch_optimizer.step()
    for name, twin_weight in twin.named_parameters():
        difference = (drafter.get_parameter(name) - twin_weight).norm()
        movement = (twin_weight - initial_weights[name]).norm()
        assert difference < 0.05 * movement  # torch's Muon computes in bfloat16


@pytest.mark.parametrize("any_drafter", ["dspark"], indirect=True)
@pytest.mark.parametrize(("is_warm_start", "rates"), [(False, [100, 3]), (True, [1, 1])])
def test_only_a_new_markov_head_has_rates_of_its_own(any_drafter, is_warm_start, rates):
    tables = list(any_drafter.markov_head.parameters())
    before = [table.clone() for table in tables]
    optimizer = Optimizer(any_drafter, [], TrainSettings(optimizer="muon"), is_warm_start=is_warm_start)
    set_learning_rate(optimizer, 0.01)
    for weight in any_drafter.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    steps = [(old - table).mean().item() for old, table in zip(before, tables, strict=True)]
    assert steps == pytest.approx([0.01 * rate for rate in rates], rel=1e-3)  # Adam's first step is its rate


def test_on_eight_ranks_none_orthogonalises_more_than_one_matrix_of_an_8b_drafter():
    shapes = [(4096, 12288), (4096, 8192), (1024, 8192), (1024, 8192), (4096, 4096), *[(14336, 4096)] * 3]
    assert sorted(assign_matrices(shapes, 8)) == list(range(8))
    owners = assign_matrices(shapes, 2)
    first_rank_flops = sum(muon_flops(shape) for shape, owner in zip(shapes, owners, strict=True) if owner == 0)
    assert first_rank_flops / sum(map(muon_flops, shapes)) == pytest.approx(0.5, abs=0.06)


@EAGLE3_ONLY
def test_a_rank_orthogonalises_only_what_it_sends(drafter, monkeypatch):
    orthogonalized = []
    senders = []

    def record_matrix(matrix):
        orthogonalized.append(matrix)
        return matrix

    for weight in drafter.parameters():
        weight.grad = torch.ones_like(weight)
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr("drafthead.train.optimizer.orthogonalized", record_matrix)
    monkeypatch.setattr(torch.distributed, "broadcast", lambda _, sender: senders.append(sender))
    Optimizer(drafter, [], TrainSettings(optimizer="muon")).step()
    assert len(senders) == 8
    assert len(orthogonalized) == senders.count(0)
    assert 0 < len(orthogonalized) < 8


@pytest.mark.parametrize(("step", "momentum"), [(1, 0.8), (200, 0.875), (400, 0.95), (10_000, 0.95)])
def test_muons_momentum_rises_over_the_first_steps(drafter, step, momentum):
    optimizer = Optimizer(drafter, [], TrainSettings(optimizer="muon"))
    set_momentum(optimizer, step)
    for weight in drafter.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    matrix = optimizer.param_groups[0]["params"][0]
    assert float(optimizer.state[matrix]["momentum"].mean()) == pytest.approx(1 - momentum, abs=1e-3)
