"""SGLang's own parsers, loader and model classes, on the CPU, run our exports. Run it with `make test-sglang`.

Importing SGLang takes a while, so one process does the jobs of all tests.
"""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from drafthead.configs.engines import sglang_support
from drafthead.configs.engines.base import Drafting
from drafthead.configs.engines.sglang import TREE_FAMILIES
from drafthead.eval.bench import prometheus
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.exporter import export_drafter
from drafthead.export.opening import open_drafter
from drafthead.models.drafters.checkpoint import Traffic
from drafthead.models.drafters.eagle_config import layer_like
from support import tiny, twins
from support.foreign import TAPS
from support.random_drafter import random_drafter
from support.runs import ROOT
from support.sglang_jobs import (
    GPUS,
    NEEDS_SGLANG,
    PROMPT_LENGTH,
    PYTHON,
    TARGETS,
    TOKENS,
    Jobs,
    with_config,
    without_tensor,
)

pytestmark = NEEDS_SGLANG

METHODS = ("eagle3", "eagle", "draft_model")
# By name: a method, a target, and what the drafter's config changes.
RANDOM = {f"{method}-{name}": (method, name, {}) for method in ("eagle3", "eagle") for name in TARGETS}
RANDOM |= {
    "other_taps": ("eagle3", "llama", {"taps": (1, 3, 7)}),
    "two_taps_from_the_embedding": ("eagle3", "llama", {"taps": (0, 6)}),
    "four_taps": ("eagle3", "qwen3", {"taps": (0, 1, 4, 6)}),
    "norm_before_fc": ("eagle3", "llama", {"switches": ("norm_before_fc",)}),
    "fc_norm": ("eagle3", "llama", {"switches": ("fc_norm",)}),
    "norm_output": ("eagle3", "llama", {"switches": ("norm_output",)}),
    "window": ("eagle3", "llama", {"window": 4}),
    "three_layers": ("eagle3", "llama", {"window": 4, "layer": {"num_hidden_layers": 3}}),
    "full_vocabulary": ("eagle3", "llama", {"draft_vocab_size": 384}),
    "borrowed_head": ("eagle3", "llama", {"draft_vocab_size": 384, "borrows_head": True}),
    "own_embedding": ("eagle3", "llama", {"switches": ("own_embedding",)}),
    "biases": ("eagle", "llama", {"switches": ("attention_bias", "fc_bias")}),
    "own_head": ("eagle", "llama", {"switches": ("own_embedding", "own_head"), "borrows_head": False}),
}
del RANDOM["eagle3-gemma3"]  # it is refused, as SGLang's Gemma 3 captures other states
# SGLang's target stretches dynamic RoPE at every length, so its states are not transformers'.
DYNAMIC_ROPE = ["eagle3-dynamic_rope", "eagle-dynamic_rope"]
SOUND = [*(f"trained-{method}" for method in METHODS), "short_draft_model"]
SOUND += [name for name in RANDOM if name not in DYNAMIC_ROPE]

# By name: a sound export, its damage, how the comparison then fails, and the topic under which `check` reports it.
BROKEN = {
    "taps_only_at_the_top": ("other_taps", with_config(eagle_config=...), "other features", "taps"),
    "taps_not_less_one": ("four_taps", with_config(eagle_config={TAPS: [0, 1, 4, 6]}), "other features", "taps"),
    "norm_before_residual": ("eagle3-llama", with_config(norm_before_residual=True), "other logits", "dropped"),
    "no_fc_bias": ("eagle-llama", without_tensor("fc.bias"), "left random.*model.fc.bias", "missing"),
    "plain_llama_name": (
        "eagle-llama",
        with_config(architectures=["LlamaForCausalLM"]),
        "dropped.*fc.weight",
        "config",
    ),
    "norm_turned_off": ("fc_norm", with_config(fc_norm=...), "dropped.*fc_norm.0.weight", "extra"),
    "no_draft_vocab_size": (
        "borrowed_head",
        with_config(draft_vocab_size=...),
        "AttributeError.*draft_vocab_size",
        "config",
    ),
    "tied_head": ("full_vocabulary", with_config(tie_word_embeddings=True), "AttributeError|dropped", "config"),
    "short_context": (
        "short_draft_model",
        with_config(max_position_embeddings=64),
        "ValueError.*context_length",
        "positions",
    ),
    "no_dtype": ("eagle3-bfloat16", with_config(dtype=..., torch_dtype=...), "another dtype", "dtype"),
}

TREE = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]
LAYER_IDS = [[1, 3, 4], [2, 4, 5], [-1, 2, 6], [2, 4, 8]]
HOOK_CLASSES = ("LlamaForCausalLM", "DeepseekV3ForCausalLM", "GptOssForCausalLM")


