"""`drafthead plan`, against real tiny runs and against what is published of large targets."""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from drafthead.configs.loader import load_recipe
from drafthead.data.shards import Counts, DataFolder
from drafthead.files import write_versioned
from drafthead.models.drafters.eagle3 import Eagle3
from drafthead.train.plan.estimate import estimate
from support import tiny
from support.runs import contents, last_weights
from support.shapes import LLAMA_8B, LLAMA_70B

QWEN = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8}
QWEN |= {"max_position_embeddings": 40960}
QWEN_32B = QWEN | {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
QWEN_2B = QWEN | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
QWEN_30B_A3B = QWEN | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48}
QWEN_30B_A3B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
EAGLE3 = ["drafter.method=eagle3", "drafter.init=null", "export.engines=[vllm]"]
JOINT = ("drafter.method=medusa", "train.joint.rank=4", "train.joint.max_kl=9", "train.joint.min_agreement=0")


def config_only(folder, **keys):
    AutoConfig.for_model(**keys).save_pretrained(folder)
    return folder


@pytest.fixture
def large(tmp_path):
    """Plan the shipped recipe for Qwen3-32B, from configs alone."""

    def plan(*overrides, devices=1, target=QWEN_32B):
        small = config_only(tmp_path / "small", **QWEN_2B, tie_word_embeddings=True)
        places = [f"target.model={config_only(tmp_path / 'target', **target)}", f"drafter.init={small}"]
        recipe = load_recipe("qwen3-32b-nxdi", [*places, f"output={tmp_path}", "data.features=live", *overrides])
        return estimate(recipe, devices=devices)

    return plan


def tensor_bytes(*files):
    """Return the size of the tensors in these files. The plan leaves out headers, which only a tiny file notices."""
    return sum(tensor.nbytes for file in files for tensor in load_file(file).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        *((f"drafter.method={method}",) for method in ("eagle3", "eagle", "medusa", "dspark", "draft_model")),
        ("drafter.method=draft_model", "train.lora.rank=4"),
        JOINT,
    ],
    ids=" ".join,
)
def test_parameters_and_bytes_are_those_of_a_real_run(whole_run, target, overrides):
    run = whole_run(*overrides)
    plan = estimate(load_recipe(run / "recipe.yaml", ["eval.accelerator=null"]))
    parts = plan["disk"]["parts"]
    weights = last_weights(run)
    trained = sum(tensor.numel() for name, tensor in weights.items() if name not in ("vocabulary", "fc_scales"))
    assert (plan["parameters"]["target"], plan["parameters"]["trained"]) == (target.model.num_parameters(), trained)
    checkpoint = max(run.glob("checkpoints/step-*"))
    assert plan["disk"]["checkpoint"] == pytest.approx(tensor_bytes(*checkpoint.glob("*.safetensors")), rel=0.005)
    assert parts["drafter"] == tensor_bytes(*(run / "drafter").rglob("*.safetensors"))
    assert parts["features"] == tensor_bytes(*(run / "data").rglob("*.features.safetensors")) > 0
    assert parts["exports"] == pytest.approx(tensor_bytes(*(run / "export").rglob("*.safetensors")), rel=0.05)
    assert plan["tokens"]["steps"] == pytest.approx(int(checkpoint.name.removeprefix("step-")), rel=0.1)


@pytest.mark.parametrize("place", ["", "export/vllm"])
def test_a_warm_start_takes_its_checkpoints_shape(whole_run, recipe, place):
    run = whole_run("drafter.method=medusa")
    plan = estimate(recipe(f"drafter.init={run / place}", "drafter.depth=2", "export.vllm.depth=2"))
    assert plan["method"] == "medusa"
    assert plan["parameters"]["drafter"] == 2 * (48 * 48 + 48 + 48 * 32)


@pytest.mark.parametrize("is_warm_start", [False, True])
def test_only_a_new_drafter_needs_the_memory_of_the_fit(whole_run, recipe, monkeypatch, is_warm_start):
    start = [f"drafter.init={whole_run('drafter.method=eagle3')}"] if is_warm_start else []
    monkeypatch.setattr(Eagle3, "fitting_bytes", lambda *_: 1e12)
    plan = estimate(recipe("drafter.method=eagle3", *start))
    assert (plan["stages"]["training"]["bytes"] < 1e12) == is_warm_start


