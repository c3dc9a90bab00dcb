import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

from drafthead.configs.sections.export import ExportSettings
from drafthead.data.context import build_context
from drafthead.errors import CheckError, InputError
from drafthead.export.engines.vllm import checkpoint, medusa, plugin
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.export.roundtrip import require_same_proposals
from drafthead.models.drafters.registry import build
from drafthead.train.job import train
from support import contracts, tiny, twins
from support.methods import every_method
from support.runs import contents

LAYER = ["post_attention_layernorm", *(f"self_attn.{x}_proj" for x in "qkvo")]
LAYER += [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
HEAD = ["blocks.{}.layers.0.weight", "blocks.{}.layers.0.bias", "lm_heads.{}.weight"]
EAGLE = {"fc.weight", *(f"layers.0.{name}.weight" for name in LAYER)}
BLOCK_LAYER = [*LAYER, "input_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
DFLASH = {"fc.weight", "hidden_norm.weight", "norm.weight"}
DFLASH |= {f"layers.{i}.{name}.weight" for name in BLOCK_LAYER for i in range(2)}
CONV = ["base_kernel", "kernel_projection.weight"]
SELECTOR = ["predecessor_codebook", "successor_codebook", "hidden_projection.weight"]
TENSORS = {
    "dflash": DFLASH,
    "dflash2": {*DFLASH, *(f"candidate_selector.{name}" for name in SELECTOR)}
    | {f"layers.{i}.{part}_conv.{name}" for part in ("attention", "mlp") for name in CONV for i in range(2)},
    "dspark": {*DFLASH, "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"}
    | {"confidence_head.proj.weight", "confidence_head.proj.bias"},
    "eagle": EAGLE,
    "eagle3": {*EAGLE, "norm.weight", "lm_head.weight", "d2t", "t2d"}
    | {"layers.0.input_layernorm.weight", "layers.0.hidden_norm.weight"},
    "medusa": {"token_map", *(name.format(i) for name in HEAD for i in range(3))},
    "draft_model": {"model.embed_tokens.weight", "model.norm.weight"}
    | {f"model.layers.{i}.{name}.weight" for name in [*LAYER, "input_layernorm"] for i in range(2)},
}
FOR_0_32 = ExportSettings.model_validate({"vllm": {"version": "0.32.0"}})


@every_method
def test_the_file_run_by_the_engines_contract_gives_the_same_proposals(finished_run, target, drafter, method):
    folder = finished_run / "export/vllm"
    assert set(load_file(folder / "model.safetensors")) == TENSORS[method]
    twins.assert_engine_agrees(contracts.vllm, folder, target, drafter)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle", "eagle3", "medusa"], indirect=True)
def test_so_does_one_with_the_full_vocabulary(recipe, target, method, tmp_path):
    trained = train(build_context(recipe(f"drafter.method={method}", "drafter.vocab_size=9999"), target))
    export_drafter(trained, "vllm", tmp_path / "out")
    assert not {"d2t", "token_map"} & set(load_file(tmp_path / "out/model.safetensors"))
    twins.assert_engine_agrees(
        contracts.vllm, tmp_path / "out", target, trained.network.tie_to_target(target.embedding, target.teacher.weight)
    )


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
@torch.no_grad()
def test_scattered_rows_do_not_win_when_all_kept_logits_are_negative(trained, drafter, tmp_path):
    drafter.head(0).abs_()
    export_drafter(trained, "vllm", tmp_path / "out", settings=FOR_0_32)
    logits = load_file(tmp_path / "out/model.safetensors")["lm_heads.0.weight"] @ -torch.ones(48)
    assert len(logits) == 384
    assert logits.argmax() in drafter.vocabulary


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
def test_medusa_is_converted_between_the_plugins_format_and_vllms_own(finished_run, target, drafter, tmp_path):
    reduced = finished_run / "export/vllm"
    spread = export_drafter(open_drafter(reduced), "vllm", tmp_path / "spread", settings=FOR_0_32).folder
    twins.assert_engine_agrees(contracts.vllm, spread, target, drafter)
    again = export_drafter(open_drafter(spread), "vllm", tmp_path / "again", settings=ExportSettings()).folder
    assert (again / "model.safetensors").read_bytes() == (reduced / "model.safetensors").read_bytes()


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
def test_reduced_medusa_heads_are_imported_without_their_manifest(finished_run, target_folder, drafter, tmp_path):
    folder = shutil.copytree(finished_run / "export/vllm", tmp_path / "copy")
    (folder / "drafthead.json").unlink()
    imported = open_drafter(folder, str(target_folder)).network
    assert imported.config.draft_vocab_size == 32
    require_same_proposals(drafter, imported)


@pytest.mark.parametrize(("method", "base"), [("eagle", 500), ("eagle3", 1e16)], indirect=["method"])
def test_the_config_carries_the_targets_positions_and_the_drafters_rope(finished_run, target, base):
    config = json.loads((finished_run / "export/vllm/config.json").read_text())
    assert config["max_position_embeddings"] == target.config.max_position_embeddings
    assert config["rope_parameters"] == {"rope_type": "default", "rope_theta": base}
    assert config["rope_theta"] == base  # for a vLLM on transformers 4


def test_rope_scaling_is_exported_under_the_keys_of_transformers_4_and_5(recipe, tmp_path):
    scaling = {"rope_type": "linear", "factor": 4.0}
    target = tiny.save(tiny.random_model(rope_parameters=scaling | {"rope_theta": 700.0}), tmp_path / "target")
    export_drafter(
        train(build_context(recipe(f"target.model={target}", "drafter.method=eagle", "train.max_steps=1"))),
        "vllm",
        tmp_path / "out",
    )
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["rope_parameters"] == scaling | {"rope_theta": 700}
    assert config["rope_theta"] == 700
    assert scaling.items() <= config["rope_scaling"].items()


@pytest.mark.parametrize("method", ["eagle", "eagle3", "medusa"], indirect=True)
def test_an_export_that_reads_back_differently_is_not_put_in_place(trained, method, tmp_path, monkeypatch):
    export_drafter(trained, "vllm", tmp_path / "out")
    before = contents(tmp_path)
    write = checkpoint.write_checkpoint

    def without_one_detail(folder, keys, tensors):
        name = "fc.weight" if "fc.weight" in tensors else "blocks.2.layers.0.bias"
        write(folder, keys, tensors | {name: torch.zeros_like(tensors[name])})

    monkeypatch.setattr(medusa if method == "medusa" else checkpoint, "write_checkpoint", without_one_detail)
    with pytest.raises(CheckError, match="other tokens"):
        export_drafter(trained, "vllm", tmp_path / "out")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("method", ["medusa"], indirect=True)
@torch.no_grad()
def test_the_proof_notices_a_lost_token_that_never_wins(drafter):
    for depth_index in range(3):
        drafter.head(depth_index)[0] = drafter.head(depth_index)[1:3].mean(0)
    weights = {name: rows if name.startswith("blocks") else rows[1:] for name, rows in drafter.state_dict().items()}
    smaller = build(drafter.config.model_copy(update={"draft_vocab_size": len(weights["vocabulary"])}))
    smaller.load_state_dict(weights)
    with pytest.raises(CheckError, match="other tokens"):
        require_same_proposals(drafter, smaller)


def test_a_folder_with_other_files_is_not_replaced(trained, tmp_path):
    export_drafter(trained, "vllm", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        export_drafter(trained, "vllm", tmp_path)


def test_the_serve_command_survives_any_path(trained, target_folder, method, tmp_path):
    folder = tmp_path / 'it\'s "eagle3" $(x)'
    export = export_drafter(trained, "vllm", folder)
    *words, speculation = shlex.split(export.serve_command)
    baseline = ["vllm", "serve", str(target_folder), "--served-model-name", str(target_folder)]
    install = ["pip", "install", "--no-index", "--no-deps", str(folder / plugin.wheel_name()), "&&"]
    assert words == [*(install if method == "medusa" else []), *baseline, "--speculative-config"]
    assert json.loads(speculation) == {"method": method, "model": str(folder), "num_speculative_tokens": 3}
    assert shlex.split(export.baseline_command) == baseline


def test_only_an_old_vllm_is_said_to_guess_the_method_from_the_path(trained, method, tmp_path):
    def asks_to_move(settings):
        export = export_drafter(trained, "vllm", tmp_path / "eagle3", settings=settings)
        return any("Move the folder" in caution for caution in export.cautions)

    assert asks_to_move(FOR_0_32) == (method in ("medusa", "draft_model"))
    assert not asks_to_move(ExportSettings())


@pytest.mark.parametrize("part", ["drafter", "export/vllm"])
@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_truncated_file_is_named(finished_run, tmp_path, part, file):
    folder = shutil.copytree(finished_run / part, tmp_path / "copy")
    (folder / file).write_bytes((folder / file).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        open_drafter(folder)
