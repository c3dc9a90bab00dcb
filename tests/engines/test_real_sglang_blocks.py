"""SGLang's own parsers, loader and model classes, on the CPU, run our block drafters. Run it with `make test-sglang`.

`DRAFTHEAD_BLOCK_RUNS` may name trained runs or exports to hold to the same, with colons between them.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoTokenizer

from drafthead.configs.engines.base import Drafting
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.opening import open_drafter
from drafthead.models.batch import Document
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.block_config import Visibility
from support import block_formats, tiny, twins
from support.random_drafter import random_drafter
from support.runs import edit_json
from support.sglang_jobs import GPUS, NEEDS_SGLANG, PROMPT_LENGTH, TOKENS, Jobs, with_config, without_tensor

pytestmark = NEEDS_SGLANG

METHODS = ("dflash", "dflash2", "dspark")
TRAINED = {f"trained-{Path(run).name}": run for run in os.environ.get("DRAFTHEAD_BLOCK_RUNS", "").split(":") if run}
# Only when it is to verify some of the drafts does SGLang build DSpark's confidence head.
WITH_CONFIDENCE = {"SGLANG_RAGGED_VERIFY_MODE": "compact"}
WINDOW = {"visibility": (Visibility(6),) * 2}

# By name: a method, a target, what the drafter's config changes, and the depth to serve.
RANDOM = {method: (method, "bfloat16", {}, 3) for method in METHODS}
RANDOM |= {f"{method}-window": (method, "qwen3", WINDOW, 3) for method in METHODS}
RANDOM |= {f"{method}-shallower": (method, "llama3_rope", {}, 2) for method in METHODS}
RANDOM |= {
    "causal": ("dflash", "yarn", {"visibility": (Visibility(causal=True),) * 2}, 3),
    "mixed_layers": ("dflash", "mistral", {"visibility": (Visibility(3, causal=True), Visibility())}, 3),
    "other_taps": ("dflash", "phi3", {"taps": (3, 7)}, 3),
    "one_tap_and_biases": ("dflash", "llama", {"taps": (1,), "switches": ("attention_bias",)}, 3),
    "separate_head": ("dflash", "llama", {"borrows_head": False}, 3),
    "scaled_logits": ("dflash2", "llama", {"output_multiplier": 0.5, "final_logit_softcapping": 2.0}, 3),
    "copied_head": ("dflash2", "llama", {"switches": ("own_head",), "borrows_head": False}, 3),
    "idle_root_slot": ("dspark", "llama", {"sample_from_anchor": False}, 3),
}
SOUND = [*RANDOM, "mask_in_tokenizer", "speculators", *TRAINED]


def with_nested(**changes):
    def damage(folder):
        nested = json.loads((folder / "config.json").read_text())["dflash_config"] | changes
        edit_json(folder / "config.json", dflash_config={key: value for key, value in nested.items() if value != ...})

    return damage


def causal_only_nested(folder):
    with_config(is_causal=...)(folder)
    with_nested(causal=True)(folder)


def as_speculators(folder):
    """Rewrite an export's config in speculators' format."""
    keys = json.loads((folder / "config.json").read_text())
    architecture = keys["architectures"][0].replace("Qwen3DSparkModel", "DSparkDraftModel")
    (folder / "config.json").write_text(json.dumps(block_formats.speculators(keys) | {"architectures": [architecture]}))


# By name: a sound export, its damage, how the comparison then fails, and the topic under which `check` reports it.
BROKEN = {
    "causal_only_nested": ("causal", causal_only_nested, "other logits", "causality"),
    "untyped_layers": ("causal", with_config(model_type="llama", layer_types=...), "other logits", "causality"),
    "window_not_turned_on": ("dflash-window", with_config(use_sliding_window=...), "sliding_window", "config"),
    "unnamed_taps": ("other_taps", with_nested(target_layer_ids=...), "other features", "config"),
    "no_hidden_norm": ("dflash", without_tensor("hidden_norm.weight"), "left random.*hidden_norm", "missing"),
    "head_not_asked_for": ("separate_head", with_config(has_own_lm_head=...), "dropped.*lm_head", "dropped"),
    "no_conv_sizes": ("dflash2", with_nested(conv_kernel_size=..., conv_group_size=...), "dropped.*_conv", "config"),
    "no_markov_head_type": ("dspark", with_config(markov_head_type=...), "requires markov_head_type", "config"),
    "speculators_dflash": ("dflash", as_speculators, "model_type", "config"),
}


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("sglang"))
    jobs.depths = {}

    def add(name, drafter, depth=3, environment=WITH_CONFIDENCE):
        jobs.depths[name] = depth
        environment = environment if drafter.network.config.method == "dspark" else {}
        jobs.add_export(name, drafter, "run_blocks", depth, platform=GPUS["Hopper"], environment=environment)

    def add_changed(name, sound, change):
        change(shutil.copytree(jobs.folder / sound, jobs.folder / name))
        add(name, jobs.drafters[sound])

    for name, (method, target, changes, depth) in RANDOM.items():
        add(name, random_drafter(method, jobs.target(target), **changes), depth)
    add("idle_confidence", jobs.drafters["dspark"], environment={})
    for name, (sound, damage, *_) in BROKEN.items():
        add_changed(name, sound, damage)
    add_changed("speculators", "dspark", as_speculators)
    add_changed("dflash_from_anchor", "dflash", with_config(sample_from_anchor=True))

    folder = tiny.save(tiny.random_model(num_hidden_layers=8, initializer_range=0.1), jobs.folder / "has_a_mask")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|MASK|>"])
    tokenizer.save_pretrained(folder)
    add("mask_in_tokenizer", random_drafter("dflash", jobs.load_target(str(folder))))
    add_changed("unnamed_mask", "mask_in_tokenizer", with_nested(mask_token=...))

    for name, run in TRAINED.items():
        drafter = open_drafter(run)
        jobs.load_target(drafter.record.target.model)
        add(name, drafter, drafter.network.config.depth)

    for method in METHODS:
        for gpu, platform in GPUS.items():
            jobs.add_pod(f"pod-{method}-{gpu}", method, platform, Drafting(depth=2))
        jobs.add_pod(f"pod-{method}-ROCm", method, {"is_hip": True}, Drafting(depth=2), accelerator="MI300X")
    jobs.run()
    return jobs


@torch.no_grad()
def assert_sglang_agrees(sglang, name):
    report = sglang.report(name)
    assert not report["dropped"], f"dropped: {report['dropped']}"
    assert not report["left_random"], f"left random: {report['left_random']}"
    target_dtype, drafter_dtype = report["default_dtypes"]
    assert drafter_dtype == target_dtype, "another dtype"

    drafter = sglang.drafters[name]
    target = sglang.targets[drafter.record.target.model]
    network = drafter.network.tie_to_target(target.embedding, target.teacher.weight)
    theirs = load_file(sglang.folder / f"{name}.safetensors")

    def compare(what, ours):
        largest = ours[ours.isfinite()].abs().max().item()  # a real target's states reach tens of thousands
        assert_close(theirs[what], ours, atol=2e-5 * largest, rtol=1e-4, msg=lambda how: f"other {what}: {how}")
        return f"the {what} by at most {(theirs[what] - ours).nan_to_num().abs().max():.1e}"

    depth = sglang.depths[name]
    features = target.features(torch.tensor([*TOKENS, 0]), network.config.taps)
    differences = [
        compare("features", torch.cat([features.taps[tap] for tap in network.config.taps], dim=1)),
        compare("logits", twins.chain_logits(network, target, TOKENS, PROMPT_LENGTH, depth)),
    ]
    if network.config.method == "dflash2":
        roots = range(PROMPT_LENGTH, len(TOKENS) - depth)
        ours = [twins.first_drafts(network, TOKENS[: root + 1], features[:root], Tree.chain(depth)) for root in roots]
        assert theirs["drafts"].tolist() == ours
    if network.config.method == "dspark":
        document = Document.of_reply(TOKENS[:PROMPT_LENGTH], TOKENS[PROMPT_LENGTH:])
        batch = twins.batch_of(target, network, [document], depth)
        confidence = network.confidence_logits(network.unroll(batch), batch.previous_tokens)
        differences.append(compare("confidence", confidence[batch.valid.all(1)]))
    print(f"{name} differs in {', '.join(differences)}")


@pytest.mark.parametrize("name", SOUND)
def test_it_loads_a_block_drafter_whole_captures_its_taps_and_gives_our_logits(sglang, name):
    assert_sglang_agrees(sglang, name)


def test_by_default_it_leaves_out_only_the_confidence_head_which_changes_no_logit(sglang):
    assert sglang.report("idle_confidence")["dropped"] == ["confidence_head.proj.bias", "confidence_head.proj.weight"]
    without, with_head = (load_file(sglang.folder / f"{name}.safetensors") for name in ("idle_confidence", "dspark"))
    assert torch.equal(without["logits"], with_head["logits"])


def findings_by_topic(sglang, name):
    (sglang.folder / name / "drafthead.json").unlink()  # as in someone else's checkpoint
    target = sglang.drafters[name].record.target_files()
    return {finding.topic: finding for finding in check_files(Artifact(sglang.folder / name), "sglang", target=target)}


@pytest.mark.parametrize("name", BROKEN)
def test_what_check_finds_in_a_block_drafter_does_break_it(sglang, name):
    with pytest.raises(AssertionError, match=BROKEN[name][2]):
        assert_sglang_agrees(sglang, name)
    assert BROKEN[name][3] in findings_by_topic(sglang, name)


def test_it_ignores_sample_from_anchor_in_a_dflash_as_check_says(sglang):
    assert_sglang_agrees(sglang, "dflash_from_anchor")
    assert "first slot" in findings_by_topic(sglang, "dflash_from_anchor")


def test_it_refuses_our_mask_token_without_its_name_if_the_tokenizer_has_one_of_its_own(sglang):
    with pytest.raises(AssertionError, match="mask_token_id conflicts with tokenizer"):
        sglang.report("unnamed_mask")


@pytest.mark.parametrize("gpu", [*GPUS, "ROCm"])
@pytest.mark.parametrize("method", METHODS)
def test_it_takes_a_pods_flags_for_a_block_below_the_trained_size(sglang, method, gpu):
    settings = sglang.report(f"pod-{method}-{gpu}")
    assert settings["speculative_algorithm"] == ("DSPARK" if method == "dspark" else "DFLASH")
    assert settings["speculative_num_draft_tokens"] == 3