def test_the_estimate_bounds_the_count_and_meets_it_at_the_mean_reply(whole_run, tmp_path):
    run = whole_run("drafter.method=eagle3")
    real = sum((shard.counts() for shard in DataFolder(run / "data").shards("train")), Counts())
    fresh = load_recipe(run / "recipe.yaml", [f"output={tmp_path}"])
    bound = estimate(fresh)["tokens"]
    assert bound["samples"] == real.samples
    assert bound["tokens"] > real.tokens
    assert "upper bound" in bound["basis"]
    mean = estimate(fresh, reply_tokens=round(real.supervised_tokens / real.samples))["tokens"]
    assert mean["tokens"] == pytest.approx(real.tokens, rel=0.05)
    assert "upper bound" not in mean["basis"]


def test_given_answers_are_counted_as_they_are(recipe, cli, recipe_file, tmp_path):
    records = [{"prompt": text, "completion": " ban den fin" * 4} for text in tiny.prompts(60, seed=3)]
    keys = [f"data.sources={tiny.write_jsonl(tmp_path / 'given.jsonl', records)}", "data.regenerate=false"]
    keys += ["data.max_samples=null", f"output={tmp_path / 'run'}"]
    guess = estimate(recipe(*keys))["tokens"]
    real = json.loads(cli("data", recipe_file, *keys, "--json").out)
    assert (guess["samples"], guess["supervised_tokens"]) == (real["samples"], real["supervised_tokens"])


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [[], EAGLE3], ids=["draft model", "eagle3"])
def test_qwen3_32b_needs_more_than_one_card_and_fits_eight(large, overrides):
    single = large(*overrides)
    eight = large(*overrides, devices=8)
    assert round(single["parameters"]["target"] / 1e9, 1) == 32.8
    assert single["device"]["bytes"] == 80e9
    assert single["stages"]["data"]["fits"]
    assert not single["stages"]["training"]["fits"]
    assert eight["fsdp"]
    assert eight["stages"]["training"]["fits"]
    alone = single["stages"]["training"]["hours_by_cause"]
    shared = eight["stages"]["training"]["hours_by_cause"]
    assert (shared["target"], shared["drafter"]) == pytest.approx((alone["target"] / 8, alone["drafter"] / 8))
    assert alone["optimizer"] / 8 < shared["optimizer"] <= alone["optimizer"]  # every rank updates all weights
    assert not large(*overrides, "train.fsdp=false", devices=8)["stages"]["training"]["fits"]
    assert not large(*overrides, "data.features=cached", devices=8)["fsdp"]


@pytest.mark.slow
def test_a_block_drafter_for_a_70b_target_fits_only_if_it_is_sharded(large):
    block = [*EAGLE3, "drafter.method=dspark", "drafter.depth=7", "data.sources=[]"]
    plan = partial(large, *block, target=LLAMA_70B | {"model_type": "llama"}, devices=8)
    sharded = plan("data.features=cached")
    whole = plan("data.features=cached", "train.shard_drafter=false")
    assert 4e9 < sharded["parameters"]["drafter"] < 5e9
    assert (sharded["shard_drafter"], whole["shard_drafter"]) == (True, False)
    assert sharded["disk"] | {"free": 0} == whole["disk"] | {"free": 0}
    training, whole_training = (each["stages"]["training"] for each in (sharded, whole))
    assert (training["fits"], whole_training["fits"]) == (True, False)
    assert training["parts"]["optimizer"] == pytest.approx(whole_training["parts"]["optimizer"] / 8)
    assert any(cure.startswith("train.shard_drafter=true on") for cure in whole_training["cures"])
    cures = plan(devices=1)["stages"]["training"]["cures"]
    assert any(cure.startswith("data.features=cached") and "shard_drafter=true" in cure for cure in cures)
    live = plan(devices=16)
    assert (live["fsdp"], live["shard_drafter"], live["stages"]["training"]["fits"]) == (True, True, True)
    assert not plan(target=LLAMA_8B | {"model_type": "llama"})["shard_drafter"]


@pytest.mark.slow
def test_every_cure_cures(large):
    cures = large()["stages"]["training"]["cures"]
    assert {"train.fsdp", "data.features", "target.device_map"} <= {cure.partition("=")[0] for cure in cures}
    assert "data.features=server data.server=http://127.0.0.1:8000 (a server of 2 x H100)" in cures
    for words in map(str.split, cures):
        devices = int(words[words.index("on") + 1]) if "on" in words else 1
        assert large(*(word for word in words if "=" in word), devices=devices)["stages"]["training"]["fits"], words


