import json
import shlex
import shutil
import subprocess
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from drafthead.configs.sections.base import MAX_DEPTH
from drafthead.configs.sections.export import ExportSettings
from drafthead.export.engines.drafting import default_tree
from drafthead.export.engines.nxdi.config import medusa_tree_problem
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.target.files import TargetFiles
from support import contracts, tiny, twins
from support.methods import nxdi_methods


def exported(run, folder, **nxdi):
    return export_drafter(open_drafter(run), "nxdi", folder, settings=ExportSettings(nxdi=nxdi))


def json_after(flag, words):
    return json.loads(words[words.index(flag) + 1])


@nxdi_methods
def test_the_files_run_by_the_engines_contract_give_the_same_proposals(deep_run, deep_target, method):
    drafter = open_drafter(deep_run(method))
    drafter.attach(deep_target)
    twins.assert_engine_agrees(contracts.nxdi, deep_run(method) / "export/nxdi", deep_target, drafter.network)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "engine"), [("vllm", "nxdi"), ("nxdi", "vllm")])
@nxdi_methods
def test_one_engines_export_converts_to_the_others(cli, deep_run, deep_target, method, source, engine, tmp_path):
    run = deep_run(method)
    converted = tmp_path / "converted"
    copy = shutil.copytree(run / "export" / source, tmp_path / "copy")
    settings = [f"export.{engine}.depth=3", "export.nxdi.generation=2"]
    assert cli("export", copy, "--engine", engine, "--output", converted, *settings).code == 0
    original = open_drafter(run)
    read_back = open_drafter(converted)
    original.attach(deep_target)
    twins.assert_engine_agrees(getattr(contracts, engine), converted, deep_target, original.network)
    assert torch.equal(read_back.network.vocabulary, original.network.vocabulary)  # scattering is undone
    assert "Acceptance length **" in (converted / "README.md").read_text()


@pytest.mark.slow
def test_the_config_is_transformers_4s(whole_run, tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 64
    target = tiny.save(tiny.random_model(rope_parameters=rope | {"rope_theta": 700.0}), tmp_path / "target")
    export = exported(
        whole_run(f"target.model={target}", "drafter.method=eagle", "train.max_steps=1"), tmp_path / "out"
    )
    config = json.loads((export.folder / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"], config["max_position_embeddings"]) == (700, rope, 512)
    assert {"pad_token_id", "torch_dtype", "head_dim"} <= config.keys()
    assert "rope_parameters" not in config
    # transformers 5 saved this target, and NxDI would misread that too.
    assert any('"rope_theta": 700.0' in caution for caution in export.cautions)


@pytest.mark.slow
def test_each_generation_on_nxdi_has_its_own_command(deep_run, tmp_path):
    chain = exported(deep_run("eagle"), tmp_path / "1", generation=1, tensor_parallel=4, depth=3)
    first = shlex.split(chain.serve_command)
    assert json_after("--override-neuron-config", first)["enable_eagle_speculation"]
    assert json_after("--speculative-config", first)["num_speculative_tokens"] == 4  # three drafts
    assert json_after("--tensor-parallel-size", first) == 4

    second = shlex.split(exported(deep_run("eagle3"), tmp_path / "2", generation=2, depth=3).serve_command)
    assert json_after("--additional-config", second)["override_neuron_config"]["is_eagle3"]
    assert (
        json_after("--speculative-config", second).items() >= {"method": "eagle", "num_speculative_tokens": 4}.items()
    )
    assert "--no-enable-prefix-caching" in second
    assert "AWS ended NxDI's support on Trainium2" in (tmp_path / "2/README.md").read_text()


def test_medusas_command_joins_heads_and_target_and_leaves_the_target_alone(deep_run, deep_folder, tmp_path):
    command = exported(deep_run("medusa"), tmp_path / "it's $(x)").serve_command
    before = set(deep_folder.iterdir())
    for _ in range(2):
        shell = f'inference_demo() {{ printf "%s\\n" "$@"; }}; {command}'
        words = subprocess.run(["sh", "-c", shell], capture_output=True, text=True, check=True).stdout.splitlines()
    flags = dict(pairwise(words))
    model = tmp_path / flags["--model-path"]
    assert (model / "medusa_heads.pt").is_file()
    assert (model / "model.safetensors").is_file()
    assert set(deep_folder.iterdir()) == before
    tree = json.loads((tmp_path / flags["--medusa-tree-json"]).read_text())
    assert (int(flags["--medusa-speculation-length"]), flags["--num-medusa-heads"]) == (len(tree) + 1, "3")


@pytest.mark.parametrize("depth", range(1, MAX_DEPTH + 1))
def test_the_tree_suits_any_number_of_heads(depth):
    tree = default_tree(depth)
    assert medusa_tree_problem(tree, depth) is None
    assert [0] * depth in tree
    assert [1] in tree


def test_the_target_is_never_loaded_for_its_tensors(deep_run, tmp_path, monkeypatch):
    drafter = open_drafter(deep_run("eagle"))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    assert "lm_head.weight" in load_file(export_drafter(drafter, "nxdi", tmp_path / "out").folder / "model.safetensors")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("shard_size", ["60KB", "1GB"])
def test_shared_tensors_are_found_in_any_layout(kind, tied, shard_size, tmp_path):
    model = tiny.random_model(kind, tie_word_embeddings=tied, head_dim=...)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    files = TargetFiles(str(tmp_path))
    assert torch.equal(files.embedding(), model.get_input_embeddings().weight)
    assert torch.equal(files.head(), model.get_output_embeddings().weight)


@pytest.mark.slow
def test_what_nxdi_cannot_serve_is_refused_and_nothing_is_written(cli, whole_run, tmp_path):
    command = ["export", whole_run("drafter.method=eagle3"), "--engine", "nxdi", "--output", tmp_path / "out"]
    result = cli(*command, "export.nxdi.generation=2")
    assert result.code == 2
    assert "7 layers" in result.err
    assert "export.nxdi.generation=3" in result.err
    assert not any(tmp_path.iterdir())
    assert cli(*command).code == 0


@pytest.mark.slow
def test_an_unrelated_models_tensors_are_not_copied(cli, whole_run, target_folder, tmp_path):
    model = shutil.copytree(target_folder, tmp_path / "model")
    run = whole_run(f"target.model={model}", "drafter.method=eagle", "train.max_steps=1")
    tiny.save(tiny.random_model(seed=5), model)
    for options in (["--engine", "nxdi"], ["--engine", "vllm", "--target", model]):
        result = cli("export", run, *options, "--output", tmp_path / "out")
        assert result.code == 2
        assert "unrelated weights" in result.err
