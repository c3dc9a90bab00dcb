"""Checkpoints that the released speculators and SpecForge write. Run it with `make test-peers`."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.configs.sections.target import TargetSettings
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.target.model import load_target
from support import twins
from support.runs import ROOT

pytestmark = [
    pytest.mark.outside,
    pytest.mark.skipif("DRAFTHEAD_PEERS" not in os.environ, reason="run `make test-peers`"),
]

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By their writers, with the engines that can express each.
VARIANTS = {
    ("speculators", "default"): ["vllm"],
    ("speculators", "qwen3"): ["vllm"],
    ("speculators", "trained_embedding"): ["vllm"],
    ("speculators", "two_layers"): ["vllm"],
    ("speculators", "dflash"): ["vllm"],
    ("speculators", "dflash2"): ["vllm", "sglang"],
    ("speculators", "dspark"): ["vllm", "sglang"],
    ("speculators", "reduced_dspark"): ["vllm"],
    ("specforge_block", "dflash"): ["vllm", "sglang"],
    ("specforge_block", "dspark"): ["vllm", "sglang"],
    ("specforge", "sglang"): ["vllm", "nxdi"],
    ("specforge", "hf"): ["vllm"],
    ("specforge", "state"): ["vllm", "nxdi"],
}
# These have random or barely trained weights, and propose the same few tokens everywhere.
FEW_PROPOSALS = ("two_layers", "dflash", "dspark", "reduced_dspark")


@pytest.fixture(scope="module")
def smol():
    return load_target(TargetSettings(model=TARGET))


@pytest.fixture(scope="module")
def text(smol):
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = smol.tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    return {"tokens": prompt + twins.generated(smol, prompt, 48), "prompt_length": len(prompt)}


@pytest.fixture(scope="module")
def written_by(text, tmp_path_factory):
    @cache
    def folder(peer):
        out = tmp_path_factory.mktemp(peer)
        (out / "tokens.json").write_text(json.dumps(text))
        python = ROOT / f".venv-{peer.removesuffix('_block')}/bin/python"
        writer = [python, Path(__file__).with_name(f"{peer}_writer.py")]
        done = subprocess.run([*writer, TARGET, out / "tokens.json", out], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[-4000:]
        return out

    return folder


@pytest.mark.parametrize(("peer", "variant"), VARIANTS)
def test_we_propose_what_their_own_forward_pass_does(cli, written_by, smol, text, peer, variant, tmp_path):
    checkpoint = written_by(peer) / variant
    theirs = load_file(written_by(peer) / f"{variant}.safetensors")
    if variant in FEW_PROPOSALS:  # then the logits must tell the anchors apart, by far more than the tolerance
        assert theirs["logits"].std(0).median() > 0.05
    else:
        assert len(theirs["proposals"].unique()) > 10
    imported = open_drafter(checkpoint, TARGET)
    exports = [export_drafter(imported, engine, tmp_path / engine).folder for engine in VARIANTS[peer, variant]]
    for drafter in [imported, *map(open_drafter, exports)]:
        drafter.attach(smol)
        ours = twins.chain_logits(drafter.network, smol, **text)
        if drafter.network.config.tokens_per_anchor:  # the peers run no block that reaches the end of the text
            ours = ours[:-1]
        assert_close(ours, theirs["logits"], atol=2e-4, rtol=1e-4)
        assert torch.equal(drafter.network.vocabulary[ours.argmax(-1)], theirs["proposals"])
    scored = cli("eval", checkpoint, "--target", TARGET, "--limit", 1, "--max-new-tokens", 8, "--json")
    assert json.loads(scored.out)["rounds"] > 0
