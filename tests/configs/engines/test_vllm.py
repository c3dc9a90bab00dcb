"""What each version of vLLM is taken to serve, and what is said before training."""

import pytest

from drafthead.configs.engines.base import DrafterShape
from drafthead.configs.engines.fit import fit_engines
from drafthead.configs.engines.vllm import VLLM, has_own_medusa
from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.export import ExportSettings
from drafthead.configs.target_facts import TargetFacts
from drafthead.errors import InputError
from drafthead.export.engines.vllm import release

SIZES = {"hidden_size": 4096, "vocab_size": 128256, "num_layers": 32, "num_heads": 32, "max_positions": 8192}
LLAMA = TargetFacts(model="m", revision=None, model_type="llama", parameters=8 * 10**9, **SIZES)
ON_BACKEND = ["--model-impl", "transformers"]


def serving(method, model_type="llama", *, facts=None, shape=None, **settings):
    target = LLAMA.model_copy(update={"model_type": model_type, **(facts or {})})
    return ExportSettings(vllm=settings).serving("vllm", method, target=target, shape=shape)


def fitted(*overrides, **facts):
    return fit_engines(load_recipe("quickstart", overrides), LLAMA.model_copy(update=facts))


def cautions(served):
    return " ".join(served.cautions())


# Versions.


def test_the_newest_release_is_the_default():
    assert VLLM.versions == ("0.36.0", "0.35.0", "0.34.0", "0.33.0", "0.32.0")
    assert release.image(serving("eagle3")) == "vllm/vllm-openai:v0.36.0"
    assert release.describe_version(serving("eagle3")) == "Written for vLLM 0.36.0."
    assert fitted()[1] is None


@pytest.mark.parametrize(
    ("typed", "version"),
    [
        *((typed, "0.32.0") for typed in ("0.32", "0.32.0", "v0.32.0", "0.32.0+cpu")),
        *((f"{series}", f"{series}.0") for series in ("0.30", "0.40", "9.0", "0.100")),
        *((typed, typed) for typed in ("0.4.0", "0.36.1", "0.37.0rc1")),
    ],
)
def test_a_version_keeps_its_meaning_however_it_is_typed(typed, version, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"target: {{model: m}}\nexport:\n  vllm:\n    version: {typed}\n")
    assert load_recipe(tmp_path / "mine.yaml").export.of("vllm").version == version
    assert load_recipe("quickstart", [f"export.vllm.version={typed}"]).export.of("vllm").version == version
    assert VLLM.parse_version(typed) == version


@pytest.mark.parametrize(
    ("typed", "words"),
    [("0.4", "0.40.0 or 0.4.0"), *((typed, "such as 0.36.0") for typed in ("latest", "1", "true", "0.36.0.1", "''"))],
)
def test_what_is_no_version_or_could_be_two_is_refused(typed, words):
    with pytest.raises(InputError, match=f"export.vllm.version.*{words}"):
        load_recipe("quickstart", [f"export.vllm.version={typed}"])


def test_the_tag_of_vllms_own_image_names_the_version():
    pinned = {"image": "mirror/vllm/vllm-openai:v0.32.0"}
    assert has_own_medusa(serving("medusa", **pinned))
    assert not has_own_medusa(serving("medusa", image="ours:v0.32.0"))
    assert not cautions(serving("eagle3", version="0.32.1", **pinned))
    assert "export.vllm.image holds 0.32.0" in cautions(serving("eagle3", version="0.36", **pinned))


def test_an_amd_accelerator_gets_the_rocm_image(monkeypatch):
    served = serving("eagle3", version="0.35")
    monkeypatch.setattr(type(served), "accelerator", served.accelerator._replace(vendor="amd"))
    assert release.image(served) == "vllm/vllm-openai-rocm:v0.35.0"


@pytest.mark.parametrize(("version", "warns"), [("0.20", True), ("0.33", True), ("0.34", False), ("9.0", False)])
def test_only_versions_that_guess_the_method_get_the_caution_about_paths(version, warns):
    assert bool(release.path_cautions(serving("draft_model", version=version), "runs/eagle3")) == warns


# Families.

