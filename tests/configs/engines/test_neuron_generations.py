"""Which generation of Neuron's vLLM a recipe gets, and what it is told before training."""

import json

import pytest

from drafthead.configs.engines.base import DrafterShape
from drafthead.configs.engines.fit import fit_engines, planned_serving
from drafthead.configs.loader import load_recipe
from drafthead.errors import InputError
from support.full_size import LLAMA_8B, QWEN3_8B, QWEN3_32B

EAGLE3 = "drafter.method=eagle3"
DRAFT_MODEL = ["drafter.method=draft_model", "drafter.init=small"]
ON_INF2 = "export.nxdi.accelerator=Inferentia2"


def fitted(target, *overrides):
    """Return the generation that a recipe gets for this target, and its note."""
    recipe, note = fit_engines(load_recipe("quickstart", ["export.engines=nxdi", *overrides]), target)
    shape = DrafterShape(taps=tuple(recipe.drafter.taps or ()))
    return planned_serving(recipe, "nxdi", target, shape).settings.generation, note


def args(*words):
    return "export.nxdi.args=" + json.dumps([word if isinstance(word, str) else json.dumps(word) for word in words])


@pytest.mark.parametrize(
    ("target", "overrides"),
    [
        (LLAMA_8B, []),
        (LLAMA_8B, ["drafter.taps=[1, 9, 20]", "drafter.norms=[norm_before_fc]"]),
        (LLAMA_8B, ["eval.accelerator=Trainium3"]),
        (QWEN3_32B, []),
        (LLAMA_8B.model_copy(update={"rope_type": "linear"}), []),
    ],
)
def test_generation_3_is_the_default_where_it_serves(target, overrides):
    assert fitted(target, *overrides) == (3, None)


@pytest.mark.parametrize(
    ("target", "overrides", "generation", "words"),
    [
        (QWEN3_8B, [], 3, ["only the 32B", "unverified"]),
        (LLAMA_8B, ["export.nxdi.generation=2"], 2, ["ended NxDI's support on Trainium2", "export.nxdi.generation=3"]),
        (LLAMA_8B, ["drafter.method=medusa"], 2, ["ended NxDI's support", "drafter.method=eagle3"]),
        (QWEN3_32B, [*DRAFT_MODEL, "eval.accelerator=Trainium3"], 2, ["support on Trainium3", "drafter.method=eagle3"]),
        (LLAMA_8B, ["export.nxdi.tensor_parallel=64"], 2, ["ended", "num_heads 32", "tensor_parallel=32"]),
        (LLAMA_8B, ["drafter.taps=[2, 16]"], 2, ["ended", "tap_count"]),
        (LLAMA_8B, [ON_INF2], 2, ["On Inferentia2", "maintenance mode", "2.28"]),
        (LLAMA_8B, ["eval.accelerator=Trainium1"], 2, ["On Trainium1", "maintenance mode"]),
        (LLAMA_8B, [args("--additional-config", {"override_neuron_config": {"a": 1}})], 2, ["does not read"]),
        (LLAMA_8B, ["drafter.method=eagle", args("--override-neuron-config", {"a": 1})], 1, ["ended"]),
    ],
)
def test_any_other_choice_says_what_aws_supports(target, overrides, generation, words):
    chosen, note = fitted(target, *overrides)
    assert chosen == generation
    assert [word for word in words if word not in note] == []


@pytest.mark.parametrize(
    ("target", "overrides", "words"),
    [
        (LLAMA_8B, [EAGLE3, ON_INF2, "export.nxdi.generation=3"], ["does not run on Inferentia2", "generation=2"]),
        (LLAMA_8B, ["export.nxdi.generation=1", "drafter.method=eagle", "eval.accelerator=Trainium3"], ["Trainium3"]),
        (QWEN3_32B, [ON_INF2], ["(generation 2)", "drafter.method=draft_model"]),
        (QWEN3_32B, ["export.nxdi.tensor_parallel=24"], ["(generation 3)", "tensor_parallel=16"]),
        (QWEN3_32B, ["export.nxdi.max_model_len=65536"], ["(generation 3)", "max_model_len=40960"]),
        (LLAMA_8B, [EAGLE3, ON_INF2, args("--enable-prefix-caching")], ["no prefix caching"]),
        (QWEN3_32B, [args("--additional-config", {"override_neuron_config": {"a": 1}})], ["from neuron_config in"]),
        (LLAMA_8B, [args("--max-model-len", "512")], ["set max_model_len"]),
        (LLAMA_8B, [args("--max_num_seqs=2")], ["set batch_size"]),
        (LLAMA_8B, [args("--override-neuron-config", {"speculation_length": 2})], ["set depth"]),
        (LLAMA_8B, [args("--additional-config.neuron_config", {"a": 1})], ["one JSON object"]),
        (LLAMA_8B, [args("--additional-config", {"neuron_config": 1})], ["should be a JSON object"]),
        (LLAMA_8B, [args("--hf-overrides", "{oops")], ["one JSON object"]),
    ],
)
def test_a_refusal_names_the_generation_that_comes_nearest_and_a_cure(target, overrides, words):
    with pytest.raises(InputError) as error:
        fitted(target, *overrides)
    assert [word for word in words if word not in str(error.value)] == []


def test_generation_3_takes_no_degree_that_would_cut_the_drafters_mlp_short():
    layer = {"intermediate_size": 14344, "hidden_act": "silu", "rope_parameters": {"rope_type": "default"}}
    recipe = load_recipe("quickstart", [EAGLE3, "export.nxdi.tensor_parallel=16"])
    assert planned_serving(recipe, "nxdi", LLAMA_8B, DrafterShape(layer=layer)).settings.generation == 2
    layer["intermediate_size"] = 14336
    assert planned_serving(recipe, "nxdi", LLAMA_8B, DrafterShape(layer=layer)).settings.generation == 3
