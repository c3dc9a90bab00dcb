"""Exports take the depth, the tree and the drafting rule that the evaluation chose."""

import json
import shlex

import pytest

from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.export import ExportSettings
from drafthead.errors import InputError
from drafthead.models.decoding.tree import Tree
from support import tiny
from support.toy_engine import toy_engine

UNFIXED = ["export.vllm.depth=null", "export.nxdi.depth=null"]


@pytest.fixture
def exported(cli, tmp_path):
    def export(run, engine, *more):
        result = cli("export", run, "--engine", engine, "--output", tmp_path / engine, "--json", *UNFIXED, *more)
        assert result.code == 0, result.err
        assert cli("check", tmp_path / engine, "--engine", engine).code == 0
        words = shlex.split(json.loads(result.out)["serve_command"])
        option = "--speculative-config"
        return json.loads(words[words.index(option) + 1]) if option in words else None

    return export


@pytest.mark.slow
def test_an_export_takes_the_best_depth_unless_one_is_set(cli, finished_run, exported, tmp_path):
    command = ["eval", finished_run, "--depth", 2, "--output", tmp_path / "eval", "--json"]
    scores = json.loads(cli(*command).out)
    best = scores["speedup"]["best_depth"]
    evaluation = ["--evaluation", tmp_path / "eval"]
    assert exported(finished_run, "vllm", *evaluation)["num_speculative_tokens"] == best < 3
    card = (tmp_path / "vllm/README.md").read_text()
    assert f"**{scores['by_depth'][best - 1]['acceptance_length']:.3f}**" in card
    assert "H100 (an estimate)" in card
    assert exported(finished_run, "vllm", *evaluation, "export.vllm.depth=3")["num_speculative_tokens"] == 3
    assert "Not measured" in (tmp_path / "vllm/README.md").read_text()


@pytest.mark.slow
def test_a_run_exports_at_its_best_depth(cli, recipe_file, tmp_path):
    result = cli("run", recipe_file, *UNFIXED, "drafter.depth=9", f"output={tmp_path}")
    best = json.loads((tmp_path / "eval/eval.json").read_text())["speedup"]["best_depth"]
    assert best < 9
    assert f'"num_speculative_tokens": {best}' in result.out


def predict_for_tree(evaluation, over_chain):
    """Set the tree's predicted speed. A tiny drafter's own is so near its chain's that the CPU's rounding decides."""
    stored = json.loads((evaluation / "eval.json").read_text())
    speed = stored["speedup_by_engine"]["nxdi"]
    speed["trees_per_token"] = [over_chain * speed["per_token"]]
    (evaluation / "eval.json").write_text(json.dumps(stored))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["medusa", "eagle"], indirect=True)
def test_nxdi_gets_the_searched_tree_and_vllm_a_chain(cli, deep_run, method, exported, tmp_path):
    run = deep_run(method)
    folder = tmp_path / "nxdi"
    # The run's six validation prompts are too few for a branch to pay.
    prompts = tiny.write_jsonl(tmp_path / "search.jsonl", [{"prompt": text} for text in tiny.prompts(60, seed=11)])
    search = ["--tree", 20, "--tree-prompts", prompts, "--output", tmp_path / "eval", "--json"]
    (searched,) = json.loads(cli("eval", run, *search).out)["trees"]
    if method == "eagle":
        predict_for_tree(tmp_path / "eval", over_chain=0.9)
        exported(run, "nxdi", "--evaluation", tmp_path / "eval")
        assert not (folder / "token_tree.json").exists()
        predict_for_tree(tmp_path / "eval", over_chain=1.1)
    served = exported(run, "nxdi", "--evaluation", tmp_path / "eval")
    settings = json.loads((folder / "neuron_config.json").read_text())
    if method == "medusa":
        paths = json.loads((folder / "medusa_tree.json").read_text())
        assert (settings["medusa_tree"], settings["medusa_speculation_length"]) == (paths, len(paths) + 1)
    else:
        children = json.loads((folder / "token_tree.json").read_text())
        nodes = {"0": []}
        for parent in children:
            nodes |= {child: [*nodes[parent], rank] for rank, child in enumerate(children[parent])}
        paths = list(nodes.values())[1:]
        assert len({len(path) for node, path in nodes.items() if node not in children}) == 1  # no short branch
        assert list(nodes) == list(map(str, range(len(nodes))))
        assert settings["token_tree_config"] == children
        assert settings["speculation_length"] == served["num_speculative_tokens"] == len(nodes)
        (folder / "token_tree.json").write_text('{"0": ["1"]}')
        assert cli("check", folder, "--engine", "nxdi").code == 1
    through_all_heads = Tree.chain(3).paths if method == "medusa" else []
    assert Tree.of(paths) == Tree.of([*searched["paths"], *through_all_heads])
    assert f"**{searched['acceptance_length']:.3f}**" in (folder / "README.md").read_text()
    assert exported(run, "vllm", "--evaluation", tmp_path / "eval")["num_speculative_tokens"] <= 5


@pytest.mark.slow
def test_sampled_drafts_reach_vllms_command_and_are_refused_where_no_engine_has_them(
    cli, deep_run, exported, recipe_file, tmp_path
):
    run = deep_run("eagle3")
    evaluation = ["--evaluation", tmp_path / "eval"]
    assert "draft_sample_method" not in exported(run, "vllm")
    cli("eval", run, "--temperature", 1, "--drafts", "sampled", "--output", tmp_path / "eval")
    assert exported(run, "vllm", *evaluation)["draft_sample_method"] == "probabilistic"
    exported(run, "nxdi", *evaluation)
    assert "NxDI drafts greedily" in (tmp_path / "nxdi/README.md").read_text()
    for setting in ("drafter.method=medusa", "export.engines=[nxdi]"):
        with pytest.raises(InputError, match=r"drafts only greedily.*eval.drafts=greedy"):
            load_recipe(
                recipe_file, ["generation.temperature=1", "eval.drafts=sampled", "export.engines=vllm", setting]
            )


@pytest.mark.parametrize(("depths", "expected"), [("any", 5), ("up_to_trained", 3), ("only_trained", 3)])
def test_the_best_depth_gives_way_to_what_the_engine_can_draft(depths, expected):
    with toy_engine("eagle3", depths=depths):
        serving = ExportSettings().serving("toy", "eagle3")
        assert serving.chain_depth(trained_depth=3, best_depth=5) == expected


def test_medusa_cannot_be_served_deeper_than_its_heads(cli, deep_run, recipe_file, tmp_path):
    message = r"export.vllm.depth cannot be 4 for a Medusa drafter of depth 3. Set it to at most 3"
    with pytest.raises(InputError, match=message):
        load_recipe(recipe_file, ["drafter.method=medusa", "drafter.depth=3", "export.vllm.depth=4"])
    result = cli("export", deep_run("medusa"), "--engine", "nxdi", "--output", tmp_path / "x", "export.nxdi.depth=2")
    assert result.code == 2
    assert "Set it to 3" in result.err