@pytest.mark.slow
def test_quantized_weights_and_experts_are_counted_as_published(large, monkeypatch):
    def gigabytes(plan):
        return plan["stages"]["data"]["parts"]["target"] / 1e9

    fp8 = QWEN_32B | {"quantization_config": {"quant_method": "fp8"}}
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    assert gigabytes(large(target=fp8)) == pytest.approx(65.5, abs=0.1)  # it is widened
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr("drafthead.models.target.widening.is_triton_available", lambda _: True)
    assert gigabytes(large(target=fp8)) == pytest.approx(34.3, abs=0.1)
    assert gigabytes(large("eval.accelerator=A100", target=fp8)) == pytest.approx(65.5, abs=0.1)  # it has no fp8
    mixture = large(*EAGLE3, target=GPT_OSS_20B | {"quantization_config": {"quant_method": "mxfp4"}})
    assert gigabytes(mixture) == pytest.approx(13.8, abs=0.1)
    head = 201088 * 2880  # OpenAI leaves the embedding out of its 3.6 billion
    assert mixture["parameters"]["active"] - head == pytest.approx(3.6e9, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "overrides", "features", "fits"),
    [
        (2.1, [], "cached", True),
        (1.9, [], "live", True),
        (0.9, ["data.features=cached"], "cached", False),
        (2.1, ["data.server=http://127.0.0.1:1"], "live", True),  # nothing would compute them twice
        (2.1, ["data.server=http://127.0.0.1:1", "train.epochs=2"], "cached", True),
    ],
)
def test_the_cache_is_weighed_against_the_free_disk(large, monkeypatch, room, overrides, features, fits):
    cache = large("data.features=cached")["disk"]["parts"]["features"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(room * cache)))
    plan = large("data.features=auto", *overrides)
    assert (plan["features"], plan["disk"]["fits"]) == (features, fits)


