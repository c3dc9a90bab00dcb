"""Block drafters on SGLang. `tests/engines/test_real_sglang_blocks.py` holds them to SGLang's own code."""

import json
import shlex

import pytest
from safetensors.torch import load_file

from drafthead.configs.engines.base import DrafterShape, Drafting
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.engines.registry import refusal
from drafthead.configs.sections.export import ExportSettings
from drafthead.errors import InputError
from drafthead.export.artifact import Artifact
from drafthead.export.check import check_files
from drafthead.export.deploy.places import Places
from drafthead.export.engines.sglang.engine import ENGINE
from drafthead.export.exporter import export_drafter
from drafthead.models.drafters.block_config import Visibility
from support import foreign
from support.block_formats import nested, speculators, without
from support.export_files import read_container
from support.random_drafter import random_drafter

METHODS = ("dflash", "dflash2", "dspark")


@pytest.fixture(scope="module")
def target(bfloat16_target):
    return bfloat16_target


@pytest.fixture(scope="module")
def drafters(target):
    visibility = {"dflash": Visibility(causal=True), "dflash2": Visibility(), "dspark": Visibility(6)}
    return {name: random_drafter(name, target, taps=(3, 7), visibility=(visibility[name],) * 2) for name in METHODS}


@pytest.fixture(scope="module")
def exports(drafters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {method: export_drafter(drafter, "sglang", folder / method).folder for method, drafter in drafters.items()}


def serving_of(target, method, *, facts=(), settings=None, **more):
    identity = target.identity.model_copy(update=dict(facts))
    return ExportSettings(sglang=settings or {}).serving("sglang", method, target=identity, **more)


@pytest.mark.parametrize("method", METHODS)
def test_sglang_gets_the_same_files_as_vllm(drafters, exports, method, tmp_path):
    export_drafter(drafters[method], "vllm", tmp_path)
    for name in ("config.json", "model.safetensors"):
        assert (exports[method] / name).read_bytes() == (tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("method", "algorithm", "size"),
    [
        ("dflash", "DFLASH", "--speculative-num-draft-tokens 3"),
        ("dflash2", "DFLASH", "--speculative-num-draft-tokens 3"),
        ("dspark", "DSPARK", "--speculative-dspark-block-size 2"),
    ],
)
def test_the_command_names_only_the_blocks_size(drafters, target, method, algorithm, size):
    drafter = drafters[method]
    more = {"shape": drafter.network.config.shape, "drafting": Drafting(depth=2), "target_samples": True}
    serving = serving_of(target, method, settings={"accelerator": "MI300X"}, **more)
    launch = ENGINE.launch(drafter, serving, Places.on_this_machine(drafter.record, serving.settings, "/export"))
    speculation = f"--speculative-algorithm {algorithm} --speculative-draft-model-path /export {size}"
    assert launch.command == f"{launch.baseline_command} {speculation}"
    assert ("eval.drafts=sampled" in " ".join(launch.cautions)) == (method != "dflash")


def test_the_pods_differ_only_in_speculation(exports):
    baseline, speculative = (read_container(exports["dspark"], name)["command"] for name in ("baseline", "speculative"))
    assert speculative[: len(baseline)] == baseline
    assert shlex.join(speculative).endswith("--speculative-dspark-block-size 3")


@pytest.mark.parametrize(
    ("method", "more", "words"),
    [
        ("dflash", {"facts": {"architecture": "Qwen2ForCausalLM"}}, "cannot serve dflash"),
        ("dspark", {"facts": {"architecture": "Gemma4ForCausalLM"}}, "scaled embedding"),
        ("dflash", {"shape": DrafterShape(taps=(0, 3))}, "tap 0"),
        ("dflash", {"facts": {"num_layers": 4}}, "tap 0"),
        ("dspark", {"shape": DrafterShape(traits={"reduced_vocabulary"})}, "reduced_vocabulary"),
        ("dflash2", {"shape": DrafterShape(traits={"other_first_slot"})}, "other_first_slot"),
        ("dflash2", {"settings": {"args": "--pp-size 2"}}, "pipeline"),
        ("dflash", {"settings": {"accelerator": "MI300X"}, "target_samples": True}, "only greedily"),
    ],
)
def test_what_it_cannot_serve_is_refused(target, method, more, words):
    with pytest.raises(InputError, match=words):
        raise refusal(serving_of(target, method, **more))


def test_a_recipe_cannot_ask_for_candidates_that_its_kernel_refuses(recipe):
    keys = ["drafter.method=dflash2", "drafter.selector_top_k=12"]
    assert fit_engines(recipe(*keys, "export.engines=[vllm]"))[0].export.engines == ["vllm"]
    with pytest.raises(InputError, match=r"no power of two.*drafter\.selector_top_k"):
        fit_engines(recipe(*keys, "export.engines=[sglang]"))


def test_a_scale_of_the_embedding_is_refused(target, tmp_path):
    with pytest.raises(InputError, match="ignores the input_embedding_scale"):
        export_drafter(random_drafter("dflash2", target, input_embedding_scale=2.0), "sglang", tmp_path / "out")


def changed(**changes):
    return lambda keys: keys | changes


def as_speculators(keys):
    return speculators(keys) | {"architectures": ["DSparkDraftModel"]}


@pytest.mark.parametrize(
    ("method", "edit", "errors"),
    [
        *((method, dict, set()) for method in METHODS),
        ("dflash", lambda keys: without(keys, "is_causal") | nested(keys, causal=True), {"causality"}),
        ("dflash", lambda keys: without(keys, "layer_types"), set()),  # a Qwen3's config fills them in
        ("dflash", lambda keys: without(keys, "layer_types") | {"model_type": "llama"}, {"causality"}),
        ("dflash", lambda keys: keys | nested(keys, target_layer_ids=None), {"config"}),
        (
            "dflash",
            lambda keys: keys | nested(keys, target_layer_ids=None) | {"eagle_aux_hidden_state_layer_ids": [3, 7]},
            {"taps"},
        ),
        ("dflash", changed(sample_from_anchor=True), {"engine", "first slot"}),
        ("dflash", changed(draft_vocab_size=32), {"engine", "config"}),
        ("dflash", changed(has_own_lm_head=True), {"config"}),
        ("dflash", changed(num_hidden_layers=3, layer_types=None), {"missing"}),
        ("dflash2", lambda keys: keys | nested(keys, input_embedding_scale=2.0), {"dropped"}),
        ("dflash2", lambda keys: keys | nested(keys, selector_top_k=12), {"engine"}),
        ("dflash2", speculators, {"config"}),
        ("dspark", lambda keys: without(keys, "markov_head_type"), {"config"}),
        ("dspark", changed(dspark_noise_token_id=7), {"mask token"}),
        ("dspark", as_speculators, {"causality"}),  # SGLang does not read its sliding_window_non_causal
        ("dspark", lambda keys: as_speculators(keys | {"is_causal": True}), set()),
    ],
)
def test_check_reads_anyones_block_drafter_as_sglang_would(drafters, exports, method, edit, errors, tmp_path):
    keys = edit(json.loads((exports[method] / "config.json").read_text()))
    folder = foreign.save(tmp_path / "theirs", keys, load_file(exports[method] / "model.safetensors"))
    findings = check_files(Artifact(folder), "sglang", target=drafters[method].record.target_files())
    assert {finding.topic for finding in findings if finding.severity == "error"} == errors
