"""Exports for generation 3 of Neuron's vLLM, and what `check` says of others' checkpoints for it."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.export import ExportSettings
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.checkpoint import TrainedDrafter
from drafthead.models.drafters.registry import build
from drafthead.models.target.files import TargetFiles
from support import foreign, tiny, twins
from support.neuron_contract import neuron_plugin
from support.runs import edit_json, unpack_release_runs


@pytest.fixture(scope="module")
def export(deep_run, tmp_path_factory):
    """An export whose settings name no generation."""
    settings = ExportSettings(nxdi={"depth": 3})
    return export_drafter(
        open_drafter(deep_run("eagle3")), "nxdi", tmp_path_factory.mktemp("export"), settings=settings
    )


@pytest.fixture
def copy(export, tmp_path):
    return shutil.copytree(export.folder, tmp_path / "copy")


def errors(folder, *version_and_target):
    findings = check_files(Artifact(folder), "nxdi", *version_and_target)
    return " ".join(str(finding) for finding in findings if finding.severity == "error")


def test_the_files_run_by_the_plugins_contract_give_the_same_proposals(export, deep_run, deep_target):
    drafter = open_drafter(deep_run("eagle3"))
    drafter.attach(deep_target)
    twins.assert_engine_agrees(neuron_plugin, export.folder, deep_target, drafter.network)
    assert "d2t" in load_file(export.folder / "model.safetensors")
    assert Artifact(export.folder).manifest.settings.nxdi.generation == 3


def test_the_command_has_what_the_plugin_needs_to_start(export):
    words = shlex.split(export.serve_command)
    speculation = json.loads(words[words.index("--speculative-config") + 1])
    assert speculation == {"method": "eagle3", "model": str(export.folder), "num_speculative_tokens": 3}
    for command in (export.serve_command, export.baseline_command):
        assert "--no-enable-prefix-caching" in command
        assert "NEURON_SKIP_EFA_AFFINITY=1" in command
        assert "VLLM_NEURON_FRAMEWORK" not in command


def test_a_head_that_the_degree_does_not_divide_is_spread_over_the_vocabulary(deep_run, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    weights = drafter.network.state_dict()
    network = build(drafter.network.config.model_copy(update={"draft_vocab_size": 31}))
    network.load_state_dict(weights | {name: weights[name][:31] for name in ("vocabulary", "lm_head.weight")})
    export = export_drafter(TrainedDrafter(network, drafter.record), "nxdi", tmp_path)
    assert len(load_file(tmp_path / "model.safetensors")["lm_head.weight"]) == drafter.record.target.vocab_size
    assert any("does not divide its 31 tokens" in caution for caution in export.cautions)


def test_the_first_releases_name_is_refused_but_opens_and_is_cured_by_exporting_again(copy, deep_run, tmp_path):
    edit_json(copy / "config.json", architectures=["LlamaForCausalLMEagle3"], dtype=..., num_aux_hidden_states=3)
    assert "no class for the architecture `LlamaForCausalLMEagle3`, and does not start. Export it again" in errors(copy)
    reopened = open_drafter(copy)
    assert torch.equal(reopened.network.lm_head.weight, open_drafter(deep_run("eagle3")).network.lm_head.weight)
    assert not errors(export_drafter(reopened, "nxdi", tmp_path / "again").folder)


def test_the_first_releases_saved_recipe_keeps_generation_2(tmp_path):
    unpack_release_runs(tmp_path)
    recipe = load_recipe(tmp_path / "finished/recipe.yaml").as_given()
    assert recipe.export.serving("nxdi", "eagle3").settings.generation == 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}, "no linear RoPE"),
        ({"hidden_act": "gelu"}, "only silu"),
        ({"norm_output": True}, "norm_output"),
        ({"eagle_aux_hidden_state_layer_ids": ..., "target_layer_ids": [0, 2, 5]}, "for its taps"),
    ],
)
def test_check_finds_what_the_plugin_would_refuse_or_ignore(copy, deep_folder, keys, words):
    edit_json(copy / "config.json", **keys)
    (copy / "drafthead.json").unlink()
    assert words in errors(copy, 3)
    assert words in errors(copy, 3, TargetFiles(str(deep_folder)))


@pytest.mark.parametrize(
    ("writer", "words"),
    [(foreign.specforge, "no class for"), (foreign.original_eagle3, "safetensors"), (foreign.speculators, "embed")],
)
def test_others_checkpoints_are_checked_for_generation_3(deep_run, deep_target, writer, words, tmp_path):
    assert words in errors(writer(deep_run("eagle3"), deep_target.model, tmp_path / "theirs"))


def test_check_says_which_generation_it_assumed(copy):
    assert not check_files(Artifact(copy), "nxdi")
    (copy / "drafthead.json").unlink()
    (finding,) = check_files(Artifact(copy), "nxdi")
    assert finding.severity == "warning"
    assert "--engine-version 2" in finding.cure
    assert not check_files(Artifact(copy), "nxdi", 3)
    assert "d2t" in errors(copy, 2)
    (copy / "neuron_config.json").write_text("{}")
    assert "d2t" in errors(copy)


def test_a_targets_kind_of_rope_is_known_from_its_config(tmp_path):
    tiny.random_model(rope_parameters={"rope_type": "linear", "factor": 2.0}).config.save_pretrained(tmp_path)
    assert TargetFiles(str(tmp_path)).facts.rope_type == "linear"


@pytest.mark.slow
def test_a_target_with_yarn_gets_a_drafter_that_the_plugin_can_load(deep_folder, whole_run, tmp_path):
    target = shutil.copytree(deep_folder, tmp_path / "yarn")
    edit_json(target / "config.json", rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0})
    run = whole_run(f"target.model={target}", "export.engines=[nxdi]", "export.nxdi.generation=3", "train.max_steps=1")
    config = json.loads((run / "export/nxdi/config.json").read_text())
    assert config["rope_parameters"] == {"rope_type": "default", "rope_theta": 1e16}
