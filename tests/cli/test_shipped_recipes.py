"""The shipped recipes, planned for their own targets and run on shrunken models of those."""

import json
from contextlib import ExitStack

import pytest

from drafthead.cli.pipeline import run
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.loader import load_recipe, shipped_recipes
from drafthead.eval.report import html
from drafthead.models.target.files import TargetFiles
from drafthead.train.plan.estimate import estimate
from support import full_size, layouts, tiny
from support.mock_states import MockStates

pytestmark = pytest.mark.slow

SHRUNKEN = {
    "llama": {"num_hidden_layers": 7},  # the fewest at which NxDI takes EAGLE-3
    "qwen3": {"num_hidden_layers": 3},  # the fewest with three taps, which Neuron's generation 3 needs
}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take a fifth of so small a run, and drawing them depends on no recipe."""
    monkeypatch.setattr(html, "plot", lambda *_, **__: "")


def facts_of(model, folder):
    if model in full_size.BY_NAME:
        return full_size.BY_NAME[model]
    return TargetFiles(str(full_size.write_config(model, folder))).facts


def shrunken(family, folder):
    if family in SHRUNKEN:
        return tiny.save(tiny.random_model(family, max_position_embeddings=8192, **SHRUNKEN[family]), folder)
    layouts.write_family(family, folder)
    return folder


@pytest.mark.parametrize("name", sorted(set(shipped_recipes()) - {"quickstart", "reference"}))
def test_a_shipped_recipe_suits_its_target_and_runs_on_a_shrunken_one(recipe_file, name, tmp_path):
    recipe = load_recipe(name)
    facts = facts_of(recipe.target.model, tmp_path / "config")
    fitted, note = fit_engines(recipe, facts)
    assert fitted == recipe
    assert "unverified" not in (note or "")
    needs_nxdi = "nxdi" in recipe.export.engines and recipe.drafter.method != "eagle3"
    assert ("ended NxDI's support" in (note or "")) == needs_nxdi
    assert recipe.data.max_length == 8192
    assert recipe.data.max_new_tokens == 2048
    assert recipe.eval.max_new_tokens == 2048
    assert "has not been run at full size" in shipped_recipes()[name].read_text()

    model = shrunken(facts.model_type, tmp_path / "target")
    output = tmp_path / "run"
    smaller = [f"target.model={model}", f"data.sources={recipe_file.parent / 'prompts.jsonl'}", f"output={output}"]
    smaller += ["data.max_samples=8", "data.validation_samples=2", "eval.limit=4", "tracking.wandb=off"]
    smaller += ["data.max_new_tokens=8", "eval.max_new_tokens=8", "train.batch_tokens=256", "train.max_steps=2"]
    smaller += ["export.nxdi.tensor_parallel=2", "export.vllm.tensor_parallel=2"]
    if recipe.drafter.taps:
        smaller += ["drafter.taps=[1,2]", "drafter.mask_token_id=0", "drafter.layers=2"]
    if recipe.drafter.init:
        smaller.append(f"drafter.init={model}")
    with ExitStack() as stack:
        if recipe.data.features == "server":
            layers = estimate(load_recipe(name, smaller))["server"]["layers"]
            server = stack.enter_context(MockStates(model, output / "server-states", layers))
            smaller.append(f"data.server.url={server.url}")
        result = run(load_recipe(name, smaller))
    assert [export.folder.name for export in result.exports] == recipe.export.engines
    assert json.loads((output / "eval/eval.json").read_text())["depth"] == recipe.drafter.depth


@pytest.mark.parametrize(
    ("name", "ranks", "gigabytes"), [("qwen3.5-9b", 8, 18), ("gpt-oss-20b", 8, 42), ("qwen3-235b-a22b", 4, 236)]
)
def test_a_recipe_fits_the_machine_that_it_names(name, ranks, gigabytes, tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    model = full_size.write_config(load_recipe(name).target.model, tmp_path)
    plan = estimate(load_recipe(name, [f"target.model={model}", f"output={tmp_path}"]), devices=ranks)
    assert [stage["fits"] for stage in plan["stages"].values()] == [True, True]
    assert not plan["fsdp"]
    weight_bytes = plan["stages"]["data"]["parts"]["target"]
    if server := plan["server"]:
        assert server["memory"]["fits"]
        assert server["tensor_parallel"] + ranks == 8
        weight_bytes = server["tensor_parallel"] * server["memory"]["parts"]["target"]
    assert round(weight_bytes / 1e9) == gigabytes
    assert f" {gigabytes} GB" in shipped_recipes()[name].read_text()
