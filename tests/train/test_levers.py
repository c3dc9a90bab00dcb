import copy

import pytest
import torch

from drafthead.configs.sections.train import TrainSettings
from drafthead.data.context import plan_data
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.train.optimizer import MUON_RATE, Optimizer
from support import contracts, twins
from support.runs import ROOT, python

on_eagle3 = pytest.mark.parametrize("method", ["eagle3"], indirect=True)


@on_eagle3
def test_muon_steps_the_hidden_matrices_as_torchs_does_and_adamw_the_rest(drafter):
    twin, optimizer = copy.deepcopy(drafter), Optimizer(drafter, [], TrainSettings(optimizer="muon", weight_decay=0.1))
    start = copy.deepcopy(drafter.state_dict())
    hidden = [weight for name, weight in twin.named_parameters() if weight.ndim == 2 and "lm_head" not in name]
    norms = [weight for weight in twin.parameters() if weight.ndim == 1]
    theirs = [
        torch.optim.Muon(hidden, lr=0.01 * MUON_RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([twin.head(0)], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
        torch.optim.AdamW(norms, lr=0.01, betas=(0.9, 0.95), weight_decay=0),
    ]
    for group in optimizer.param_groups:
        group["lr"] = 0.01 * group["relative_rate"]
    torch.manual_seed(0)
    for _ in range(3):
        for ours, other in zip(drafter.parameters(), twin.parameters(), strict=True):
            ours.grad = (gradient := torch.randn_like(ours)).clone()
            other.grad = gradient
        for one in (optimizer, *theirs):
            one.step()
    for name, weight in twin.named_parameters():
        assert (drafter.get_parameter(name) - weight).norm() < 0.05 * (
            weight - start[name]
        ).norm()  # theirs is bfloat16


def test_fewer_taps_are_folded_into_those_that_nxdi_reads(whole_run, deep_folder, deep_target):
    settings = [f"target.model={deep_folder}", "export.engines=[vllm, nxdi]", "export.nxdi.max_model_len=128"]
    run = whole_run(*settings, "drafter.taps=[5, 2]", "train.epochs=2")
    drafter = open_drafter(run)
    drafter.attach(deep_target)
    assert (drafter.network.config.taps, open_drafter(run / "export/nxdi").network.config.taps) == ((2, 5), (2, 4, 5))
    for engine in ("vllm", "nxdi"):
        twins.assert_engine_agrees(getattr(contracts, engine), run / "export" / engine, deep_target, drafter.network)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["drafter.taps=[1, 8]"], "from 0 to 7"), (["drafter.taps=[1, 4]", "export.engines=nxdi"], "always reads")],
)
def test_taps_that_cannot_be_read_are_refused_before_training(recipe, deep_target, overrides, message):
    with pytest.raises(InputError, match=message):
        plan_data(recipe(*overrides), deep_target)


def test_the_ablation_compares_arms_with_the_first(recipe_file, tmp_path):
    arms = ["--arms", "plain", "muon", "--arm", "again", "train.seed=0", "--arm", "taps", "drafter.taps=[1]"]
    done = python(ROOT / "benchmarks/ablation.py", recipe_file, f"output={tmp_path}", *arms)
    assert done.returncode == 0, done.stderr
    gains = {row.split(" | ")[0]: row.split(" | ")[3] for row in done.stdout.splitlines()[2:]}
    assert gains["| plain"] == gains["| again"] == "+0.000 (+0.000 to +0.000)" != gains["| muon"]
    assert len(gains) == 4