@pytest.fixture(scope="module")
def sglang(deep_run, deep_target, tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("sglang"))
    jobs.targets[deep_target.identity.model] = deep_target

    for method in METHODS:
        jobs.add_export(f"trained-{method}", open_drafter(deep_run(method)))
    short = tiny.save(tiny.random_model("qwen3", seed=1, max_position_embeddings=64), jobs.folder / "short")
    jobs.add_export("short_draft_model", open_drafter(short, jobs.target("bfloat16").identity.model))
    for name, (method, target, changes) in RANDOM.items():
        if "layer" in changes:
            changes = changes | {"layer": layer_like(jobs.target(target).layer_config) | changes["layer"]}
        jobs.add_export(name, random_drafter(method, jobs.target(target), **changes))
    for name, (sound, damage, *_) in BROKEN.items():
        damage(shutil.copytree(jobs.folder / sound, jobs.folder / name))
        jobs.add_export(name, jobs.drafters[sound])
    # The same weights, as an author would mean them who trained with this switch.
    jobs.drafters["norm_before_residual"] = random_drafter(
        "eagle3", jobs.target("llama"), switches=("norm_before_residual",)
    )

    export = export_drafter(jobs.drafters["eagle3-mistral"], "sglang", jobs.folder / "eagle3-mistral")
    setup, command = map(shlex.split, export.serve_command.split(" && "))
    jobs.add("avoided_path", "resolve_arguments", setup[1], command=command, platform=GPUS["Hopper"])
    whole_path = [setup[1] if word == "." else word for word in command]
    jobs.add("misread_path", "resolve_arguments", command=whole_path, platform=GPUS["Hopper"])

    tree = Drafting(depth=3, tree=TREE)
    for gpu, platform in GPUS.items():
        for family in TREE_FAMILIES:
            jobs.add_pod(f"tree-{family}-{gpu}", f"eagle3-{family}", platform, tree)
        jobs.add_pod(f"tree-draft_model-{gpu}", "trained-draft_model", platform, tree)
    record = jobs.drafters["trained-eagle3"].record
    record = record.model_copy(update={"traffic": Traffic(tools=True, reasoning=True), "target_dtype": "bfloat16"})
    settings = {"tensor_parallel": 2, "served_name": "my model", "args": "--max-running-requests 64"}
    jobs.add_pod("pod", "trained-eagle3", GPUS["Hopper"], Drafting(depth=2, sampled=True), record, **settings)
    jobs.add_pod("plain_pod", "trained-eagle3", GPUS["Hopper"], Drafting(depth=2))
    jobs.add_pod("plain_pod-baseline", "trained-eagle3", GPUS["Hopper"], None)
    jobs.add_pod("rocm", "trained-eagle3", {"is_hip": True}, Drafting(depth=2), accelerator="MI300X")

    for architecture in HOOK_CLASSES:
        jobs.add(architecture, "set_taps", architecture=architecture, num_layers=8, layer_ids=LAYER_IDS)
    jobs.add("hooks", "list_hooks")
    jobs.add(
        "metrics",
        "count_rounds",
        command=jobs.jobs[0]["command"],
        folder=jobs.folder / "trained-eagle3",
        rounds=[[4, 7], [2, 2]],
    )
    jobs.run()
    return jobs


def assert_sglang_agrees(sglang, name):
    report = sglang.report(name)
    assert not report["dropped"], f"dropped: {report['dropped']}"
    # SGLang builds this norm in an EAGLE-3's later layers too, where it never runs.
    left_random = [name for name in report["left_random"] if not re.search(r"layers\.[1-9]\.input_layernorm", name)]
    assert not left_random, f"left random: {left_random}"
    target_dtype, drafter_dtype = report["default_dtypes"]
    assert drafter_dtype == target_dtype, "another dtype"

    drafter = sglang.drafters[name]
    target = sglang.targets[drafter.record.target.model]
    network = drafter.network.tie_to_target(target.embedding, target.teacher.weight)
    theirs = load_file(sglang.folder / f"{name}.safetensors")
    features = target.features(torch.tensor([*TOKENS, 0]), network.config.taps)
    read_by_drafter = torch.cat([features.taps[tap] for tap in network.config.taps] or [features.final], dim=1)
    assert_close(theirs["features"], read_by_drafter, atol=1e-4, rtol=1e-4, msg=lambda how: f"other features: {how}")

    ours = twins.chain_logits(network, target, TOKENS, PROMPT_LENGTH)
    assert (report["token_map"] or list(range(ours.shape[-1]))) == network.vocabulary.tolist()
    assert_close(theirs["logits"], ours, atol=1e-4, rtol=1e-4, msg=lambda how: f"other logits: {how}")
    print(f"{name}: the logits differ by at most {(theirs['logits'] - ours).abs().max():.1e}")


