"""Which figures an export takes, and what its card says of them."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.errors import InputError
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.target.model import load_target
from support import tiny
from support.runs import edit_json

UNSET = ExportSettings()


@pytest.fixture
def run(deep_run, tmp_path):
    return shutil.copytree(deep_run("eagle3"), tmp_path / "run")


def evaluation(run):
    return json.loads((run / "eval/eval.json").read_text())


def predict(run, engine, **changes):
    speeds = evaluation(run)["speedup_by_engine"]
    edit_json(run / "eval/eval.json", speedup_by_engine=speeds | {engine: speeds[engine] | changes})


def predict_chains(run, engine, ranges, **changes):
    stored_load = evaluation(run)["speedup_by_engine"][engine]["by_load"][0]
    load = stored_load | {"concurrency": 1, "per_token_range": ranges, "end_to_end_range": ranges}
    predict(run, engine, by_load=[load], **changes)


def depth(export):
    return json.loads((export.folder / "drafthead.json").read_text())["drafting"]["depth"]


def card(export):
    return (export.folder / "README.md").read_text()


def fine_tune(folder):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: tensor * 1.05 for name, tensor in tensors.items() if "layers.1." in name}
    save_file(tensors | changed, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(("part", "engine"), [(".", "vllm"), ("drafter", "nxdi"), ("export/vllm", "nxdi")])
def test_python_and_the_command_write_the_same_export(cli, deep_run, part, engine, tmp_path):
    path = deep_run("eagle3") / part
    assert cli("export", path, "--engine", engine, "--output", tmp_path / "command").code == 0
    export = export_drafter(open_drafter(path), engine, tmp_path / "python")
    for file in (tmp_path / "command").iterdir():
        assert (export.folder / file.name).read_bytes() == file.read_bytes(), file.name
    assert "Acceptance length **" in card(export)
    assert ("--max-model-len 128" in export.serve_command) == (engine == "nxdi")  # the recipe's


def test_each_engine_gets_the_depth_for_its_own_hardware(run, tmp_path):
    predict(run, "vllm", best_depth=1)
    predict(run, "nxdi", best_depth=2)
    for_gpu = export_drafter(open_drafter(run), "vllm", tmp_path / "gpu", settings=UNSET)
    assert depth(for_gpu) == 1
    assert depth(export_drafter(open_drafter(run), "nxdi", tmp_path / "neuron", settings=UNSET)) == 2
    converted = export_drafter(open_drafter(for_gpu.folder), "nxdi", tmp_path / "converted")
    assert depth(converted) == 3
    assert "H100" not in card(converted)
    assert "Acceptance length **" in card(converted)


@pytest.mark.parametrize(("served", "words", "pays"), [(1, "1.10x to 1.50x", True), (3, "0.70x to 1.05x", False)])
def test_the_prediction_is_for_the_depth_that_is_served(run, tmp_path, served, words, pays):
    predict_chains(run, "vllm", [[1.1, 1.5], [1.0, 1.4], [0.7, 1.05]], best_depth=1, pays=True)
    export = export_drafter(
        open_drafter(run), "vllm", tmp_path / "out", settings=ExportSettings(vllm={"depth": served})
    )
    assert f"predicted to be {words}" in card(export)
    assert ("not predicted to pay" not in card(export)) == pays


def test_the_prediction_for_medusa_on_nxdi_is_for_its_tree(deep_run, tmp_path):
    run = shutil.copytree(deep_run("medusa"), tmp_path / "run")
    served = evaluation(run)["speedup_by_engine"]["nxdi"]["served"] | {"per_token_range": [0.41, 0.62]}
    predict(run, "nxdi", pays=True, served=served)
    export = export_drafter(open_drafter(run), "nxdi", tmp_path / "out")
    assert "not predicted to pay here: 0.41x to 0.62x" in card(export)


def test_a_depth_that_was_timed_on_a_cpu_is_not_served(run, tmp_path):
    timed = evaluation(run)["speedup"] | {"device": "cpu", "estimated": False, "best_depth": 1}
    edit_json(run / "eval/eval.json", speedup=timed, speedup_by_engine=..., target_fingerprint=...)
    export = export_drafter(open_drafter(run), "vllm", tmp_path / "out", settings=UNSET)
    assert depth(export) == 3
    assert "Acceptance length **" in card(export)
    assert any("the trained one" in caution for caution in export.cautions)


def test_weights_that_changed_in_place_are_named_and_lose_the_old_figures(cli, run, deep_folder, tmp_path):
    model = shutil.copytree(deep_folder, tmp_path / "model")
    stored = json.loads((run / "drafter/config.json").read_text())
    edit_json(run / "drafter/config.json", target=stored["target"] | {"model": str(model)})
    command, readme = ["export", run, "--engine", "vllm", "--output", tmp_path / "out"], tmp_path / "out/README.md"
    assert "differ" not in cli(*command).out
    assert "Acceptance length **" in readme.read_text()

    fine_tune(model)
    assert "The weights of model differ" in cli(*command).out
    assert "Not measured" in readme.read_text()
    assert "The weights of model differ" in readme.read_text()

    assert cli("eval", run, "--limit", 2, "--output", tmp_path / "eval").code == 0
    assert "differ" in cli(*command, "--evaluation", tmp_path / "eval").out
    assert "Acceptance length **" in readme.read_text()
    cli(*command, "--evaluation", tmp_path / "eval", "--target", deep_folder)
    assert "Not measured" in readme.read_text()  # the fine-tune's figures are not the original's either

    tiny.save(tiny.random_model(seed=5, num_hidden_layers=8), model)
    with pytest.raises(InputError, match="unrelated weights"):
        export_drafter(open_drafter(run), "vllm", tmp_path / "out")


def test_a_tokenizer_that_changed_in_place_is_refused_as_eval_refuses_it(run, deep_folder, tmp_path):
    model = shutil.copytree(deep_folder, tmp_path / "model")
    stored = json.loads((run / "drafter/config.json").read_text())
    edit_json(run / "drafter/config.json", target=stored["target"] | {"model": str(model)})
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(model)
    with pytest.raises(InputError, match="its tokenizer differs"):
        export_drafter(open_drafter(run), "vllm", tmp_path / "out")


def test_a_target_whose_tensors_are_converted_is_loaded_once_to_compare_it(deep_run, tmp_path, monkeypatch):
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "num_hidden_layers": 8}
    model = tiny.save(tiny.random_model("qwen3_moe", **sizes), tmp_path / "model")
    drafter, identity = open_drafter(deep_run("eagle3")), load_target(TargetSettings(model=str(model))).identity
    drafter = replace(drafter, record=drafter.record.model_copy(update={"target": identity}), folder=None)

    def differs():
        return any("differ" in caution for caution in export_drafter(drafter, "vllm", tmp_path / "out").cautions)

    assert not differs()
    with monkeypatch.context() as patch:
        patch.setattr(AutoModelForCausalLM, "from_pretrained", None)
        assert not differs()
    fine_tune(model)
    assert differs()


def test_a_cast_of_the_target_is_no_change(deep_run, deep_folder, tmp_path):
    halved = tiny.save(AutoModelForCausalLM.from_pretrained(deep_folder, dtype=torch.float16), tmp_path / "halved")
    export = export_drafter(open_drafter(deep_run("eagle3")), "vllm", tmp_path / "out", target=str(halved))
    assert "The weights of" not in card(export)
    assert "Acceptance length **" in card(export)


def test_the_card_gives_what_limits_its_figures(run, tmp_path):
    stored = evaluation(run)
    honest = [chain | {"acceptance_length": 1.234} for chain in stored["by_depth"]]
    without_loops = stored | {"by_depth": honest, "prompts": 3}
    edit_json(run / "eval/eval.json", trained_on_prompts=2, looping_replies=5, without_loops=without_loops)
    predict_chains(run, "vllm", [[0.9, 1.3]] * 3)
    text = card(export_drafter(open_drafter(run), "vllm", tmp_path / "out"))
    for words in (
        "**1.234**",
        "on 3 prompts",
        "trained on 2 of",
        "left out: 5",
        "not predicted to pay",
        "0.90x to 1.30x",
    ):
        assert words in text
    edit_json(run / "eval/eval.json", without_loops=without_loops | {"prompts": 0})
    text = card(export_drafter(open_drafter(run), "vllm", tmp_path / "out"))
    assert "all 5 replies" in text
    assert "model-index" not in text


@pytest.mark.parametrize("author", [None, "other-model"])
def test_the_card_gives_the_real_length_and_who_wrote_the_replies(run, author, tmp_path):
    training = json.loads((run / "drafter/config.json").read_text())["training"]
    training |= {"written_tokens": 1200, "logged_tokens": 34, "longest_sample": 58}
    training["settings"] |= {"data.author": author} if author else {}
    edit_json(run / "drafter/config.json", training=training)
    text = card(export_drafter(open_drafter(run), "vllm", tmp_path / "out"))
    assert "longest sample had 58 tokens" in text
    assert "34 are logged" in text
    assert ("1,200 were written by the target" in text) == (author is None)
    assert ("`other-model`, which is not the target" in text) == (author is not None)
