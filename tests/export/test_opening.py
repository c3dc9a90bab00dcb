import json
import os
import re
from itertools import product

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from drafthead.configs.sections.export import ExportSettings
from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.files import hub
from support import contracts, foreign, tiny, twins
from support.random_drafter import layered_eagle3
from support.runs import edit_json

TEXT = list(range(260, 290))


@pytest.fixture
def written(deep_run, deep_target, tmp_path):
    return lambda writer: writer(deep_run(foreign.WRITERS[writer]), deep_target.model, tmp_path / "theirs")


def logits(path, target):
    drafter = open_drafter(path, target.identity.model)
    drafter.attach(target)
    return twins.chain_logits(drafter.network, target, TEXT, 5)


@pytest.mark.slow
@pytest.mark.parametrize("writer", foreign.WRITERS)
def test_anyones_drafter_is_scored_and_converted(cli, written, deep_run, deep_target, deep_folder, writer, tmp_path):
    run = deep_run(foreign.WRITERS[writer])
    theirs = written(writer)
    prompts = ["--prompts", run / "data/held_out.jsonl", "--max-new-tokens", 20, "--accelerator", "H100"]
    scored = json.loads(cli("eval", theirs, "--target", deep_folder, *prompts, "--json").out)
    assert scored["by_task"] == json.loads((run / "eval/eval.json").read_text())["by_task"]
    assert scored["trained_tokens"] is None
    ours = open_drafter(run)
    ours.attach(deep_target)
    for engine in ["nxdi"] if writer is foreign.original_eagle else ["vllm", "nxdi"]:
        flags = ["--target", deep_folder, "--engine", engine, "--output", tmp_path / engine]
        result = cli("export", theirs, *flags, "export.nxdi.generation=2")
        assert result.code == 0, result.err
        twins.assert_engine_agrees(getattr(contracts, engine), tmp_path / engine, deep_target, ours.network)
        assert cli("check", tmp_path / engine, "--engine", engine, "--target", deep_folder, "--no-probe").code == 0


def test_the_target_comes_from_the_checkpoint_or_the_flag(written, deep_folder, tmp_path):
    assert open_drafter(written(foreign.speculators)).record.target.model == str(deep_folder)
    theirs = written(foreign.specforge)
    with pytest.raises(InputError, match="--target"):
        open_drafter(theirs)
    with pytest.raises(InputError, match="width 48 and 384 tokens"):
        open_drafter(theirs, str(tiny.save(tiny.random_model(vocab_size=400, num_hidden_layers=8), tmp_path / "other")))


def test_specforges_taps_count_outputs_and_nxdi_takes_only_its_own(written, deep_folder, tmp_path):
    theirs = written(foreign.specforge)
    edit_json(theirs / "config.json", eagle_config={foreign.TAPS: [0, 2, 5]})
    drafter = open_drafter(theirs, str(deep_folder))
    assert drafter.network.config.taps == (1, 3, 6)
    with pytest.raises(InputError, match=r"always reads .*\(2, 4, 5\)"):
        export_drafter(drafter, "nxdi", tmp_path / "out", settings=ExportSettings(nxdi={"generation": 2}))


def test_nested_taps_of_unknown_numbering_are_not_guessed(written, deep_folder):
    theirs = written(foreign.original_eagle3)
    edit_json(theirs / "config.json", eagle_config={foreign.TAPS: [0, 2, 5]})
    with pytest.raises(InputError, match="top level"):
        open_drafter(theirs, str(deep_folder))


def test_what_an_engine_would_drop_is_refused_for_it(written, deep_folder, tmp_path):
    with pytest.raises(InputError, match=r"fc_bias.*served with --engine nxdi"):
        export_drafter(open_drafter(written(foreign.original_eagle), str(deep_folder)), "vllm", tmp_path / "out")
    theirs = written(foreign.speculators)
    edit_json(theirs / "config.json", norm_before_residual=...)  # so it is on
    with pytest.raises(InputError, match=r"norm_before_residual.*generation=3"):
        export_drafter(open_drafter(theirs), "nxdi", tmp_path / "out", settings=ExportSettings(nxdi={"generation": 2}))


