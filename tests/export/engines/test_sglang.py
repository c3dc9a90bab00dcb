"""SGLang's exports, commands and checks. `tests/engines/test_real_sglang.py` holds them to SGLang's own code."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

from drafthead.configs.engines.base import DrafterShape, Drafting
from drafthead.configs.engines.flags import value_of
from drafthead.configs.engines.registry import refusal
from drafthead.configs.engines.sglang_support import captured_taps, layer_ids_for
from drafthead.configs.sections.export import ExportSettings
from drafthead.errors import InputError
from drafthead.eval.speedup import _draft_passes
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.deploy.places import Places
from drafthead.export.engines.sglang.engine import ENGINE
from drafthead.export.exporter import export_drafter
from drafthead.export.manifest import AcceptanceScore, EvaluationSummary
from drafthead.export.opening import open_drafter
from drafthead.export.roundtrip import require_same_proposals
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.checkpoint import Traffic, TrainedDrafter
from drafthead.models.target.files import TargetFiles
from support import foreign, tiny
from support.export_files import alert_expression, card_text, read_container
from support.foreign import TAPS
from support.random_drafter import random_drafter

TREE = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0]]
SHAPE_FLAGS = ("--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens")


@pytest.fixture(scope="module")
def target(bfloat16_target):
    return bfloat16_target


@pytest.fixture(scope="module")
def drafters(target):
    return {"eagle3": random_drafter("eagle3", target, taps=(0, 3, 6)), "eagle": random_drafter("eagle", target)}


@pytest.fixture(scope="module")
def exports(drafters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {method: export_drafter(drafter, "sglang", folder / method) for method, drafter in drafters.items()}


def parts(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def serving_of(target, method="eagle3", *, facts=(), settings=None, **more):
    identity = target.identity.model_copy(update=dict(facts))
    return ExportSettings(sglang=settings or {}).serving("sglang", method, target=identity, **more)


def launch_of(drafter, serving, export="/export"):
    return ENGINE.launch(drafter, serving, Places.on_this_machine(drafter.record, serving.settings, export))


def test_eagle3_names_its_taps_as_outputs_and_has_the_targets_dtype(exports):
    keys, tensors = parts(exports["eagle3"].folder)
    assert keys["architectures"] == ["LlamaForCausalLMEagle3"]
    assert keys["eagle_config"] == {TAPS: [-1, 2, 5]}
    assert keys["draft_vocab_size"] == len(tensors["d2t"]) == 32
    assert keys["dtype"] == "bfloat16"


def test_eagle_has_a_bias_of_zeros(exports):
    keys, tensors = parts(exports["eagle"].folder)
    assert keys["architectures"] == ["LlamaForCausalLMEagle"]
    assert torch.equal(tensors["fc.bias"], torch.zeros(48))


@pytest.mark.parametrize("method", ["eagle3", "eagle"])
def test_an_export_converts_to_another_engine(exports, drafters, method, tmp_path):
    export_drafter(open_drafter(exports[method].folder), "vllm", tmp_path / "out")
    require_same_proposals(drafters[method].network, open_drafter(tmp_path / "out").network)


def test_a_draft_model_gets_the_targets_context_and_dtype(target, tmp_path):
    small = tiny.save(tiny.random_model(num_hidden_layers=1, max_position_embeddings=64), tmp_path / "small")
    findings = {
        finding.topic: finding.severity
        for finding in check_files(Artifact(small), "sglang", target=TargetFiles(target.identity.model))
    }
    assert findings == {"positions": "error", "dtype": "warning"}
    export = export_drafter(open_drafter(small, target.identity.model), "sglang", tmp_path / "out")
    keys, _ = parts(export.folder)
    assert (keys["max_position_embeddings"], keys["dtype"]) == (512, "bfloat16")
    assert "--speculative-algorithm STANDALONE" in export.serve_command


def test_an_embedding_that_sglang_would_replace_by_another_is_refused(target, tmp_path):
    drafter = random_drafter("eagle3", target, switches=("own_embedding",))
    drafter.network.own_embedding[5] += 0.01
    with pytest.raises(InputError, match="gives a drafter the target's embedding"):
        export_drafter(drafter, "sglang", tmp_path / "out")


@pytest.mark.parametrize(
    ("method", "changes", "without", "errors"),
    [
        ("eagle3", {}, None, set()),
        ("eagle3", {"eagle_config": {}}, None, {"taps"}),
        ("eagle3", {"eagle_config": {TAPS: [0, 3, 6]}}, None, {"taps"}),
        ("eagle3", {"norm_before_residual": True}, None, {"engine", "dropped"}),
        ("eagle3", {"tie_word_embeddings": True}, None, {"config"}),
        ("eagle3", {"draft_vocab_size": None}, None, {"extra", "missing"}),
        ("eagle3", {"architectures": ["LlamaForCausalLM"]}, None, {"config"}),
        ("eagle3", {"max_position_embeddings": 64}, None, {"positions"}),
        ("eagle3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, None, {"rope"}),
        ("eagle", {}, None, set()),
        ("eagle", {"bias": True}, None, set()),  # the attention's biases that this turns on start as zeros
        ("eagle", {}, "fc.bias", {"missing"}),
        ("eagle", {"architectures": ["LlamaForCausalLM"]}, None, {"config"}),
    ],
)
def test_check_reads_anyones_checkpoint_as_sglang_would(exports, target, method, changes, without, errors, tmp_path):
    keys, tensors = parts(exports[method].folder)
    tensors.pop(without, None)
    folder = foreign.save(tmp_path / "theirs", keys | changes, tensors)
    findings = check_files(Artifact(folder), "sglang", target=TargetFiles(target.identity.model))
    assert {finding.topic for finding in findings if finding.severity == "error"} == errors


def test_a_path_that_sglang_takes_for_mistrals_format_is_avoided(exports, drafters, target, tmp_path):
    serving = serving_of(target, drafting=Drafting(depth=3))
    local = launch_of(drafters["eagle3"], serving, "/runs/Mistral 7B/eagle3").command
    assert local.startswith("cd '/runs/Mistral 7B/eagle3' && sglang serve")
    assert value_of("--speculative-draft-model-path", shlex.split(local)) == "."
    published = launch_of(drafters["eagle3"], serving, "me/mistral-eagle3").command
    assert published.startswith("hf download me/mistral-eagle3 --local-dir ./drafter && sglang serve")
    assert launch_of(drafters["eagle3"], serving, "me/eagle3").command.startswith("sglang serve")
    moved = shutil.copytree(exports["eagle3"].folder, tmp_path / "leanstral")
    assert "path" in {finding.topic for finding in check_files(Artifact(moved), "sglang")}


@pytest.mark.parametrize(
    ("architecture", "taps", "layer_ids"),
    [
        ("LlamaForCausalLM", [0, 3, 7], [-1, 2, 6]),
        ("DeepseekV3ForCausalLM", [2, 4, 5], [1, 3, 4]),
        ("DeepseekV3ForCausalLM", [3, 4, 5], [3, 4, 5]),
        ("DeepseekV3ForCausalLM", [1, 4, 5], None),
    ],
)
def test_taps_are_numbered_as_the_targets_class_counts(target, architecture, taps, layer_ids):
    facts = target.identity.model_copy(update={"architecture": architecture})
    assert layer_ids_for(taps, facts) == layer_ids
    assert layer_ids is None or captured_taps(layer_ids, facts) == taps


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"method": "medusa"}, "has no medusa"),
        ({"shape": DrafterShape(traits={"norm_before_residual"})}, "cannot express .* norm_before_residual"),
        ({"shape": DrafterShape(taps=(3,))}, "only one tap"),
        ({"shape": DrafterShape(taps=(1, 4)), "facts": {"architecture": "DeepseekV3ForCausalLM"}}, "cannot capture"),
        ({"facts": {"architecture": "Gemma3ForCausalLM"}}, "without the residual stream"),
        ({"facts": {"architecture": "Gemma3ForConditionalGeneration"}}, "without the residual stream"),
        ({"facts": {"architecture": "Glm4ForCausalLM"}}, "cannot serve eagle3"),
        ({"method": "eagle", "facts": {"architecture": None, "model_type": "gpt2"}}, "cannot serve eagle for a gpt2"),
        ({"method": "draft_model", "settings": {"accelerator": "MI300X"}, "target_samples": True}, "only greedily"),
    ],
)
def test_what_it_cannot_serve_is_refused(target, more, words):
    with pytest.raises(InputError, match=words):
        raise refusal(serving_of(target, **more))


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "NextYearsForCausalLM", "MellumForCausalLM"])
def test_a_family_that_the_source_does_not_vouch_for_is_unverified(target, architecture):
    serving = serving_of(target, facts={"architecture": architecture})
    assert serving.is_possible
    assert ("unverified" in " ".join(serving.cautions())) == (architecture != "LlamaForCausalLM")


def test_the_pods_differ_only_in_speculation_and_the_alert_counts_decoded_tokens(exports):
    export = exports["eagle3"]
    baseline, speculative = (read_container(export.folder, variant) for variant in ("baseline", "speculative"))
    shared = len(baseline["command"])
    assert speculative["command"][:shared] == baseline["command"]
    assert all(flag.startswith("--speculative-") for flag in speculative["command"][shared::2])
    assert [value_of(flag, speculative["command"]) for flag in SHAPE_FLAGS] == ["3", "1", "4"]
    assert value_of("--max-running-requests", baseline["command"]) == "256"
    assert value_of("--host", baseline["command"]) == "0.0.0.0"
    assert "--host" not in export.serve_command + card_text(export)
    assert baseline["readinessProbe"]["httpGet"] == {"path": "/health", "port": 30000}
    assert {"name": "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "value": "0"} in baseline["env"]
    tokens, rounds = alert_expression(export.folder).split(" / ")
    assert tokens.startswith("sum by (job, instance) (rate(sglang:realtime_tokens_total{")
    assert 'mode="decode"' in tokens
    assert "mode=" not in rounds


def test_the_command_follows_the_record_and_then_the_users_flags(drafters, target):
    changes = {"traffic": Traffic(tools=True, reasoning=True), "target_dtype": "float16", "chat_template": "{{ x }}"}
    drafter = TrainedDrafter(drafters["eagle3"].network, drafters["eagle3"].record.model_copy(update=changes))
    settings = {"served_name": "mine", "tensor_parallel": 2, "args": "--tool-call-parser qwen --max-running-requests 8"}
    serving = serving_of(
        target, settings=settings, drafting=Drafting(depth=2, sampled=True), shape=DrafterShape(window=16)
    )
    launch = launch_of(drafter, serving)
    expected = {"--served-model-name": "mine", "--tp-size": "2", "--dtype": "float16", "--max-running-requests": "8"}
    expected |= {"--tool-call-parser": "qwen", "--reasoning-parser": "auto"}
    expected |= {"--chat-template": "/export/chat_template.jinja"}
    for words in map(shlex.split, [launch.command, launch.baseline_command]):
        assert {flag: value_of(flag, words) for flag in expected} == expected
        assert words.count("--tool-call-parser") == 1
    assert "--speculative-draft-window-size 15 --speculative-use-rejection-sampling" in launch.command


@pytest.mark.parametrize("flag", ["--tp", "--tensor-parallel-size", "--model", "--speculative-num-steps"])
def test_a_flag_that_the_export_writes_is_refused_under_any_name(flag):
    with pytest.raises(ValueError, match="is written by the export"):
        ExportSettings(sglang={"args": f"{flag} 2"})


def test_on_rocm_the_drafts_are_sampled_so_that_the_target_can(drafters, target):
    drafter = drafters["eagle3"]
    for accelerator, is_rocm in [("H100", False), ("MI300X", True)]:
        serving = serving_of(target, settings={"accelerator": accelerator}, drafting=Drafting(depth=3))
        deployment = ENGINE.deployment(drafter.record, serving, Places.in_a_pod(drafter.record, serving.settings, "0"))
        assert ("--speculative-use-rejection-sampling" in deployment.speculative) == is_rocm
        assert ("rocm" in deployment.image) == is_rocm


def test_a_faster_tree_is_exported_by_its_size_and_the_card_says_so(drafters, tmp_path):
    drafter = drafters["eagle3"]
    chain = AcceptanceScore(acceptance_length=1.5, ci95=(1.4, 1.6), depth=1, per_depth=[0.5])
    tree = AcceptanceScore(acceptance_length=2.5, ci95=(2.4, 2.6), depth=3, per_depth=[0.8, 0.5, 0.2], paths=TREE)
    figures = {"chains": [chain], "tree": tree, "best_depth": 1, "prediction": "1.2x", "tree_prediction": "1.9x"}
    conditions = {"drafts": "greedy", "prompts": 9, "prompt_set": None, "max_new_tokens": 9, "dtype": "float32"}
    measured = EvaluationSummary(**figures, **conditions, target="tiny", generation=drafter.record.generation)
    export = export_drafter(drafter, "sglang", tmp_path / "out", measured=measured)
    assert [value_of(flag, shlex.split(export.serve_command)) for flag in SHAPE_FLAGS] == ["3", "3", "8"]
    assert "The figures are for a fixed tree" in card_text(export)


@pytest.mark.parametrize(
    "more",
    [
        {"facts": {"model_type": "gpt_oss"}},
        {"settings": {"accelerator": "MI300X"}},
        {"shape": DrafterShape(window=16)},
        {"settings": {"args": "--decode-attention-backend trtllm_mha"}},
        {"method": "draft_model", "shape": DrafterShape(language_model={"model_type": "gemma3_text"})},
    ],
)
def test_there_are_no_trees_where_the_backend_may_refuse_one(target, more):
    assert serving_of(target, more.get("method", "eagle3")).mode.trees
    assert not serving_of(target, **more).mode.trees


@pytest.mark.parametrize(
    ("paths", "rows"),
    [
        (TREE, [1, 3, 3]),
        ([[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0], [0, 1, 0], [1, 0, 0]], [1, 3, 3]),
        ([[0], [0, 0]], [1, 1]),
    ],
)
def test_a_tree_is_priced_with_top_k_rows_at_every_step(drafters, target, paths, rows):
    passes = _draft_passes(drafters["eagle3"].network, serving_of(target))(Tree.of(paths), 1)
    assert [draft_pass.num_tokens for draft_pass in passes] == rows


@pytest.mark.parametrize("version", ["9.0", "0.5.23", "banana"])
def test_check_vouches_for_no_other_version(cli, version):
    result = cli("check", "anything", "--engine", "sglang", "--engine-version", version)
    assert result.code == 2
    assert f"SGLang {version} is unverified" in result.err
