import json
import re

import pytest
from transformers import AutoConfig

from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError

SIZES = {"hidden_size": 4096, "vocab_size": 128256, "num_layers": 32, "num_heads": 32, "max_positions": 8192}
LLAMA = TargetFacts(model="m", revision=None, model_type="llama", parameters=8 * 10**9, **SIZES)
NXDI = "export.engines=[vllm, nxdi]"


def fitted(*overrides, **facts):
    return fit_engines(load_recipe("quickstart", overrides), LLAMA.model_copy(update=facts))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([NXDI, "drafter.method=eagle3", "export.nxdi.generation=1"], ["no eagle3", "generation=2", "method=eagle"]),
        ([NXDI, "drafter.method=medusa", "export.nxdi.generation=3"], ["no medusa", "generation=2"]),
        ([NXDI, "drafter.method=medusa", "generation.temperature=1"], ["greedily", "drafter.method=eagle3"]),
        (["train.regression_weight=1"], ["eagle3 takes no train.regression_weight", "drafter.method to eagle"]),
        (["drafter.method=medusa", "train.unroll_depth=1"], ["train.unroll_depth"]),
        (["drafter.method=draft_model"], ["drafter.init"]),
        (["drafter.method=eagle", "train.joint={}"], ["train.joint", "medusa"]),
        (["drafter.method=medusa", "train.joint=true", "target.adapter=mine"], ["no target.adapter"]),
        (["drafter.method=medusa", "train.joint.rnak=4"], ["train.joint.rank"]),
        (["drafter.rebuild_vocabulary=true"], ["drafter.init"]),
        ([NXDI, "drafter.norms=[norm_output]"], ["cannot express", "norm_output", "drafter.norms"]),
        ([NXDI, "export.nxdi.generation=3", "drafter.taps=[1, 2]"], ["cannot express", "tap_count", "drafter.taps"]),
        (
            ["export.engines=sglang", "drafter.method=dspark", "drafter.reduced_head=true"],
            ["only some of the tokens", "with drafter.reduced_head and drafter.init unset", "export.engines=[vllm]"],
        ),
        (["export.nxdi.generation=4"], ["export.nxdi.generation", "1, 2 or 3"]),
        (["export.nxdi.tp_degree=4"], ["unknown key", "export.nxdi."]),
    ],
)
def test_what_needs_no_target_is_refused_as_the_recipe_is_read(overrides, words):
    with pytest.raises(InputError) as error:
        load_recipe("quickstart", overrides)
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(
    ("overrides", "facts", "words"),
    [
        ([NXDI], {"model_type": "qwen2"}, ["qwen2", "drafter.method=draft_model", "export.engines=[vllm]"]),
        ([NXDI, "export.nxdi.max_model_len=100000"], {}, ["8192 positions", "max_model_len=8192"]),
        ([NXDI], {"model_type": "mixtral"}, ["NxDI", "drafter.method=draft_model"]),
        (["export.engines=nxdi"], {"model_type": "mixtral"}, ["mixtral", "drafter.method=draft_model"]),
        ([NXDI, "export.nxdi.generation=2"], {"model_type": "qwen3"}, ["generation=3"]),
        ([NXDI, "drafter.method=eagle3", "export.nxdi.generation=2"], {"num_layers": 6}, ["7 layers", "method=eagle"]),
        ([NXDI, "drafter.method=eagle", "export.nxdi.tensor_parallel=24"], {}, ["4096", "tensor_parallel=16"]),
        ([NXDI, "drafter.method=medusa", "export.nxdi.tensor_parallel=8"], {"vocab_size": 50}, ["tensor_parallel=2"]),
        (["export.engines=vllm", "drafter.method=eagle3"], {"model_type": "glm4"}, ["drafter.method=eagle"]),
        (["export.engines=vllm", "drafter.method=eagle"], {"model_type": "gemma"}, ["scaled", "version=0.33.0"]),
    ],
)
def test_what_the_target_rules_out_is_refused_with_the_nearest_setting(overrides, facts, words):
    with pytest.raises(InputError) as error:
        fitted(*overrides, **facts)
    assert all(word in str(error.value) for word in words), error.value
    suggestions = re.findall(r"[\w.]+=[\w.\[\]]*[\w\]]", error.value.cure)
    assert suggestions
    for suggestion in suggestions:
        init = ["drafter.init=small"] if suggestion == "drafter.method=draft_model" else []
        recipe, _ = fitted(*overrides, suggestion, *init, **facts)
        assert recipe.export.engines


