"""The model card and the Kubernetes manifests."""

import json
import re
import shutil
from dataclasses import replace

import kubernetes_validate
import promql_parser
import pytest
import yaml
from huggingface_hub import ModelCard

from drafthead.configs.sections.export import ExportSettings
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.checkpoint import TrainedDrafter

SERVED = [("eagle3", "vllm", 2), ("eagle", "vllm", 2), ("medusa", "vllm", 2)]
SERVED += [("eagle", "nxdi", 1), ("eagle3", "nxdi", 2), ("eagle3", "nxdi", 3)]
SERVED += [("draft_model", "vllm", 2), ("draft_model", "nxdi", 1), ("draft_model", "nxdi", 2)]


def resources(folder, variant):
    return {found["kind"]: found for found in yaml.safe_load_all((folder / f"kubernetes-{variant}.yaml").read_text())}


def container(folder, variant="speculative"):
    return resources(folder, variant)["Deployment"]["spec"]["template"]["spec"]["containers"][0]


def alert(folder):
    rules = re.search(r"^(`{3,})yaml\n(.*?)^\1$", (folder / "README.md").read_text(), re.MULTILINE | re.DOTALL)[2]
    return yaml.safe_load(rules)["groups"][0]["rules"][0]["expr"]


def for_target(run, model):
    drafter = open_drafter(run)
    target = drafter.record.target.model_copy(update={"model": model, "revision": "abc123"})
    return TrainedDrafter(drafter.network, drafter.record.model_copy(update={"target": target}))


@pytest.mark.parametrize("engine", ["vllm", "nxdi"])
def test_the_card_holds_the_measurement_its_conditions_and_an_alert(deep_run, method, engine):
    run = deep_run(method)
    measured, folder = json.loads((run / "eval/eval.json").read_text()), run / "export" / engine
    card = ModelCard.load(folder / "README.md")
    served = measured["trees"] if (method, engine) == ("medusa", "nxdi") else [measured]
    assert (length := card.data.eval_results[0].metric_value) in [round(one["acceptance_length"], 3) for one in served]
    for words in (f"{measured['prompts']} prompts", "temperature 0", "float32", "20 tokens", "`prompts.jsonl`"):
        assert words in card.text
    assert f"{measured['trained_tokens']:,} reply tokens" in card.text
    assert ("Medusa left vLLM after 0.32" in card.text) == ((method, engine) == ("medusa", "vllm"))
    assert ("no export on Neuron hardware" in card.text) == (engine == "nxdi")
    assert 1 < promql_parser.parse(alert(folder)).rhs.val < length
    assert (folder / "kubernetes-baseline.yaml").exists() == ((method, engine) != ("medusa", "nxdi"))
    question = json.loads((run / "data/held_out.jsonl").read_text().splitlines()[0])["messages"][0]["content"]
    assert question.strip() not in card.text


@pytest.mark.parametrize(("method", "engine", "generation"), SERVED, indirect=["method"])
def test_the_pair_is_valid_and_differs_only_in_speculation(deep_run, method, engine, generation, tmp_path):
    settings = ExportSettings(vllm={"tensor_parallel": 2}, nxdi={"generation": generation, "image": "mine:1"})
    export_drafter(open_drafter(deep_run(method)), engine, tmp_path, settings=settings)
    for variant in ("baseline", "speculative"):
        found = resources(tmp_path, variant)
        for resource in found.values():
            kubernetes_validate.validate(resource, "1.34", strict=True)
        assert found["Service"]["spec"]["selector"] == found["Deployment"]["spec"]["template"]["metadata"]["labels"]
        assert ("ResourceClaimTemplate" in found) == (engine == "nxdi")
    baseline, speculative = container(tmp_path, "baseline"), container(tmp_path)
    shared = len(baseline["command"])
    assert speculative["command"][: shared + 1] == [*baseline["command"], "--speculative-config"]
    assert f"`{json.loads(speculative['command'][shared + 1])['model']}`" in (tmp_path / "README.md").read_text()
    if engine == "vllm":
        assert speculative["resources"] == {"limits": {"nvidia.com/gpu": 2}}
    else:
        compiled = [entry for one in (baseline, speculative) for entry in one["env"] if "COMPILED" in entry["name"]]
        assert compiled[0] != compiled[1]
        assert speculative["image"] == "mine:1"


