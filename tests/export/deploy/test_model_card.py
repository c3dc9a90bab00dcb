"""What an export's model card says, and that users' text stays text in it."""

import json
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import promql_parser
import pytest
from huggingface_hub import ModelCard

from drafthead.configs.sections.target import GenerationSettings
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.export.provenance.stored import stored_evaluation_summary
from drafthead.models.files.license import License, read_license
from support.export_files import (
    alert_expression,
    card_text,
    files_naming,
    for_target,
    predict_chains,
    read_container,
    read_evaluation,
    read_resources,
)
from support.methods import distinct_exports
from support.runs import edit_json


@pytest.fixture
def run(deep_run, tmp_path):
    return shutil.copytree(deep_run("eagle3"), tmp_path / "run")


@distinct_exports
def test_the_card_holds_the_measurement_its_conditions_and_an_alert(deep_run, method, engine):
    run = deep_run(method)
    measured = json.loads((run / "eval/eval.json").read_text())
    folder = run / "export" / engine
    card = ModelCard.load(folder / "README.md")
    served = measured["trees"] if (method, engine) == ("medusa", "nxdi") else [measured]
    length = card.data.eval_results[0].metric_value
    assert length in [round(score["acceptance_length"], 3) for score in served]
    for words in (f"{measured['prompts']} prompts", "temperature 0", "float32", "20 tokens", "`prompts.jsonl`"):
        assert words in card.text
    assert f"{measured['trained_tokens']:,} reply tokens" in card.text
    assert f"drafter for `{Path(measured['target']).name}` on " in card.text.split("\n\n")[0]
    assert ("no export on Neuron hardware" in card.text) == (engine == "nxdi")
    assert 1 < promql_parser.parse(alert_expression(folder)).rhs.val < length
    assert (folder / "kubernetes-baseline.yaml").exists() == ((method, engine) != ("medusa", "nxdi"))
    question = json.loads((run / "data/held_out.jsonl").read_text().splitlines()[0])["messages"][0]["content"]
    assert question.strip() not in card.text


