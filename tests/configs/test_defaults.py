"""Defaults follow the target and the data, are saved resolved, and are chosen anew when a saved recipe is reused."""

import json
from itertools import count

import pytest
import yaml
from transformers import AutoConfig

from drafthead.configs.loader import SAVED_HEADER, load_recipe, save_recipe
from drafthead.data.prepare import prepare_data
from drafthead.data.reader import arrow_records
from drafthead.data.shards import Shard
from drafthead.errors import InputError
from drafthead.train.plan.estimate import estimate
from drafthead.train.warm_start import plan_run
from support import tiny
from support.shapes import LLAMA_8B

MIXTURE = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 8, "max_position_embeddings": 40960}
LLAMA = LLAMA_8B | {"model_type": "llama", "num_hidden_layers": 8, "max_position_embeddings": 131072}
LENGTH_KEYS = ["data.max_length", "data.max_new_tokens", "eval.max_new_tokens"]
SIZED = [*LENGTH_KEYS, "drafter.depth", "train.unroll_depth", "drafter.vocab_size"]


@pytest.fixture
def minimal(tmp_path):
    """Write a recipe that names only a target and a source, and give its path."""

    def write(model, records=None):
        source = tiny.write_jsonl(tmp_path / "source.jsonl", records or tiny.prompts(12, seed=3))
        keys = {"target": {"model": str(model)}, "data": {"sources": [str(source)]}, "output": str(tmp_path / "run")}
        (tmp_path / "minimal.yaml").write_text(yaml.safe_dump(keys))
        return tmp_path / "minimal.yaml"

    return write


def config_only(folder, keys):
    AutoConfig.for_model(**keys).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("shipped", "config", "overrides", "depth"),
    [
        ("llama-3.1-8b", LLAMA, [], 5),
        ("qwen3-8b", LLAMA, [], 5),
        ("llama-3.1-70b", LLAMA | {"hidden_size": 8192}, [], 5),
        ("qwen3-30b-a3b", MIXTURE, [], 3),
        ("llama-3.1-8b-joint-medusa", LLAMA, ["drafter.method=medusa"], 4),
    ],
)
def test_a_minimal_recipe_gets_what_the_shipped_one_chooses(minimal, tmp_path, shipped, config, overrides, depth):
    model = config_only(tmp_path / "target", config)
    ours = estimate(load_recipe(minimal(model), overrides), "H100")["settings"]
    theirs = estimate(load_recipe(shipped, [f"target.model={model}", f"output={tmp_path}"]))["settings"]
    assert [ours[key] for key in SIZED] == [theirs[key] for key in SIZED] == [8192, 2048, 2048, depth, depth, 32000]


def test_the_depth_to_serve_is_checked_against_the_heads_that_will_be_trained(minimal, wide_folder, tmp_path):
    def heads(model, *overrides):
        recipe = load_recipe(minimal(model), ["drafter.method=medusa", *overrides])
        return estimate(recipe, "H100")["settings"]["drafter.depth"]

    model = config_only(tmp_path / "target", LLAMA)
    assert heads(model, "export.vllm.depth=4") == 4
    assert heads(model, "export.engines=[nxdi]", "export.nxdi.depth=5") == 5
    with pytest.raises(InputError, match="cannot be 5 for a Medusa drafter of depth 4"):
        heads(model, "export.vllm.depth=5")
    with pytest.raises(InputError, match="cannot be 5 for a Medusa drafter of depth 4"):
        planned(minimal(wide_folder), "drafter.method=medusa", "export.vllm.depth=5")


def test_plan_prints_what_it_chose_within_the_targets_limit(minimal, cli, tmp_path):
    recipe = minimal(config_only(tmp_path / "target", LLAMA | {"max_position_embeddings": 2048}))
    lines = [line.split() for line in cli("plan", recipe, "--accelerator", "H100").out.splitlines()]
    expected = dict(zip([*SIZED, "train.learning_rate"], [2048, 1024, 1024, 5, 5, 32000, 0.0004], strict=True))
    assert all([key, str(value)] in lines for key, value in expected.items())


