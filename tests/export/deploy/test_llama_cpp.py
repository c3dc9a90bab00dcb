"""What a block drafter's card says of llama.cpp."""

import re
import shlex
from dataclasses import replace

import pytest

from drafthead.configs.engines.base import Drafting
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.sections.target import TargetSettings
from drafthead.export.artifact import Artifact
from drafthead.export.deploy.documents import render_documents
from drafthead.export.deploy.llama_cpp import CONVERTER, llama_cpp_handover
from drafthead.export.deploy.places import Places
from drafthead.export.engines.registry import exported_serving
from drafthead.export.exporter import export_drafter
from drafthead.export.publish import Publication
from drafthead.models.drafters.block_config import Visibility
from drafthead.models.target.model import load_target
from support import tiny
from support.export_files import card_text
from support.random_drafter import random_drafter

PLACES = Places(export="./out", target="org/Model", work="work", served_name="model", args=[])
LLAMA3_ROPE = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0}}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tiny.save(tiny.random_model(num_hidden_layers=8), tmp_path_factory.mktemp("target"))
    return load_target(TargetSettings(model=str(folder)))


def with_target(drafter, **facts):
    identity = drafter.record.target.model_copy(update=facts)
    return replace(drafter, record=drafter.record.model_copy(update={"target": identity}))


def test_the_cards_commands_quote_a_name_and_write_outside_the_export(target, tmp_path):
    name = "it's ``` $(x)"
    drafter = with_target(random_drafter("dspark", target), model=f"/srv/{name}")
    card = card_text(export_drafter(drafter, "vllm", tmp_path, settings=ExportSettings(vllm={"depth": 2})))
    commands = re.search(r"^## llama.cpp\n\n.*?\n\n(`{4})sh\n(.*?)\n\1\n\n## Kubernetes", card, re.M | re.DOTALL)[2]
    (*_, work), of_target, converter, server = map(shlex.split, commands.splitlines())
    assert work.startswith("../")
    assert of_target == ["python", CONVERTER, f"path/to/{name}", "--outfile", f"{work}/target.gguf"]
    assert converter[:5] == ["python", CONVERTER, ".", "--target-model-dir", f"path/to/{name}"]
    assert server[:5] == ["llama-server", "-m", of_target[-1], "-md", converter[-1]]
    assert server[5:] == ["--spec-type", "draft-dspark", "--spec-draft-n-max", "2", "--jinja"]


def test_the_card_says_why_it_has_no_commands(target, tmp_path):
    drafter = with_target(random_drafter("dflash", target), architecture="Qwen3MoeForCausalLM")
    card = card_text(export_drafter(drafter, "vllm", tmp_path))
    assert "it is not known to serve a block drafter for this family of targets.\n\n## Kubernetes" in card
    assert "llama-server" not in card


def test_what_lies_on_the_hub_is_downloaded_first(target, tmp_path):
    drafter = with_target(random_drafter("dflash", target), model="org/Model", revision="abc123")
    drafter = replace(drafter, record=drafter.record.model_copy(update={"chat_template": "{{ x }}"}))
    manifest = Artifact(export_drafter(drafter, "vllm", tmp_path).folder).manifest
    serving = replace(exported_serving(manifest), drafting=manifest.drafting)
    card = render_documents(drafter, serving, manifest, [], Publication(repository="me/out"))["README.md"]
    download = "hf download me/out --local-dir ./out"
    work = f"./out-{drafter.fingerprint[:8]}-work"
    assert f"{download} && vllm serve" in card
    assert f"{download}\nmkdir -p {work}\nhf download org/Model --revision abc123 --local-dir {work}/target\n" in card
    assert f"./out --target-model-dir {work}/target" in card
    assert "--jinja --chat-template-file ./out/chat_template.jinja" in card


@pytest.mark.parametrize(
    ("method", "changes", "layer", "words"),
    [
        ("dflash", {}, LLAMA3_ROPE, "llama3 scaling of RoPE"),
        ("dflash", {}, {"hidden_act": "gelu"}, "activation"),
        ("dflash", {"sample_from_anchor": True}, {}, "other_first_slot"),
        ("dflash", {"visibility": (Visibility(2),)}, {}, "window"),
        ("dflash2", {}, {}, "16 candidates"),
        ("dspark", {"borrows_head": False}, {}, "own head"),
    ],
)
def test_there_are_no_commands_for_a_drafter_that_it_would_misread(target, method, changes, layer, words):
    drafter = random_drafter(method, target)
    config = drafter.network.config
    config = config.model_copy(update=changes | {"layer": config.layer | layer})
    handover = llama_cpp_handover(config, drafter.record, Drafting(depth=3), PLACES)
    assert handover.commands is None
    assert words in handover.obstacle


def test_the_card_of_another_method_says_nothing_of_it(target):
    drafter = random_drafter("eagle3", target)
    assert llama_cpp_handover(drafter.network.config, drafter.record, Drafting(depth=3), PLACES) is None