NO_TAPS = ["ernie4_5_moe", "exaone4", "exaone_moe", "gemma3", "glm4", "glm4_moe", "glm4_moe_lite", "nemotron"]
NO_TAPS += ["hy_v3", "hyperclovax", "longcat_flash", "hrm_text", "phimoe"]
GAINED_TAPS = ["granitemoe", "granitemoeshared", "granitemoe_swa", "olmoe", "qwen2_moe", "stablelm"]
GAINED_TAPS += ["gemma3_text", "mixtral"]
NO_EMBEDDING = ["bloom", "dbrx", "falcon", "gpt-sw3", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt"]


@pytest.mark.parametrize(
    ("families", "in_oldest", "in_newest"),
    [
        (["llama", "mistral", "phi3", "qwen2", "qwen3", "qwen3_moe", "gpt_oss", "gemma4"], "eagle3 eagle", None),
        (["deepseek_v3", "glm_moe_dsa", "llama4", "llama4_text", "granite", "olmo3"], "eagle3 eagle", None),
        (NO_TAPS, "eagle", None),
        (GAINED_TAPS, "eagle", "eagle3 eagle"),
        (NO_EMBEDDING, "", None),
        (["gemma3n", "gemma3n_text"], "", None),
        (["cohere", "cohere2", "gemma2"], "", "eagle3"),
        (["cohere2_moe", "vaultgemma"], "eagle3", None),
        (["gemma"], "eagle", "eagle3"),
    ],
)
def test_the_eagles_that_each_family_gets(families, in_oldest, in_newest):
    for version, methods in [("0.32", in_oldest), ("0.36", in_newest or in_oldest)]:
        for family in families:
            served = [method for method in ("eagle3", "eagle") if serving(method, family, version=version).is_possible]
            assert served == methods.split(), (family, version)
            assert not any("unverified" in cautions(serving(method, family, version=version)) for method in served)


@pytest.mark.parametrize(
    ("wrapper", "text_model", "methods"),
    [
        ("Mistral3ForConditionalGeneration", "ministral3", ["eagle3", "eagle"]),
        ("LlavaForConditionalGeneration", "llama", ["eagle3", "eagle"]),
        ("LlavaForConditionalGeneration", "glm4", ["eagle"]),  # the text model gives no taps
        ("LlavaNextForConditionalGeneration", "llama", ["eagle"]),  # the wrapper passes none on
        ("Idefics3ForConditionalGeneration", "llama", []),
    ],
)
def test_a_wrapper_gets_what_both_it_and_its_text_model_offer(wrapper, text_model, methods):
    facts = {"architecture": wrapper, "text_model_type": text_model}
    servings = [serving(method, "wrapper", facts=facts) for method in ("eagle3", "eagle")]
    assert [served.method for served in servings if served.is_possible] == methods
    assert not any(cautions(served) for served in servings if served.is_possible)


def test_the_recorded_architecture_counts_before_the_model_type():
    assert not serving("eagle3", facts={"architecture": "SolarForCausalLM"}).is_possible


def test_a_scaled_embedding_is_named_with_the_versions_that_do_not_scale():
    with pytest.raises(InputError) as error:
        fitted("drafter.method=eagle", "export.engines=vllm", model_type="gemma")
    assert "an embedding that it has scaled" in error.value.cause
    assert "drafter.method=eagle3" in error.value.cure
    assert "export.vllm.version=0.33.0" in error.value.cure


@pytest.mark.parametrize(
    ("method", "family", "facts"),
    [
        ("eagle3", "brand_new", {}),
        ("draft_model", "brand_new", {}),
        ("eagle3", "helium", {}),  # transformers has it, and vLLM does not list it
        ("medusa", "dbrx", {}),  # vLLM has dropped it
        ("eagle3", "llama", {"architecture": "MyLlamaForCausalLM"}),
        ("eagle", "llama", {"remote_code": True}),  # the backend would lend an embedding that nobody has read
        ("eagle3", "kimi_linear", {}),  # its class has taps on one platform only
        ("eagle3", "mistral3", {"architecture": "Mistral3ForConditionalGeneration", "text_model_type": "brand_new"}),
    ],
)
def test_an_unknown_target_is_served_and_said_to_be_unverified(method, family, facts):
    served = serving(method, family, facts=facts)
    assert served.is_possible
    assert "This target is unverified" in cautions(served)


def test_an_unlisted_family_that_scales_its_embedding_gets_no_eagle1():
    assert not serving("eagle", "xglm").is_possible


@pytest.mark.parametrize(("version", "nearest"), [("9.0", "0.36.0"), ("0.20", "0.32.0")])
def test_an_unknown_version_refuses_nothing_and_is_said_to_be_unverified(version, nearest):
    recipe, note = fitted(f"export.vllm.version={version}", model_type="gpt2")
    assert recipe.drafter.method == "eagle3"
    assert note.startswith(f"vLLM {version}.0 is unverified")
    assert f"takes it for {nearest}, which cannot serve eagle3 for a gpt2 target" in note


def test_only_eagle3_moves_a_target_to_the_backend_and_only_where_that_has_run():
    assert release.target_arguments(serving("eagle3", "mixtral")) == ON_BACKEND
    assert "may differ in speed" in cautions(serving("eagle3", "mixtral"))
    assert not release.target_arguments(serving("eagle", "mixtral"))
    assert not release.target_arguments(serving("eagle3", "qwen3"))
    assert not serving("eagle3", "mixtral", version="0.35").is_possible


def test_the_users_own_choice_of_implementation_counts():
    assert not serving("eagle3", "mixtral", args="--model-impl vllm").is_possible
    assert not serving("eagle", "gemma3_text", args="--model_impl=transformers").is_possible
    assert not cautions(serving("eagle3", args=ON_BACKEND))
    moved = serving("eagle3", "glm4", args=ON_BACKEND)
    assert moved.is_possible
    assert "unverified" in cautions(moved)


# Block drafters.

BLOCK_METHODS = ("dflash", "dflash2", "dspark")


@pytest.mark.parametrize(
    ("family", "lack"),
    [
        *((family, None) for family in ("llama", "qwen3", "qwen3_moe", "gpt_oss", "gemma4", "mixtral", "cohere")),
        *((family, "an embedding that it has scaled") for family in ("gemma", "gemma2", "gemma3_text")),
        ("glm4", "no inner hidden states"),
        ("gpt2", "no embedding"),
        ("cohere2_moe", "no head"),
    ],
)
def test_a_block_drafter_needs_the_targets_taps_its_plain_embedding_and_its_head(family, lack):
    for method in BLOCK_METHODS:
        served = serving(method, family)
        causes = [obstacle.cause for obstacle in served.obstacles()]
        assert [lack in cause for cause in causes] == ([True] if lack else [])
        assert lack or (release.target_arguments(served) == ON_BACKEND) == (family in ("mixtral", "cohere"))


def test_a_block_drafter_with_a_head_of_its_own_needs_none_lent():
    assert serving("dflash", "cohere2_moe", shape=DrafterShape({"own_head"})).is_possible


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_a_block_drafter_has_one_depth_up_to_its_trained_one_and_is_refused_for_nxdi(method):
    assert not serving(method).mode.depth_by_batch_size
    assert fitted(f"drafter.method={method}", "drafter.window=2048", "export.vllm.version=0.32")[1] is None
    with pytest.raises(InputError, match=r"depth cannot be 8 for a D.* drafter of depth 7"):
        load_recipe("quickstart", [f"drafter.method={method}", "drafter.depth=7", "export.vllm.depth=8"])
    with pytest.raises(InputError, match=rf"NxDI.* has no {method}.*export.engines=\[vllm\]"):
        load_recipe("quickstart", [f"drafter.method={method}", "export.engines=[nxdi]"])


# Medusa.


@pytest.mark.parametrize(("overrides", "family"), [(["drafter.method=medusa"], "llama"), ([], "gpt2")])
def test_a_chosen_or_fall_back_medusa_names_the_version_and_the_plugin(overrides, family):
    recipe, note = fitted(*overrides, model_type=family)
    assert recipe.drafter.method == "medusa"
    assert "vLLM 0.36.0 has no Medusa of its own, so it needs drafthead's plugin" in note
    assert "experimental" in note


@pytest.mark.parametrize(("version", "by_plugin"), [("0.20", False), ("0.32", False), ("0.34", True), ("9.0", True)])
def test_only_the_plugin_takes_reduced_heads_and_depths_by_batch_size(version, by_plugin):
    served = serving("medusa", version=version)
    assert has_own_medusa(served) != by_plugin
    assert served.mode.reduced_head == by_plugin
    assert served.mode.depth_by_batch_size == by_plugin
    assert ("plugin" in cautions(served)) == by_plugin
    assert ("of its own" in release.describe_version(served)) != by_plugin


def test_a_version_from_before_the_known_ones_gets_no_depths_by_batch_size():
    assert serving("eagle3", version="0.32").mode.depth_by_batch_size
    assert not serving("eagle3", version="0.31").mode.depth_by_batch_size


def test_a_version_with_neither_medusa_nor_plugins_is_refused_with_the_best_that_has_one():
    with pytest.raises(InputError, match=r"0.33.0\) has no medusa.*version=0.36.0") as error:
        fitted("drafter.method=medusa", "export.vllm.version=0.33", "export.engines=vllm")
    assert str(error.value).count("export.vllm.version") <= 2


# Draft models.


def draft(rope, model_type="llama", **keys):
    config = {"model_type": model_type, "max_position_embeddings": 2048, "rope_parameters": rope}
    return DrafterShape(language_model=config | keys)


@pytest.mark.parametrize(
    ("shape", "length"),
    [
        (draft({"rope_type": "default"}), None),  # the export raises it
        (draft({"rope_type": "yarn", "factor": 4}), 2048),
        (draft({"rope_type": "dynamic", "factor": 2}), 4096),
        (draft({"rope_type": "dynamic", "factor": 4}), None),
        (draft({"rope_type": "longrope"}, max_position_embeddings=8192, original_max_position_embeddings=1024), 1024),
        (draft({"sliding_attention": {"rope_type": "default"}, "full_attention": {"rope_type": "yarn"}}), 2048),
    ],
)
def test_a_draft_model_that_would_lower_the_servers_limit_is_named_before_training(shape, length):
    said = cautions(serving("draft_model", shape=shape))
    assert (f"refuses any text of more than {length}." in said) if length else not said


def test_a_draft_model_of_an_unlisted_family_is_unverified():
    shape = draft({"rope_type": "default"}, model_type="helium")
    assert "This draft model is unverified" in cautions(serving("draft_model", shape=shape))
