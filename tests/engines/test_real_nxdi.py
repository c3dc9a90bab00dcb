"""NxDI's own loader and model code, on the CPU, run our exports. Run it with `make test-nxdi`."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.configs.sections.export import ExportSettings
from drafthead.eval.acceptance.replay import replay
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.export.provenance.measured import read_evaluation_summary
from drafthead.models.batch import Document
from drafthead.models.decoding.tree import Tree
from support import tiny, twins
from support.methods import nxdi_methods
from support.runs import ROOT, edit_json

CHECKOUTS = [os.environ.get(name) for name in ("DRAFTHEAD_NXDI", "DRAFTHEAD_NXD")]
pytestmark = [pytest.mark.outside, pytest.mark.skipif(not all(CHECKOUTS), reason="run `make test-nxdi`")]

NXDI = {"generation": 2, "max_model_len": 256}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE["rope_type"] = "llama3"


def run_in_nxdi(folder, tokens, prompt_length):
    """Return NxDI's report and logits, from the card's own `inference_demo` command and the steps before it."""
    command = re.search(r"^.*inference_demo --.*$", (folder / "README.md").read_text(), re.MULTILINE)[0]
    target = open_drafter(folder).record.target.model
    setup, arguments = command.replace(f"path/to/{Path(target).name}", target).split("inference_demo ")
    subprocess.run(["sh", "-c", f"{setup} true"], cwd=folder, check=True)
    output = folder.with_name("result")
    job = {
        "arguments": shlex.split(arguments),
        "neuron_config": str(folder / "neuron_config.json"),
        "depth": 3,
        "tokens": tokens,
        "prompt_length": prompt_length,
        "output": str(output),
    }
    jobs = folder.with_name("jobs.json")
    jobs.write_text(json.dumps([job]))
    runner = [ROOT / ".venv-nxdi/bin/python", Path(__file__).with_name("nxdi_runner.py")]
    checkouts = [Path(checkout).resolve() for checkout in CHECKOUTS]
    done = subprocess.run([*runner, *checkouts, jobs], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(output.with_suffix(".json").read_text()), load_file(output.with_suffix(".safetensors"))["logits"]


def assert_loaded_whole(report):
    for key in ("missing", "dropped", "unknown_settings", "differing_settings"):
        assert report[key] == [], key


def assert_nxdi_agrees(drafter, prompt, folder):
    target = drafter.load_target()
    network = drafter.network
    drafter.attach(target)
    reply = twins.greedy(target, prompt, 24)
    # Without a depth, the export would take the one that the run's evaluation predicts to be fastest.
    export_drafter(drafter, "nxdi", folder, settings=ExportSettings(nxdi=NXDI | {"depth": 3}))
    report, theirs = run_in_nxdi(folder, prompt + reply, len(prompt))
    assert_loaded_whole(report)
    ours = twins.chain_logits(network, target, prompt + reply, len(prompt))
    print(f"{network.config.method}: largest difference {(theirs[..., network.vocabulary] - ours).abs().max():.1e}")
    assert len(ours) > 5
    assert_close(theirs[..., network.vocabulary], ours, atol=1e-3, rtol=1e-4)
    assert theirs.argmax(-1).tolist() == network.vocabulary[ours.argmax(-1)].tolist()
    if network.config.method == "medusa":
        settings = json.loads((folder / "neuron_config.json").read_text())
        assert (report["tree_nodes"], report["tree_depth"]) == (settings["medusa_speculation_length"], 3)
    else:
        (rounds,) = replay(network, twins.batch_of(target, network, [Document.of_reply(prompt, reply)]))
        assert report["drafts_per_round"] == 3
        assert report["text"][: len(reply)] == reply
        assert report["accepted"][: len(rounds) - 1] == rounds[:-1]  # ours cuts the last round short
        assert any(rounds)


@pytest.fixture(scope="module")
def llama3(tmp_path_factory):
    model = tiny.learnt_model(num_hidden_layers=8, rope_parameters=LLAMA3_ROPE | {"rope_theta": 500.0})
    folder = tiny.save(model, tmp_path_factory.mktemp("llama3"))
    edit_json(folder / "config.json", rope_parameters=..., rope_theta=500.0, rope_scaling=LLAMA3_ROPE)  # as Meta's is
    return folder


@nxdi_methods
def test_a_tiny_llama_with_scaled_rope(whole_run, llama3, method, tmp_path):
    assert_on_a_long_reply(open_drafter(whole_run(f"target.model={llama3}", f"drafter.method={method}")), tmp_path)


def test_a_draft_model_for_qwen3(whole_run, tmp_path):
    big = tiny.save(tiny.learnt_model("qwen3"), tmp_path / "big")
    small = tiny.save(tiny.small_model("qwen3"), tmp_path / "small")
    edit_json(big / "config.json", rope_parameters=..., rope_theta=500.0)
    assert_on_a_long_reply(open_drafter(whole_run(f"target.model={big}", f"drafter.init={small}")), tmp_path)


def test_joint_medusa_with_its_merged_target(whole_run, llama3, tmp_path):
    joint = "train.joint={rank: 4, head_weight: 1, learning_rate: 0.005, max_kl: 99, min_agreement: 0}"
    assert_on_a_long_reply(open_drafter(whole_run(f"target.model={llama3}", "drafter.method=medusa", joint)), tmp_path)


def test_an_eagle_tree(whole_run, llama3, tmp_path):
    with_trees = ["export.engines=nxdi", "export.nxdi.depth=null"]  # or no tree is searched
    run = whole_run(f"target.model={llama3}", "drafter.method=eagle", "train.max_steps=8", *with_trees)
    folder = tmp_path / "export"
    drafter = open_drafter(run)
    target = drafter.load_target()
    measured = read_evaluation_summary(run / "eval", drafter.fingerprint, "nxdi")
    drafter.attach(target)
    searched = list(map(list, Tree.of([[0], [2], [0, 0], [0, 1], [2, 0], [0, 0, 0], [2, 0, 0]]).packed().paths))
    scored = measured.tree.model_copy(update={"paths": searched, "depth": 3})
    measured = measured.model_copy(update={"tree": scored, "tree_prediction": "faster than the chain"})
    export_drafter(drafter, "nxdi", folder, settings=ExportSettings(nxdi=NXDI), measured=measured)
    tree = Tree.of(json.loads((folder / "drafthead.json").read_text())["drafting"]["tree"])
    prompt = max(twins.encoded(target, 8, seed=3), key=lambda ids: len(twins.greedy(target, ids, 24)))
    reply = twins.greedy(target, prompt, 24)
    report, _ = run_in_nxdi(folder, prompt + reply, len(prompt))
    assert_loaded_whole(report)
    assert report["text"][: len(reply)] == reply
    # Only the first round: later ones read a cache that NxDI has filled from other nodes' features.
    text = torch.tensor(prompt + reply[:1])
    assert report["drafts"][0] == twins.first_drafts(drafter.network, text.tolist(), target.features(text, ()), tree)
    assert any(report["accepted"])


def assert_on_a_long_reply(drafter, tmp_path):
    target = drafter.load_target()
    prompt = max(twins.encoded(target, 8, seed=3), key=lambda ids: len(twins.greedy(target, ids, 24)))
    assert_nxdi_agrees(drafter, prompt, tmp_path / "export")


@pytest.mark.parametrize("method", ["eagle", "eagle3", "medusa"], indirect=True)
def test_the_quickstarts_drafters(method, tmp_path, monkeypatch):
    run = ROOT / "runs/test-vllm" / method
    if not (run / "drafter").exists():
        pytest.skip(f"run `drafthead run quickstart drafter.method={method} output=runs/test-vllm/{method}`")
    monkeypatch.setenv("PATH", f"{ROOT / '.venv/bin'}{os.pathsep}{os.environ['PATH']}")  # for `hf download`
    drafter = open_drafter(run)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = drafter.load_target().tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert_nxdi_agrees(drafter, prompt, tmp_path / "export")
