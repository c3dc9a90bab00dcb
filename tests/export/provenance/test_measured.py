"""Which figures an export takes from an evaluation."""

import json
import shutil

import pytest

from drafthead.configs.sections.export import ExportSettings
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from support.export_files import (
    card_text,
    predict,
    predict_chains,
    read_evaluation,
)
from support.runs import edit_json

UNSET = ExportSettings()


@pytest.fixture
def run(deep_run, tmp_path):
    return shutil.copytree(deep_run("eagle3"), tmp_path / "run")


def served_depth(export):
    return json.loads((export.folder / "drafthead.json").read_text())["drafting"]["depth"]


@pytest.mark.parametrize(("part", "engine"), [(".", "vllm"), ("drafter", "nxdi"), ("export/vllm", "nxdi")])
def test_python_and_the_command_write_the_same_export(cli, deep_run, part, engine, tmp_path):
    path = deep_run("eagle3") / part
    assert cli("export", path, "--engine", engine, "--output", tmp_path / "command").code == 0
    export = export_drafter(open_drafter(path), engine, tmp_path / "python")
    for file in (tmp_path / "command").iterdir():
        assert (export.folder / file.name).read_bytes() == file.read_bytes(), file.name
    assert "Acceptance length **" in card_text(export)
    assert ("--max-model-len 128" in export.serve_command) == (engine == "nxdi")  # the recipe's


def test_an_evaluation_goes_only_on_its_own_drafters_card(cli, deep_run, tmp_path):
    alone = shutil.copytree(deep_run("eagle") / "drafter", tmp_path / "alone")
    export = ["export", alone, "--engine", "vllm", "--output", tmp_path / "out"]
    assert cli(*export).code == 0
    assert "Not measured" in (tmp_path / "out/README.md").read_text()
    assert cli(*export, "--evaluation", deep_run("eagle3") / "eval").code == 2
    assert cli(*export, "--evaluation", deep_run("eagle") / "eval").code == 0
    assert "Acceptance length **" in (tmp_path / "out/README.md").read_text()


def test_each_engine_gets_the_depth_for_its_own_hardware(run, tmp_path):
    predict(run, "vllm", best_depth=1)
    predict(run, "nxdi", best_depth=2)
    for_gpu = export_drafter(open_drafter(run), "vllm", tmp_path / "gpu", settings=UNSET)
    assert served_depth(for_gpu) == 1
    assert served_depth(export_drafter(open_drafter(run), "nxdi", tmp_path / "neuron", settings=UNSET)) == 2
    converted = export_drafter(open_drafter(for_gpu.folder), "nxdi", tmp_path / "converted")
    assert served_depth(converted) == 3
    assert "H100" not in card_text(converted)
    assert "Acceptance length **" in card_text(converted)


@pytest.mark.parametrize(("served", "words", "pays"), [(1, "1.10x to 1.50x", True), (3, "0.70x to 1.05x", False)])
def test_the_prediction_is_for_the_depth_that_is_served(run, tmp_path, served, words, pays):
    predict_chains(run, "vllm", [[1.1, 1.5], [1.0, 1.4], [0.7, 1.05]], best_depth=1, pays=True)
    export = export_drafter(
        open_drafter(run), "vllm", tmp_path / "out", settings=ExportSettings(vllm={"depth": served})
    )
    assert f"predicted to be {words}" in card_text(export)
    assert ("not predicted to pay" not in card_text(export)) == pays


def test_the_prediction_for_medusa_on_nxdi_is_for_its_tree(deep_run, tmp_path):
    run = shutil.copytree(deep_run("medusa"), tmp_path / "run")
    served = read_evaluation(run)["speedup_by_engine"]["nxdi"]["served"] | {"per_token_range": [0.41, 0.62]}
    predict(run, "nxdi", pays=True, served=served)
    export = export_drafter(open_drafter(run), "nxdi", tmp_path / "out")
    assert "not predicted to pay here: 0.41x to 0.62x" in card_text(export)


def test_a_depth_that_was_timed_on_a_cpu_is_not_served(run, tmp_path):
    timed = read_evaluation(run)["speedup"] | {"device": "cpu", "estimated": False, "best_depth": 1}
    edit_json(run / "eval/eval.json", speedup=timed, speedup_by_engine=..., target_fingerprint=...)
    export = export_drafter(open_drafter(run), "vllm", tmp_path / "out", settings=UNSET)
    assert served_depth(export) == 3
    assert "Acceptance length **" in card_text(export)
    assert any("the trained one" in caution for caution in export.cautions)