@pytest.fixture(scope="module")
def wide_folder(model_folder):
    sizes = {"hidden_size": 1056, "intermediate_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 16384}
    return model_folder("wide", lambda: tiny.random_model(**sizes))


@pytest.fixture
def saved(minimal, wide_folder, tmp_path):
    """Save a minimal recipe for a large target as its run would, and give the path."""

    def save(*overrides):
        save_recipe(plan_run(load_recipe(minimal(wide_folder), overrides)).recipe, tmp_path / "saved.yaml")
        return tmp_path / "saved.yaml"

    return save


def planned(path, *overrides):
    return plan_run(load_recipe(path, overrides)).recipe.with_method_defaults().model_dump()


def test_the_saved_recipe_holds_the_resolved_values(saved):
    keys = yaml.safe_load(saved().read_text())
    assert [keys[section][name] for section, name in (key.split(".") for key in SIZED)] == [8192, 2048, 2048, 5, 5, 384]
    assert [keys["train"][name] for name in ("learning_rate", "optimizer", "loss")] == [8e-4, "muon", "soft"]


@pytest.mark.slow
def test_a_saved_recipe_is_reused_as_the_minimal_one_would_be(
    saved, minimal, wide_folder, target_folder, small_folder, whole_run
):
    small = f"target.model={target_folder}"
    changes = [
        [],
        ["drafter.method=medusa"],
        ["drafter.method=eagle", "drafter.depth=2"],
        [small],
        ["drafter.method=draft_model", f"drafter.init={small_folder}"],
        [small, f"drafter.init={whole_run('drafter.method=medusa')}"],
    ]
    path = saved()
    for overrides in changes:
        assert planned(path, *overrides) == planned(minimal(wide_folder), *overrides), overrides


def test_a_value_that_was_set_or_edited_stays(saved):
    medusa = "drafter.method=medusa"
    assert planned(saved("train.learning_rate=8e-4"), medusa)["train"]["learning_rate"] == 8e-4
    path = saved()
    assert planned(path, medusa, "train={learning_rate: 8e-4}")["train"]["learning_rate"] == 8e-4
    keys = yaml.safe_load(path.read_text())
    keys["drafter"]["method"] = "medusa"
    keys["train"]["batch_tokens"] = 77
    path.write_text(yaml.safe_dump(keys))
    train = planned(path)["train"]
    assert (train["batch_tokens"], train["learning_rate"], train["optimizer"]) == (77, 2e-3, "adamw")


@pytest.mark.parametrize(("rate", "for_medusa"), [(8e-4, 2e-3), (7e-4, 7e-4)], ids=["its default", "the user's"])
def test_a_recipe_that_the_first_release_saved_loses_only_its_defaults(wide_folder, tmp_path, rate, for_medusa):
    keys = {"target": {"model": str(wide_folder)}, "output": str(tmp_path / "gone")}
    keys |= {"data": {"max_new_tokens": 512, "max_length": 3000}, "train": {"learning_rate": rate}}

    def written(method):
        (tmp_path / "old.yaml").write_text(SAVED_HEADER + yaml.safe_dump(keys | {"drafter": {"method": method}}))
        return tmp_path / "old.yaml"

    reused = planned(written("eagle3"), "drafter.method=medusa")
    assert (reused["train"]["learning_rate"], reused["data"]["max_length"]) == (for_medusa, 3000)
    assert planned(written("medusa"))["train"]["learning_rate"] == for_medusa
    save_recipe(plan_run(load_recipe(written("eagle3"))).recipe, tmp_path / "again.yaml")
    assert planned(tmp_path / "again.yaml", "drafter.method=medusa")["train"]["learning_rate"] == for_medusa


@pytest.mark.parametrize("kept", ["", "defaults:\n"], ids=["the section", "each line"])
def test_deleting_the_marks_keeps_every_value(saved, target_folder, kept):
    path = saved()
    path.write_text(path.read_text().partition("\ndefaults:\n")[0] + "\n" + kept)
    assert planned(path, f"target.model={target_folder}")["train"]["learning_rate"] == 8e-4


def test_a_draft_model_does_not_get_the_rate_of_a_first_release_medusa(wide_folder, small_folder, tmp_path):
    keys = {"target": {"model": str(wide_folder)}, "output": str(tmp_path / "new"), "train": {"learning_rate": 2e-3}}
    keys["drafter"] = {"method": "draft_model", "init": str(small_folder)}
    (tmp_path / "copy.yaml").write_text(SAVED_HEADER + yaml.safe_dump(keys))
    assert planned(tmp_path / "copy.yaml")["train"]["learning_rate"] == 2e-5


def test_marks_that_drafthead_did_not_write_are_refused(tmp_path):
    (tmp_path / "r.yaml").write_text("target: {model: m}\ndefaults: [base]\n")
    with pytest.raises(InputError, match="line 2: `defaults`"):
        load_recipe(tmp_path / "r.yaml")


@pytest.fixture(scope="module")
def long_folder(model_folder):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    return model_folder("long", lambda: tiny.random_model(**sizes))


def prompts_of(tokens, count, short=12):
    """Return `count` prompts of about this many tokens, and then some short ones."""
    texts = tiny.prompts(count + short, seed=3)
    return [" ban" * tokens + text for text in texts[:count]] + texts[count:]


def test_long_prompts_are_trained_on_by_default(minimal, long_folder):
    recipe = load_recipe(minimal(long_folder, prompts_of(3000, 4, short=4)), ["data.max_new_tokens=4"])
    context = plan_run(recipe)
    data = prepare_data(context)
    assert not data.counts.skipped
    assert 3000 < max(data.train.lengths) <= context.recipe.data.max_length == 3072
    assert estimate(recipe, "H100")["tokens"]["longest"] == max(data.train.lengths)


def test_a_rare_long_prompt_is_kept_without_being_sampled(minimal, long_folder, monkeypatch):
    monkeypatch.setattr("drafthead.data.splits.lengths.SAMPLED", 2)
    keys = ["data.held_out_samples=0", "data.validation_samples=0"]
    assert planned(minimal(long_folder, prompts_of(3000, 1, short=60)), *keys)["data"]["max_length"] == 4096


@pytest.fixture
def thinking(tmp_path):
    """The override for a template that thinks unless it is told not to."""
    turns = "{% for m in messages %}<|{{ m.role }}|>THOUGHT{{ m.content }}<|end|>\n{% endfor %}"
    thought = "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    ending = "{% if add_generation_prompt %}<|assistant|>{{ '<think></think>' if think is false }}{% endif %}"
    (tmp_path / "thinking.jinja").write_text(turns.replace("THOUGHT", thought) + ending)
    return f"target.chat_template={tmp_path / 'thinking.jinja'}"


@pytest.mark.parametrize(("think", "lengths"), [("true", [8192, 2048, 2048]), ("false", [2048, 512, 128])])
def test_a_small_target_that_thinks_gets_room_to_answer(minimal, long_folder, thinking, think, lengths):
    recipe = load_recipe(minimal(long_folder), [thinking, f"generation.template_args={{think: {think}}}"])
    ran = plan_run(recipe).recipe
    shown = estimate(recipe, "H100")["settings"]
    assert [ran.value(key) for key in LENGTH_KEYS] == [shown[key] for key in LENGTH_KEYS] == lengths


def test_given_reasoning_is_not_cut_by_default(minimal, wide_folder, thinking):
    answer = {"role": "assistant", "content": " ban", "reasoning_content": " den" * 9000}
    records = [{"messages": [{"role": "user", "content": text}, answer]} for text in tiny.prompts(2, seed=3)]
    recipe = load_recipe(minimal(wide_folder, records), [thinking, "data.regenerate=false", "data.features=live"])
    counts = prepare_data(plan_run(recipe)).counts
    assert counts.cut_replies == 0
    assert counts.supervised_tokens > 2 * 9000


def test_the_default_length_holds_every_turn_with_its_reply(minimal, long_folder):
    records = [{"turns": tiny.prompts(8, seed=seed)} for seed in range(4)]
    assert planned(minimal(long_folder, records))["data"]["max_length"] > 8 * 512


def test_allowing_more_losses_does_not_change_the_data(minimal, wide_folder, monkeypatch):
    monkeypatch.setattr("drafthead.data.splits.lengths.MOST_FOR_OUTLIERS", 1)
    path = minimal(wide_folder, prompts_of(7000, 1, short=120))
    keys = ["data.held_out_samples=0", "data.validation_samples=0"]
    strict, lenient = (plan_run(load_recipe(path, [*keys, f"data.max_unusable={share}"])) for share in (0, 1))
    assert strict.settings == lenient.settings


def test_plan_reads_no_more_of_a_stream_than_the_run_needs(minimal, long_folder, monkeypatch):
    def rows(_):
        for number in count():
            assert number < 200
            yield {"prompt": f"Question {number}"}

    monkeypatch.setattr(arrow_records, "hub_rows", rows)
    monkeypatch.setattr("drafthead.train.plan.workload.READ_BEYOND", 50)
    keys = ["data.sources=[{path: owner/endless, streaming: true}]", "data.max_samples=30"]
    tokens = estimate(load_recipe(minimal(long_folder), keys), "H100")["tokens"]
    assert tokens["samples"] == 30
    assert "the first 80 of each source" in tokens["basis"]


def test_given_answers_are_not_cut_by_default(minimal, long_folder):
    records = [{"prompt": text, "completion": " den" * 2500} for text in tiny.prompts(3, seed=3)]
    recipe = load_recipe(minimal(long_folder, records), ["data.regenerate=false", "data.features=live"])
    assert prepare_data(plan_run(recipe)).counts.cut_replies == 0


@pytest.mark.parametrize(
    ("records", "overrides", "cure"),
    [
        (prompts_of(3000, 28), ["data.max_length=2048"], "Raise data.max_length"),
        (prompts_of(9000, 4), [], "at most 8,192 tokens"),
        ([{"turns": ["Hi", text]} for text in prompts_of(300, 8)], ["data.max_length=200"], "Raise data.max_length"),
    ],
    ids=["max_length", "the target's limit", "later turns"],
)
def test_losing_too_much_to_length_stops_before_a_reply_and_plan_says_so(
    minimal, long_folder, cli, monkeypatch, records, overrides, cure
):
    recipe = minimal(long_folder, records)
    plan = json.loads(cli("plan", recipe, *overrides, "--accelerator", "H100", "--json").out)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"too long.*{cure}") as stop:
        patch.setattr(Shard, "write", None)
        prepare_data(plan_run(load_recipe(recipe, overrides)))
    assert plan["tokens"]["too_long"]
    assert f"The run would be refused. {stop.value}" in plan["notes"]
    plan_run(load_recipe(recipe, [*overrides, stop.value.cure.split()[-1].rstrip(".")]))