@pytest.fixture
def llama_8b(tmp_path, monkeypatch):
    """Plan 500,000 samples for Llama-3.1-8B on H100s, with a host of 1 TB and a disk that has room for anything."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**15))
    monkeypatch.setattr("drafthead.train.plan.estimate.host_memory", lambda: 10**12)
    places = [f"target.model={config_only(tmp_path / 'target', model_type='llama', **LLAMA_8B)}", f"output={tmp_path}"]

    def plan(*overrides, **options):
        return estimate(load_recipe("llama-3.1-8b", [*places, "data.max_samples=500000", *overrides]), **options)

    return partial(plan, reply_tokens=500)


def total_hours(plan):
    return sum(stage["hours"] for stage in plan["stages"].values())


@pytest.mark.parametrize(
    ("devices", "disk_speed", "features"), [(8, 1e9, "live"), (8, 50e9, "cached"), (1, 3e9, "cached"), (1, 2e8, "live")]
)
def test_auto_takes_the_way_with_fewer_hours(llama_8b, devices, disk_speed, features):
    ways = "auto", "live", "cached"
    plans = {way: llama_8b(f"data.features={way}", devices=devices, disk_speed=disk_speed) for way in ways}
    assert plans["auto"]["features"] == features
    assert total_hours(plans["auto"]) == min(map(total_hours, plans.values())) < max(map(total_hours, plans.values()))


def test_cached_training_takes_as_long_as_a_slow_disk_does(llama_8b):
    plan = llama_8b("data.features=cached", devices=8)
    epochs = 4
    seconds = plan["stages"]["training"]["hours"] * 3600
    assert seconds == pytest.approx(epochs * plan["disk"]["parts"]["features"] / 1e9, rel=0.01)


def test_a_server_is_recommended_when_writing_takes_most_of_the_hours(llama_8b):
    def advises(*overrides):
        return any("data.server" in note for note in llama_8b(*overrides, devices=8)["notes"])

    assert advises("train.epochs=1")
    assert not advises("train.epochs=40")
    assert not advises("train.epochs=1", "data.server=http://127.0.0.1:1")


def test_each_rank_writes_with_its_own_target_while_that_leaves_room_for_a_cache(large):
    """Qwen3-30B-A3B and Qwen3-32B both fill over 70% of an H100, but a token of the first takes 96 KB, not 256."""

    def gigabytes(target):
        return large(*EAGLE3, target=target, devices=8)["stages"]["data"]["parts"]["target"] / 1e9

    assert gigabytes(QWEN_30B_A3B) == pytest.approx(61, abs=0.2)
    assert gigabytes(QWEN_32B) == pytest.approx(3.1 + 62.4 / 8, abs=0.2)


def test_an_engine_that_cannot_serve_the_target_is_reported(large):
    plan = large(*EAGLE3, "export.engines=[vllm, nxdi]", "export.nxdi.generation=2")
    assert plan["engines"]["vllm"].items() >= {"serves": True, "chosen": True, "reason": None}.items()
    assert not plan["engines"]["nxdi"]["serves"]
    assert "eagle3 for a qwen3 target" in plan["engines"]["nxdi"]["reason"]
    assert "would be refused" in plan["notes"][0]


def test_an_export_is_as_large_as_the_chosen_generation_of_its_engine_makes_it(llama_8b):
    def export_bytes(generation):
        overrides = ["drafter.norms=[]", "export.engines=[nxdi]", f"export.nxdi.generation={generation}"]
        return llama_8b(*overrides)["disk"]["parts"]["exports"]

    spared_rows = LLAMA_8B["vocab_size"] - 32000  # generation 3 has a token map
    assert export_bytes(2) - export_bytes(3) == 4 * spared_rows * LLAMA_8B["hidden_size"]


def test_prepared_data_is_counted_only_while_its_settings_hold(whole_run):
    saved = whole_run("drafter.method=eagle3") / "recipe.yaml"
    same = estimate(load_recipe(saved, ["train.epochs=1"]))["tokens"]
    other = estimate(load_recipe(saved, ["data.max_samples=9"]))["tokens"]
    assert "counted" in same["basis"]
    assert (same["samples"], other["samples"]) == (80, 9)


@pytest.mark.slow
def test_the_command_needs_only_a_config_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["plan", "qwen3-8b", f"target.model={config_only(tmp_path / 'target', **QWEN_32B)}"]
    before = contents(tmp_path), list(tmp_path.iterdir())
    result = cli(*arguments, "data.features=live")
    assert result.code == 0
    assert "DOES NOT FIT" in result.out
    assert "It would fit with train.fsdp=true on" in result.out
    assert "embedding and head" in cli(*arguments, "data.features=cached").out
    plan = json.loads(cli(*arguments, "--accelerator", "h200", "--devices", "2", "--json").out)
    assert plan["device"] == {"name": "H200", "count": 2, "bytes": 141e9}
    assert "characters" in plan["tokens"]["basis"]
    assert json.loads(cli(*arguments, "eval.accelerator=null", "--json").out)["stages"]["data"]["hours"] is None
    assert (contents(tmp_path), list(tmp_path.iterdir())) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--accelerator", "H1000"], "H100, H200"),
        (["data.max_length=3"], "Raise data.max_length"),
        (["data.regenerate=false"], "data that has answers"),
        (["drafter.taps=[9]"], "has 4 layers"),
        (["drafter.init=./nowhere"], "no such folder"),
        ([f"output={__file__}/run"], "is a file"),
    ],
)
def test_bad_input_is_explained(cli, recipe_file, arguments, message):
    result = cli("plan", recipe_file, *arguments)
    assert result.code == 2
    assert message in result.err


def test_the_published_sizes_stand_in_until_the_run_has_a_forecast(large, tmp_path):
    few, many = (large(f"data.max_samples={count}", "data.sources=[]")["data_size"] for count in (48, 100_000))
    assert "532,000 (EAGLE-3)" in many
    assert ("far fewer" in few, "far fewer" in many) == (True, False)
    write_versioned(tmp_path / "forecast/forecast.json", {"measured": []})
    assert "532,000" in large()["data_size"]
    write_versioned(tmp_path / "forecast/forecast.json", {"measured": [{"share": 1}]})
    assert large()["data_size"].endswith("forecast/forecast.json.")


@pytest.mark.parametrize(("own", "other", "fits"), [(1e12, 1e15, True), (1e15, 1e6, False), (1e6, 1e15, False)])
def test_a_data_folder_on_another_disk_holds_the_cache_and_nothing_else(large, monkeypatch, own, other, fits):
    monkeypatch.setattr("drafthead.train.plan.estimate.free_disk_bytes", lambda _: own)
    monkeypatch.setattr("drafthead.train.plan.estimate.free_bytes_of_other_disk", lambda _: other)
    disk = large(*EAGLE3, "data.features=cached", "data.sources=[]", "data.max_samples=100000")["disk"]
    assert disk["bytes"] > 1e12
    assert disk["fits"] == fits