def test_an_eagle_with_a_head_of_its_own_keeps_it(deep_run, deep_target, deep_folder, tmp_path):
    config, tensors = foreign.parts(deep_run("eagle"))
    theirs = foreign.save(tmp_path / "theirs", config, tensors | {"lm_head.weight": -deep_target.teacher.weight})
    assert_close(logits(theirs, deep_target), -logits(deep_run("eagle"), deep_target), atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="target's head"):
        export_drafter(open_drafter(theirs, str(deep_folder)), "vllm", tmp_path / "out")


@pytest.mark.slow
def test_medusa_with_two_blocks_and_the_targets_head(deep_target, deep_folder, tmp_path):
    shapes = {"weight": (48, 48), "bias": (48,)}
    blocks = {}
    for head, block, kind in product(range(3), range(2), shapes):
        blocks[f"{head}.{block}.linear.{kind}"] = torch.randn(shapes[kind]) / 7
    theirs = foreign.save(tmp_path / "theirs", {"medusa_num_heads": 3}, blocks, "medusa_lm_head.safetensors")
    drafter = open_drafter(theirs, str(deep_folder))
    drafter.attach(deep_target)
    export_drafter(drafter, "vllm", tmp_path / "out")
    assert torch.equal(
        load_file(tmp_path / "out/model.safetensors")["blocks.2.layers.1.bias"], blocks["2.1.linear.bias"]
    )
    twins.assert_engine_agrees(contracts.vllm, tmp_path / "out", deep_target, drafter.network)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_eagle3_with_several_layers_is_exported_and_imported(deep_target, engine, tmp_path):
    drafter = layered_eagle3(deep_target, 3, window=6)
    folder = export_drafter(drafter, engine, tmp_path / "out").folder
    # The engines call the first norm of a later layer differently.
    norms = {name for name in load_file(folder / "model.safetensors") if re.match(r"layers\.2\.(input|hidden)", name)}
    assert norms == {f"layers.2.{'input_layernorm' if engine == 'vllm' else 'hidden_norm'}.weight"}
    (folder / "drafthead.json").unlink()
    assert_close(logits(folder, deep_target), twins.chain_logits(drafter.network, deep_target, TEXT, 5))
    edit_json(folder / "config.json", layer_types=["sliding_attention", "full_attention", "full_attention"])
    with pytest.raises(InputError, match="layers with a window and layers without"):
        logits(folder, deep_target)


def test_a_hub_id_and_shards(written, deep_run, deep_target, monkeypatch):
    theirs = written(foreign.speculators)
    tensors = load_file(theirs / "model.safetensors")
    shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, theirs / shard)
    (theirs / "model.safetensors").unlink()
    (theirs / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    def download(name, file, **_):
        if name != "org/drafter" or not (theirs / file).exists():
            raise EntryNotFoundError(file)
        return str(theirs / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert_close(logits("org/drafter", deep_target), logits(deep_run("eagle3"), deep_target), atol=1e-4, rtol=1e-4)
    assert open_drafter("org/drafter").record.imported_from == "org/drafter"
    with pytest.raises(InputError, match="no such folder"):
        open_drafter("runs/misspelt")


def test_a_pickle_is_never_run(cli, written, deep_folder, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    theirs = written(foreign.original_eagle)
    torch.save({"fc.weight": Marker()}, theirs / "pytorch_model.bin")
    result = cli("eval", theirs, "--target", deep_folder)
    assert result.code == 2
    assert "other than tensors" in result.err
    assert not (tmp_path / "ran").exists()


def test_a_tensor_that_is_not_understood_is_not_passed_over(deep_run, deep_folder, tmp_path):
    config, tensors = foreign.parts(deep_run("eagle3"))
    for name, message in [("mask_hidden", "mask_hidden"), ("layers.1.mlp.up_proj.weight", "it has 2 layers")]:
        with pytest.raises(InputError, match=message):
            open_drafter(foreign.save(tmp_path, config, tensors | {name: torch.ones(2)}), str(deep_folder))