def test_a_hub_target_is_the_base_model_at_its_revision(deep_run, tmp_path):
    export_drafter(for_target(deep_run("eagle3"), "org/Model-8B"), "vllm", tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.base_model == "org/Model-8B"
    assert read_container(tmp_path)["command"][2:7] == [
        *("org/Model-8B", "--served-model-name", "org/Model-8B"),
        *("--revision", "abc123"),
    ]


@pytest.mark.parametrize(
    ("header", "shown"),
    [
        ("license: llama3.1", "`llama3.1`"),
        ("license: [mit]", "`mit`"),
        ("license: other\nlicense_name: acme-1\nlicense_link: LICENSE", "`acme-1`"),
        ("language: en", "not found"),
        ("license: [unclosed", "not found"),
        ("- a list", "not found"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_targets_licence_is_read_from_its_card(deep_target, header, shown, encoding, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{header}\n---\n# Modèle\n", encoding=encoding, newline="\r\n")
    found = read_license(deep_target.identity.model_copy(update={"model": str(tmp_path)}))
    assert (f"`{found.name or found.id}`" if found else "not found") == shown
    assert found is None or found.link is None


def test_the_card_names_the_targets_licence(deep_run, tmp_path):
    drafter = for_target(deep_run("eagle3"), "org/Model-8B")
    assert "licence drafthead does not know" in card_text(export_drafter(drafter, "vllm", tmp_path))
    stated = License(id="other", name="acme-1", link="https://example.org/terms")
    export_drafter(
        replace(drafter, record=drafter.record.model_copy(update={"target_license": stated})), "vllm", tmp_path
    )
    card = ModelCard.load(tmp_path / "README.md")
    assert "whose licence is `acme-1`" in card.text
    assert (card.data.license, card.data.license_name, card.data.license_link) == ("other", "acme-1", stated.link)


def test_any_name_stays_text(deep_run, tmp_path):
    name = '9 é"x": ``` $(HF_TOKEN) <b>{#}'
    export_drafter(for_target(deep_run("eagle3"), f"/srv/{name}"), "vllm", tmp_path)
    assert name.replace("$", "$$") in read_container(tmp_path)["command"]
    assert re.fullmatch("[a-z][a-z0-9-]*", read_resources(tmp_path, "baseline")["Service"]["metadata"]["name"])
    selector = promql_parser.parse(alert_expression(tmp_path)).lhs.rhs.lhs.expr.args[0].vector_selector
    pattern = selector.matchers.matchers[0].value
    assert re.fullmatch(pattern, name)
    assert re.fullmatch(pattern, f"/srv/{name}")
    assert not re.fullmatch(pattern, f"other-{name}")
    assert f"```` {name} ````" in ModelCard.load(tmp_path / "README.md").text


def test_a_name_of_several_lines_adds_nothing_to_the_cards_header_or_headings(deep_run, tmp_path):
    name = "it's\n---\n# {{ 7 * 7 }}\n---\nü"
    run = deep_run("eagle3")
    measured = stored_evaluation_summary(open_drafter(run), "vllm")
    measured = measured.model_copy(update={"target": f"/srv/{name}", "prompt_set": name})
    export_drafter(for_target(run, f"/srv/{name}"), "vllm", tmp_path, measured=measured)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.eval_results[0].dataset_name == name
    prose = re.sub(r"^```.*?^```$", "", card.text, flags=re.MULTILINE | re.DOTALL)
    assert "`it's --- # {{ 7 * 7 }} --- ü`" in prose
    assert "\n---" not in prose
    assert name in read_container(tmp_path)["command"]
    assert files_naming(tmp_path, "/srv/") == []


def test_the_card_says_that_its_figures_are_a_quantised_targets(deep_run, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    target = drafter.record.target.model_copy(update={"model": "org/Model", "revision": "abc123"})
    record = drafter.record.model_copy(update={"target": target, "target_quantization": "4bit"})
    export_drafter(replace(drafter, record=record), "vllm", tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "` in 4bit, at" in card
    assert "serves the target unquantised" in card
    assert "vllm-bnb-plugin" in card


def test_the_dtype_that_the_recipe_set_is_served(deep_run, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    assert "--dtype" not in export_drafter(drafter, "vllm", tmp_path).serve_command
    drafter = replace(drafter, record=drafter.record.model_copy(update={"target_dtype": "float32"}))
    export = export_drafter(drafter, "vllm", tmp_path)
    for command in (export.serve_command, export.baseline_command, " ".join(read_container(tmp_path)["command"])):
        assert "--dtype float32" in command


def test_the_card_gives_what_limits_its_figures(run, tmp_path):
    stored = read_evaluation(run)
    honest = [chain | {"acceptance_length": 1.234} for chain in stored["by_depth"]]
    without_loops = stored | {"by_depth": honest, "prompts": 3}
    edit_json(run / "eval/eval.json", trained_on_prompts=2, looping_replies=5, without_loops=without_loops)
    predict_chains(run, "vllm", [[0.9, 1.3]] * 3)
    text = card_text(export_drafter(open_drafter(run), "vllm", tmp_path / "out"))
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
    text = card_text(export_drafter(open_drafter(run), "vllm", tmp_path / "out"))
    assert "all 5 replies" in text
    assert "model-index" not in text


@pytest.mark.parametrize("author", [None, "other-model"])
def test_the_card_gives_the_real_length_and_who_wrote_the_replies(run, author, tmp_path):
    training = json.loads((run / "drafter/config.json").read_text())["training"]
    training |= {"written_tokens": 1200, "logged_tokens": 34, "longest_sample": 58}
    if author:
        training["settings"]["data.author"] = author
    edit_json(run / "drafter/config.json", training=training)
    text = card_text(export_drafter(open_drafter(run), "vllm", tmp_path / "out"))
    assert "longest sample had 58 tokens" in text
    assert "34 are logged" in text
    assert ("1,200 were written by the target" in text) == (author is None)
    assert ("`other-model`, which is not the target" in text) == (author is not None)


def test_the_card_names_template_arguments_and_quotes_only_switches(deep_run, tmp_path):
    drafter = open_drafter(deep_run("eagle3"))
    generation = GenerationSettings(template_args={"persona": "You advise Ann Smith", "reasoning_effort": "low"})
    drafter = replace(drafter, record=drafter.record.model_copy(update={"generation": generation}))
    export_drafter(drafter, "vllm", tmp_path)
    assert files_naming(tmp_path, "Ann Smith") == ["drafthead.json"]
    assert '{"persona": "...", "reasoning_effort": "low"}' in (tmp_path / "README.md").read_text()


@pytest.mark.skipif(subprocess.run(["ln", "--version"], capture_output=True, check=False).returncode, reason="GNU ln")
def test_the_cards_command_works_in_the_exports_folder(deep_run, deep_folder, tmp_path):
    folder = shutil.copytree(deep_run("medusa") / "export/nxdi", tmp_path / "moved")
    (command,) = [line for line in (folder / "README.md").read_text().splitlines() if "inference_demo --" in line]
    command = command.replace(f"path/to/{deep_folder.name}", shlex.quote(str(deep_folder)))
    shell = f'inference_demo() {{ printf "%s\\n" "$@"; }}; {command}'
    words = subprocess.run(["sh", "-c", shell], cwd=folder, capture_output=True, text=True, check=True).stdout.split()
    model = folder / words[words.index("--model-path") + 1]
    assert (model / "medusa_heads.pt").is_file()
    assert (model / "model.safetensors").is_file()
    assert (folder / words[words.index("--medusa-tree-json") + 1]).is_file()
