"""Import, export and check read another trainer's checkpoint by the same evidence."""

import json

import pytest
import torch
from safetensors.torch import load_file

from drafthead.cli.checking import check
from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from support import foreign
from support.foreign import TAPS

TORCHSPEC = {"_torchspec_version": "0.1.0"}
FC_NORMS = {f"fc_norm.{tap}.weight": torch.full((48,), 0.5 + tap) for tap in range(3)}


@pytest.fixture
def checkpoint(deep_run, deep_target, tmp_path):
    """Return a function that writes a checkpoint with `midlayer` tensors, and with more tensors and config keys."""

    def write(tensors=None, **keys):
        folder = foreign.specforge(deep_run("eagle3"), deep_target.model, tmp_path / "theirs")
        config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 512}
        del config["eagle_config"]
        stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        return foreign.save(folder, config | keys, stored | (tensors or {}))

    return write


@pytest.fixture
def model(deep_folder):
    return str(deep_folder)


def findings(folder, model, **options):
    report = check(folder, "vllm", target=model, **{"probe": False} | options)
    return {(finding.severity, finding.topic): str(finding) for finding in report.findings}


def errors(folder, model):
    return {topic for severity, topic in findings(folder, model) if severity == "error"}


@pytest.mark.parametrize("mark", [TORCHSPEC, {}])
@pytest.mark.parametrize("norm_output", [True, False])
def test_norm_output_means_what_it_does_in_the_engines(checkpoint, model, norm_output, mark, tmp_path):
    theirs = checkpoint(FC_NORMS, fc_norm=True, norm_output=norm_output, **mark)
    export = export_drafter(open_drafter(theirs, model), "vllm", tmp_path / "out")
    assert json.loads((export.folder / "config.json").read_text()).get("norm_output", False) == norm_output
    assert not errors(theirs, model)
    for said in (export.cautions, findings(theirs, model).values()):
        assert any("Older SpecForge" in text for text in said) == (not mark)


def test_stored_norms_count_without_their_key(checkpoint, model, tmp_path):
    theirs = checkpoint(FC_NORMS)
    assert errors(theirs, model) == {"extra"}  # vLLM would drop them
    export = export_drafter(open_drafter(theirs, model), "vllm", tmp_path / "out")
    assert json.loads((export.folder / "config.json").read_text())["fc_norm"]


def test_a_random_embedding_is_named_and_the_targets_offered(checkpoint, model, tmp_path):
    theirs = checkpoint({"embed_tokens.weight": torch.randn(384, 48, generator=torch.Generator().manual_seed(0))})
    with pytest.raises(InputError, match=r"embed_tokens.weight is unrelated.*--target-embedding"):
        open_drafter(theirs, model)
    assert "--target-embedding" in findings(theirs, model, probe=True)["error", "embedding"]
    export = export_drafter(open_drafter(theirs, model, target_embedding=True), "vllm", tmp_path / "out")
    assert "embed_tokens.weight" not in load_file(export.folder / "model.safetensors")


@pytest.mark.parametrize(("value", "words"), [(torch.tensor(torch.nan), "NaN"), (torch.tensor(1), "integers")])
def test_values_that_check_refuses_are_not_imported(checkpoint, model, value, words):
    with pytest.raises(InputError, match=words):
        open_drafter(checkpoint({"fc.weight": value.repeat(48, 144)}), model)


@pytest.mark.parametrize("keys", [{TAPS: [4, 6, 8]}, {"eagle_config": {TAPS: [4, 6, 8]}}])
def test_a_tap_after_the_last_layer_is_called_drafthead_s_limit(checkpoint, model, keys):
    with pytest.raises(InputError, match=r"\[4, 6, 8\].*limit of drafthead's"):
        open_drafter(checkpoint(**keys), model)


def test_the_cure_for_nested_taps_that_export_cannot_convert_works(checkpoint, model):
    nested = {"eagle_config": {TAPS: [4, 6, 8]}}
    assert f"set {TAPS} to [4, 6, 8]" in findings(checkpoint(**nested), model)["error", "taps"]
    assert not errors(checkpoint(**nested, **{TAPS: [4, 6, 8]}), model)


def test_nested_taps_are_doubted_unless_the_trainer_is_known(checkpoint, model):
    nested = {"eagle_config": {TAPS: [0, 2, 5]}}
    assert "[1, 3, 6] for outputs" in findings(checkpoint(**nested), model)["warning", "meaning"]
    theirs = checkpoint(**nested, **TORCHSPEC)
    assert ("warning", "meaning") not in findings(theirs, model)
    assert errors(theirs, model) == {"taps"}  # vLLM would take its default ones


@pytest.mark.parametrize("keys", [{"target_layer_ids": [0, 2, 5]}, {"eagle_config": {"layer_ids": [1, 3, 6]}}])
def test_vllms_other_keys_for_taps_are_read(checkpoint, model, keys):
    theirs = checkpoint(**keys)
    assert open_drafter(theirs, model).network.config.taps == (1, 3, 6)
    assert not errors(theirs, model)