def test_the_schema_does_refuse_a_wrong_manifest(deep_run):
    deployment = resources(deep_run("eagle") / "export/nxdi", "baseline")["Deployment"]
    deployment["spec"]["template"]["spec"]["resourceClaim"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(deployment, "1.34", strict=True)


def test_a_hub_target_is_the_base_model_at_its_revision(deep_run, tmp_path):
    export_drafter(for_target(deep_run("eagle3"), "org/Model-8B"), "vllm", tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.base_model == "org/Model-8B"
    assert container(tmp_path)["command"][2:5] == ["org/Model-8B", "--revision", "abc123"]


def test_any_name_stays_text(deep_run, tmp_path):
    name = '9 é"x": ``` $(HF_TOKEN) <b>{#}'
    export_drafter(for_target(deep_run("eagle3"), f"/srv/{name}"), "vllm", tmp_path)
    assert name.replace("$", "$$") in container(tmp_path)["command"]
    assert re.fullmatch("[a-z][a-z0-9-]*", resources(tmp_path, "baseline")["Service"]["metadata"]["name"])
    selector = promql_parser.parse(alert(tmp_path)).lhs.rhs.lhs.expr.args[0].vector_selector
    pattern = selector.matchers.matchers[0].value
    assert re.fullmatch(pattern, name)
    assert re.fullmatch(pattern, f"/srv/{name}")
    assert not re.fullmatch(pattern, f"other-{name}")
    assert f"```` {name} ````" in ModelCard.load(tmp_path / "README.md").text


def test_an_evaluation_goes_only_on_its_own_drafters_card(cli, deep_run, tmp_path):
    alone = shutil.copytree(deep_run("eagle") / "drafter", tmp_path / "alone")
    export = ["export", alone, "--engine", "vllm", "--output", tmp_path / "out"]
    assert cli(*export).code == 0
    assert "Not measured" in (tmp_path / "out/README.md").read_text()
    assert cli(*export, "--evaluation", deep_run("eagle3") / "eval").code == 2
    assert cli(*export, "--evaluation", deep_run("eagle") / "eval").code == 0
    assert "Acceptance length **" in (tmp_path / "out/README.md").read_text()


def test_a_recipes_own_chat_template_is_served_too(whole_run, target, tmp_path):
    (tmp_path / "own.jinja").write_text(template := "{# mine #}" + target.tokenizer.chat_template)
    folder = whole_run(f"target.chat_template={tmp_path / 'own.jinja'}", "train.max_steps=1") / "export/vllm"
    assert (folder / "chat_template.jinja").read_text() == template
    assert "--chat-template ./chat_template.jinja" in (folder / "README.md").read_text()
    assert "--chat-template" in container(folder, "baseline")["command"]


def test_a_405b_target_gets_one_whole_trainium_machine(deep_run, tmp_path):
    drafter = open_drafter(deep_run("draft_model"))
    target = drafter.record.target.model_copy(update={"parameters": 405 * 10**9, "num_heads": 128})
    drafter = TrainedDrafter(drafter.network, drafter.record.model_copy(update={"target": target}))
    export_drafter(drafter, "nxdi", tmp_path)
    claim = resources(tmp_path, "speculative")["ResourceClaimTemplate"]
    assert claim["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] == 16


def test_a_long_rope_target_is_served_at_its_whole_length(deep_run, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    target = drafter.record.target.model_copy(update={"long_rope": True})
    drafter = TrainedDrafter(drafter.network, drafter.record.model_copy(update={"target": target}))
    export = export_drafter(drafter, "vllm", tmp_path)
    for command in (export.serve_command, export.baseline_command, " ".join(container(tmp_path)["command"])):
        assert "--max-model-len 512" in command


def test_the_card_says_that_its_figures_are_a_quantised_targets(deep_run, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    target = drafter.record.target.model_copy(update={"model": "org/Model", "revision": "abc123"})
    record = drafter.record.model_copy(update={"target": target, "target_quantization": "4bit"})
    export_drafter(replace(drafter, record=record), "vllm", tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "` in 4bit, at" in card
    assert "serves the target unquantised" in card