def test_turns_that_the_replies_crowd_out_stop_the_run_and_cost_no_reply(minimal, long_folder, monkeypatch):
    path = minimal(long_folder, [{"turns": [f"{number}{turn}" for turn in range(4)]} for number in range(8)])
    keys = ["data.max_length=48", "data.max_new_tokens=30", "data.features=live"]

    def last_note():
        return estimate(load_recipe(path, keys), "H100")["notes"][-1]

    assert "later turns do not fit" in last_note()
    with pytest.raises(InputError, match=r"6 of 6 conversations are too long.*loses [5-7]\d%") as stop:
        prepare_data(plan_run(load_recipe(path, keys)))
    assert last_note() == f"The run would be refused. {stop.value}"
    monkeypatch.setattr(Shard, "write", None)
    assert prepare_data(plan_run(load_recipe(path, [*keys, "data.max_unusable=0.8"]))).counts.samples == 6


def test_plan_does_not_count_prepared_data_whose_source_has_grown(minimal, long_folder):
    recipe = load_recipe(minimal(long_folder, prompts_of(0, 0, short=8)), ["data.max_new_tokens=2"])
    prepare_data(plan_run(recipe))
    assert estimate(recipe, "H100")["tokens"]["basis"].startswith("counted")
    minimal(long_folder, prompts_of(0, 0, short=20))
    assert estimate(recipe, "H100")["tokens"]["samples"] == 16


def test_losses_that_the_sample_missed_stop_the_run_too(minimal, long_folder, monkeypatch):
    monkeypatch.setattr("drafthead.data.splits.lengths.SAMPLED", 0)
    recipe = load_recipe(minimal(long_folder, prompts_of(300, 8)), ["data.max_length=200", "data.max_new_tokens=2"])
    context = plan_run(recipe)
    with pytest.raises(InputError, match="too long"):
        prepare_data(context)


def test_plan_refuses_a_target_that_could_not_be_loaded(minimal, cli, tmp_path):
    model = config_only(tmp_path / "target", LLAMA | {"quantization_config": {"quant_method": "modelopt"}})
    assert cli("plan", minimal(model)).code == 2