@pytest.mark.parametrize("name", SOUND)
def test_it_loads_an_export_whole_captures_its_taps_and_gives_our_logits(sglang, name):
    assert_sglang_agrees(sglang, name)


@pytest.mark.parametrize("name", DYNAMIC_ROPE)
def test_it_starts_where_the_targets_context_is_beyond_its_position_limit(sglang, name):
    assert sglang.report(name)["left_random"] == []


@pytest.mark.parametrize("name", BROKEN)
def test_what_check_finds_does_break_it(sglang, name):
    with pytest.raises(AssertionError, match=BROKEN[name][2]):
        assert_sglang_agrees(sglang, name)
    (sglang.folder / name / "drafthead.json").unlink()  # as in someone else's checkpoint
    target = sglang.drafters[name].record.target_files()
    findings = check_files(Artifact(sglang.folder / name), "sglang", target=target)
    assert BROKEN[name][3] in {finding.topic for finding in findings}


def test_the_command_for_this_machine_avoids_a_path_that_it_misreads(sglang):
    with pytest.raises(AssertionError, match=r"params\.json"):
        sglang.report("misread_path")
    assert sglang.report("avoided_path")["speculative_algorithm"] == "EAGLE3"


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("family", [*TREE_FAMILIES, "draft_model"])
def test_it_finds_a_backend_for_our_tree(sglang, family, gpu):
    settings = sglang.report(f"tree-{family}-{gpu}")
    assert [settings[f"speculative_{key}"] for key in ("num_steps", "eagle_topk", "num_draft_tokens")] == [3, 3, 8]


def test_it_takes_every_flag_of_a_pod(sglang):
    expected = {"host": "0.0.0.0", "port": 30000, "served_model_name": "my model", "tp_size": 2, "dtype": "bfloat16"}
    expected |= {"max_running_requests": 64, "enable_metrics": True, "speculative_use_rejection_sampling": True}
    expected |= {"tool_call_parser": "auto", "reasoning_parser": "auto"}
    settings = sglang.report("pod")
    assert {key: settings[key] for key in expected} == expected


def test_both_servers_of_the_pair_run_as_many_requests(sglang):
    assert (
        sglang.report("plain_pod")["max_running_requests"]
        == sglang.report("plain_pod-baseline")["max_running_requests"]
    )


def test_on_rocm_the_target_can_sample(sglang):
    assert sglang.report("rocm")["speculative_use_rejection_sampling"]


@pytest.mark.parametrize("architecture", HOOK_CLASSES)
def test_each_numbering_of_the_taps_is_the_hooks(sglang, deep_target, architecture):
    target = deep_target.identity.model_copy(update={"architecture": architecture})
    assert [sglang_support.captured_taps(layer_ids, target) for layer_ids in LAYER_IDS] == sglang.report(architecture)


def test_the_table_of_targets_agrees_with_the_classes(sglang, deep_target):
    compared = 0
    for architecture, (lends, sets_taps, sets_dflash_taps, sets_dspark_taps) in sglang.report("hooks").items():
        row = sglang_support.target_class(deep_target.identity.model_copy(update={"architecture": architecture}))
        if row and "unknown" not in (row.eagle, row.taps):
            assert (row.eagle != "no", row.taps != "no") == (lends, lends and sets_taps), architecture
            compared += 1
        if row and row.dflash != "unknown":
            assert (row.dflash != "no") == sets_dflash_taps, architecture
        if row and row.dspark != "unknown":
            assert (row.dspark != "no") == (sets_dflash_taps or sets_dspark_taps), architecture
    assert compared > 100


def test_the_table_is_what_the_script_writes(tmp_path):
    (site_packages,) = (ROOT / PYTHON).parents[1].glob("lib/*/site-packages")
    script = [sys.executable, ROOT / "scripts/sglang_support.py", site_packages, "--output", tmp_path / "table"]
    subprocess.run(script, check=True)
    assert (tmp_path / "table").read_text() == (ROOT / "configs/engines/sglang_targets.json").read_text()


def test_bench_reads_its_page_of_metrics(sglang):
    before, after = map(prometheus.parse, sglang.report("metrics"))
    use = prometheus.use_between(before, [after], after)
    assert (use.rounds, use.accepted, use.preemptions, use.kv_cache_peak) == (6, 9, 3, 0.5)
    assert use.queue_seconds / use.queued == 0.25
