"""The training stage as a whole: how it is launched, what it replaces, and what it refuses."""

import pytest
from torch.testing import assert_close

from drafthead.data.context import build_context
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from support import contracts, twins
from support.runs import assert_same_training, contents, last_weights, metrics, python


@pytest.mark.slow
def test_accelerate_launch_is_the_same_job(train, recipe_file, tmp_path):
    train()
    launch = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", "-m", "drafthead.train"]
    result = python(*launch, recipe_file, f"output={tmp_path / 'launched'}")
    assert result.returncode == 0, result.stderr
    assert_same_training(tmp_path / "run", tmp_path / "launched")


@pytest.mark.slow
def test_the_launchers_settings_change_nothing(train, tmp_path, monkeypatch):
    overrides = ["train.micro_batch_tokens=40", "train.max_steps=3"]
    train(*overrides, f"output={tmp_path / 'plain'}")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    train(*overrides)
    assert_close(last_weights(tmp_path / "run"), last_weights(tmp_path / "plain"), atol=0, rtol=0)
    assert metrics(tmp_path / "run")[0]["gradient_norm"] == metrics(tmp_path / "plain")[0]["gradient_norm"]


@pytest.mark.slow
@pytest.mark.parametrize("change", ["drafter.vocab_size=40", "data.max_new_tokens=9", "generation.temperature=1"])
def test_a_drafter_of_other_settings_is_replaced_only_by_force(train, tmp_path, change):
    first = train()
    files_before = contents(tmp_path / "run")
    changed_key = change.partition("=")[0]
    with pytest.raises(InputError, match=f"{changed_key}.*--force"):
        train(change)
    assert train().record == first.record
    assert contents(tmp_path / "run") == files_before
    live = "data.features=live"  # cached states round otherwise if their replies were written earlier
    forced = train(change, live, force=True)
    fresh = train(change, live, f"output={tmp_path / 'fresh'}")
    assert_close(forced.network.state_dict(), fresh.network.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_fewer_taps_are_folded_into_those_that_nxdi_reads(whole_run, deep_folder, deep_target):
    settings = [f"target.model={deep_folder}", "export.engines=[vllm, nxdi]", "export.nxdi.max_model_len=128"]
    run = whole_run(*settings, "drafter.taps=[5, 2]", "train.epochs=2")
    drafter = open_drafter(run)
    drafter.attach(deep_target)
    assert drafter.network.config.taps == (2, 5)
    assert open_drafter(run / "export/nxdi").network.config.taps == (2, 4, 5)
    for engine in ("vllm", "nxdi"):
        twins.assert_engine_agrees(getattr(contracts, engine), run / "export" / engine, deep_target, drafter.network)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["drafter.taps=[1, 8]"], "from 0 to 7"),
        (["drafter.taps=[1, 4]", "export.engines=nxdi", "export.nxdi.generation=2"], "always reads"),
    ],
)
def test_taps_that_cannot_be_read_are_refused_before_training(recipe, deep_target, overrides, message):
    with pytest.raises(InputError, match=message):
        build_context(recipe(*overrides), deep_target)
