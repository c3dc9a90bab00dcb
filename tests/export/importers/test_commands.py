"""Drafters with traits that only other trainers give them go through every command."""

import json

import pytest
from torch.testing import assert_close

from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.train import job
from drafthead.train.warm_start import plan_run
from support import block_formats, twins
from support.random_drafter import IMPORTED_BLOCK_DRAFTERS, layered_eagle3, random_drafter

TEXT = list(range(260, 285))


def reduced_dspark(target, folder):
    network = random_drafter("dspark", target, **IMPORTED_BLOCK_DRAFTERS["dspark"]).network
    return block_formats.saved(network, folder, block_formats.speculators)


def eagle3_with_two_layers(target, folder):
    export_drafter(layered_eagle3(target, 2), "vllm", folder)
    (folder / "drafthead.json").unlink()
    return folder


def logits(drafter, target, tokens):
    drafter.attach(target)
    return twins.chain_logits(drafter.network, target, TEXT, 5)[..., drafter.network.draft_ids(tokens)]


@pytest.mark.slow
@pytest.mark.parametrize("write", [reduced_dspark, eagle3_with_two_layers])
def test_it_is_scored_decoded_converted_and_continued(cli, recipe, target, target_folder, write, tmp_path):
    theirs = write(target, tmp_path / "theirs")
    on_target = ["--target", target_folder]
    scored = cli("eval", theirs, *on_target, "--limit", 1, "--max-new-tokens", 6, "--accelerator", "H100", "--json")
    assert json.loads(scored.out)["rounds"] > 0
    prompt = target.tokenizer.encode("<|user|>ban ken<|end|>\n<|assistant|>")
    reply = target.tokenizer.decode(twins.greedy(target, prompt, 6), skip_special_tokens=True)
    assert cli("generate", theirs, "ban ken", *on_target, "--max-new-tokens", 6).out.strip() == reply.strip()
    exported = cli("export", theirs, *on_target, "--engine", "vllm", "--output", tmp_path / "served")
    assert exported.code == 0, exported.err
    for folder in (theirs, tmp_path / "served"):
        checked = cli("check", folder, "--engine", "vllm", *on_target, "--no-probe")
        assert checked.code == 0, checked.out

    standstill = ["train.learning_rate=1e-12", "train.max_steps=1", "data.max_samples=8"]
    continued = job.train(plan_run(recipe(f"drafter.init={theirs}", "drafter.rebuild_vocabulary=true", *standstill)))
    start = open_drafter(theirs, str(target_folder))
    kept = start.network.vocabulary[continued.network.draft_ids(start.network.vocabulary) >= 0]
    assert len(kept) > 0
    assert_close(logits(continued, target, kept), logits(start, target, kept), atol=1e-3, rtol=1e-3)