@pytest.mark.parametrize(
    ("overrides", "facts", "method"),
    [
        ([NXDI], {}, "eagle3"),
        ([NXDI, "export.nxdi.generation=1"], {}, "eagle"),
        ([NXDI, "export.nxdi.generation=2"], {"num_layers": 4}, "eagle"),
        ([], {"model_type": "gemma"}, "eagle3"),
        (["export.vllm.version=0.32"], {"model_type": "gemma"}, "eagle"),
        ([], {"model_type": "phimoe"}, "eagle"),
        ([], {"model_type": "gpt2"}, "medusa"),
    ],
)
def test_the_default_method_follows_the_engines(overrides, facts, method):
    recipe, note = fitted(*overrides, **facts)
    assert recipe.drafter.method == method
    if method == "eagle3":
        assert note is None
    else:
        assert f"the method is {method}" in note


def test_an_engine_that_nobody_chose_gives_way_to_a_chosen_method():
    recipe, note = fitted("drafter.method=eagle3", model_type="gpt2")
    assert recipe.export.engines == []
    assert "Nothing will be exported" in note
    assert "medusa" in note


@pytest.mark.parametrize(
    ("engine", "billions", "degree"),
    [("vllm", 8, 1), ("vllm", 70, 4), ("vllm", 235, 8), ("vllm", 405, 16), ("nxdi", 70, 16), ("nxdi", 405, 64)],
)
def test_the_default_degree_holds_the_weights(engine, billions, degree):
    target = LLAMA.model_copy(update={"parameters": billions * 10**9})
    assert ExportSettings().serving(engine, "eagle", target=target).tensor_parallel == degree


def test_a_target_that_no_trainium_machine_holds_is_refused_with_the_recipe():
    with pytest.raises(InputError, match=r"no room for the target on 16 x Trainium2.*export.engines=\[vllm\]"):
        fitted(NXDI, "drafter.method=eagle", parameters=700 * 10**9)


def test_a_refusal_needs_only_the_targets_config_and_writes_nothing(cli, tmp_path):
    AutoConfig.for_model("qwen2").save_pretrained(tmp_path / "qwen2")
    result = cli("run", "quickstart", f"target.model={tmp_path / 'qwen2'}", NXDI, f"output={tmp_path / 'run'}")
    assert result.code == 2
    assert "draft_model" in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("engine", "args"),
    [
        ("vllm", ["--hf-overrides", '{"rope_parameters": {"rope_type": "yarn"}}']),
        ("vllm", ["--hf_overrides.rope_theta=5"]),
        ("sglang", ["--json-model-override-args", '{"rope_scaling": {"rope_type": "yarn"}}']),
    ],
)
def test_a_rope_that_would_replace_an_eagle3s_own_is_refused(engine, args):
    export = [f"export.engines={engine}", f"export.{engine}.args={json.dumps(args)}"]
    with pytest.raises(InputError, match=r"to the drafter too.* config\.json"):
        fitted(*export, "drafter.method=eagle3")
    assert fitted(*export, "drafter.method=eagle")[0].drafter.method == "eagle"


def test_other_overrides_of_the_targets_config_are_taken():
    args = ["--hf-overrides", '{"sliding_window": 8}', "--download-dir", "/europe"]
    assert fitted(f"export.vllm.args={json.dumps(args)}")[0].drafter.method == "eagle3"
