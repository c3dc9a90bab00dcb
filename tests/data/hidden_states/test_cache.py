"""The cache of hidden states, when it is chosen, and what makes prepared data stale."""

import shutil
import weakref
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from drafthead.cli import pipeline
from drafthead.data.context import build_context
from drafthead.data.hidden_states import cache_cost, speeds
from drafthead.data.hidden_states.source import CachedHiddenStates
from drafthead.data.prepare import prepare_data
from drafthead.data.shards import Shard
from drafthead.errors import InputError
from drafthead.train import job, trainer
from drafthead.train.warm_start import plan_run
from support import tiny
from support.runs import assert_same_training, edit_json


@pytest.fixture
def prepare(recipe, target):
    return lambda *overrides: prepare_data(build_context(recipe(*overrides), target))


def is_cached(data):
    return isinstance(data.hidden_states, CachedHiddenStates)


@pytest.fixture
def answered(tmp_path):
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [{"prompt": p, "completion": p} for p in tiny.prompts(40, 5)])
    return [f"data.sources=[{source}]", "data.regenerate=false", "data.batch_size=7"]


def test_cached_features_equal_live_ones_and_follow_the_method(prepare):
    without_taps = prepare("drafter.method=medusa", "data.batch_size=7")
    assert is_cached(without_taps)
    assert not without_taps.train.batch([0], 3).features.taps
    cached, live = (prepare(f"data.features={how}", "data.batch_size=7").train for how in ("cached", "live"))
    assert is_cached(cached)
    assert not is_cached(live)
    assert_close(cached.batch([20, 3, 9], 3).features.states(), live.batch([20, 3, 9], 3).features.states())


def test_training_from_the_cache_equals_live_and_never_loads_the_target(recipe, deep_folder, tmp_path, monkeypatch):
    job.train(plan_run(recipe(f"target.model={deep_folder}", "data.features=live", f"output={tmp_path / 'live'}")))
    prepare_data(plan_run(recipe(f"target.model={deep_folder}", "data.features=cached")))
    moved = shutil.copytree(deep_folder, tmp_path / "moved", copy_function=shutil.copy)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    assert job.train(plan_run(recipe(f"target.model={moved}"))).record.target.model == str(moved)
    assert_same_training(tmp_path / "live", tmp_path / "run")


@pytest.mark.slow
def test_the_layers_that_wrote_the_cache_are_freed_before_training(recipe, monkeypatch):
    plan = plan_run(recipe())
    alive = []
    run = trainer.Trainer.run
    layers = weakref.ref(plan.target.whole()._layers)

    def observed_run(*arguments):
        alive.append(layers() is not None)
        return run(*arguments)

    monkeypatch.setattr(trainer.Trainer, "run", observed_run)
    job.train(plan)
    assert alive == [False]


@pytest.mark.slow
def test_the_optimiser_is_freed_before_the_evaluation(recipe, monkeypatch):
    optimizers = []
    alive = []
    run = trainer.Trainer.run
    evaluate = pipeline._evaluate

    def observed_run(self, progress):
        optimizers.append(weakref.ref(self.optimizer))
        return run(self, progress)

    def observed_evaluate(*arguments):
        alive.append(optimizers[0]() is not None)
        return evaluate(*arguments)

    monkeypatch.setattr(trainer.Trainer, "run", observed_run)
    monkeypatch.setattr(pipeline, "_evaluate", observed_evaluate)
    pipeline.run(recipe("train.max_steps=1", "export.engines=[]"))
    assert alive == [False]


def test_a_cache_that_does_not_fit_is_refused_or_passed_over(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"data\.features=live"):
        prepare("data.features=cached")
    assert not is_cached(prepare())
    assert not list(tmp_path.glob("run/data/*features*"))


def test_auto_caches_only_what_would_be_computed_again(prepare, answered):
    once = [["train.epochs=1"], ["train.max_steps=2"]]
    assert [is_cached(prepare(*answered, *passes)) for passes in once] == [False, False]
    assert is_cached(prepare(*answered, "train.epochs=2"))
    assert is_cached(prepare(*answered, "train.epochs=1"))  # it is there by now


@pytest.fixture
def disk(monkeypatch):
    """Treat the tiny cache as one too large for the host's memory, and give a function that sets the disk's speeds."""
    monkeypatch.setattr(cache_cost, "SMALL_CACHE_BYTES", 0)
    monkeypatch.setattr(cache_cost, "PAGE_CACHE_SHARE", 0)
    monkeypatch.setattr(speeds, "matmul_flops", lambda *_: 1e11)
    return lambda write, read: monkeypatch.setattr(speeds, "disk_speeds", lambda _: (write, read))


@pytest.mark.parametrize(("write", "read", "cached"), [(1e10, 1e10, True), (1e10, 1e6, False), (1e6, 1e10, False)])
def test_auto_minds_the_speed_of_the_disk(prepare, disk, tmp_path, write, read, cached):
    disk(write, read)
    assert is_cached(prepare()) == cached
    assert cached == bool(list(tmp_path.glob("run/data/*.features.safetensors")))


def test_a_cache_that_fits_the_hosts_memory_is_not_read_from_the_disk(prepare, disk, monkeypatch):
    disk(1e10, 1e6)
    monkeypatch.setattr(cache_cost, "PAGE_CACHE_SHARE", 0.5)
    assert is_cached(prepare())


def test_a_resumed_run_decides_as_the_first_did_and_cached_overrules_it(prepare, disk):
    disk(1e6, 1e6)
    assert not is_cached(prepare())
    disk(1e10, 1e10)
    assert not is_cached(prepare())
    assert is_cached(prepare("data.features=cached"))


def test_a_containers_limit_is_the_hosts_memory(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(speeds, "CONTAINER_LIMIT", limit)
    whole = speeds.host_memory()
    for text, expected in [("max\n", whole), ("4096\n", 4096)]:
        limit.write_text(text)
        assert speeds.host_memory() == expected


def test_measuring_the_disk_leaves_nothing_on_it(tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "PROBE_BYTES", 2**20)
    assert min(speeds.disk_speeds(tmp_path)) > 0
    assert not list(tmp_path.iterdir())


def test_an_unfinished_cache_is_completed(prepare, answered, tmp_path, monkeypatch):
    whole = prepare(*answered).train.batch(range(24), 3).features
    (tmp_path / "run/data/train-00002.features.safetensors").unlink()
    written = []
    write_features = Shard.write_features

    def observed_write(shard, parts):
        written.append(shard.stem.name)
        write_features(shard, parts)

    monkeypatch.setattr(Shard, "write_features", observed_write)
    assert_close(prepare(*answered).train.batch(range(24), 3).features.states(), whole.states())
    assert written == ["train-00002"]


def change_one_weight(folder):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.mlp.up_proj.weight"] *= 1.5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


CHANGES = {
    "weights": change_one_weight,
    "rotary base": lambda folder: edit_json(
        folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 9}
    ),
    "stop token": lambda folder: edit_json(folder / "generation_config.json", eos_token_id=[0, 300]),
    "template": lambda folder: (folder / "chat_template.jinja").write_text("!" + tiny.TEMPLATE),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_target_that_changed_in_place_leaves_nothing_stale(recipe, target_folder, tmp_path, change):
    folder = shutil.copytree(target_folder, tmp_path / "model")
    overrides = [f"target.model={folder}", "data.max_samples=8", "train.max_steps=1"]
    job.train(plan_run(recipe(*overrides)))
    CHANGES[change](folder)
    with pytest.raises(InputError, match=r"another target\..*--force"):
        job.train(plan_run(recipe(*overrides)))
    forced = job.train(plan_run(recipe(*overrides)), force=True)
    fresh = job.train(plan_run(recipe(*overrides, f"output={tmp_path / 'fresh'}")))
    assert_close(forced.network.state_dict(), fresh.network.state_dict(), atol=0, rtol=0)


def test_only_what_depends_on_a_change_is_rebuilt(prepare, tmp_path, monkeypatch):
    records = [{"prompt": text, "completion": "old"} for text in tiny.prompts(30, 5)]
    prepare(f"data.sources=[{tiny.write_jsonl(tmp_path / 'a.jsonl', records)}]")
    monkeypatch.setattr(Shard, "write", None)
    others = tiny.write_jsonl(tmp_path / "b.jsonl", [record | {"completion": "new"} for record in records[::-1]])
    data = prepare(f"data.sources=[{others}]", "drafter.taps=[1]", "drafter.vocab_size=20")
    assert list(data.train.batch([0], 3).features.taps) == [1]


def overwrite_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "no text": lambda path: path.write_bytes(b"\xff" * 100),
    "zeros at its end": overwrite_end,
    "another file": lambda path: shutil.copy(path.with_name(f"train-00000{''.join(path.suffixes)}"), path),
}
DAMAGED_FILES = [
    *((name, damage) for name in ("train-00001.features.safetensors", "target.safetensors") for damage in DAMAGE),
    *((name, damage) for name in ("target.json", "speeds.json") for damage in ("cut short", "another file")),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "damage"), DAMAGED_FILES)
def test_a_damaged_cache_is_rebuilt_and_every_reply_is_kept(recipe, disk, tmp_path, monkeypatch, name, damage):
    def prepared():
        data = prepare_data(plan_run(recipe("data.max_samples=6", "data.batch_size=3"))).train
        assert is_cached(data)
        return data.batch(range(6), 3).features.states(), data.target.embed_head.embedding.clone()

    disk(1e10, 1e10)
    expected = prepared()
    path = tmp_path / "run/data" / name
    DAMAGE[damage](path)
    damaged = path.read_bytes()
    monkeypatch.setattr(Shard, "write", None)
    assert_close(prepared(), expected)
    assert path.read_bytes() != damaged


def test_features_that_may_have_other_rotary_factors_are_computed_again(recipe, tmp_path, monkeypatch):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model = tiny.save(
        tiny.random_model("phi3", rope_parameters=rope, original_max_position_embeddings=64), tmp_path / "m"
    )
    cached = recipe(f"target.model={model}", "data.features=cached", "data.max_samples=4", "data.max_new_tokens=4")
    expected = prepare_data(plan_run(cached)).train.batch(range(4), 3).features.states()
    edit_json(tmp_path / "run/data/target.json", key="of an earlier version")
    path = tmp_path / "run/data/train-00000.features.safetensors"
    save_file({name: 2 * stored for name, stored in load_file(path).items()}, path)
    monkeypatch.setattr(Shard, "write", None)
    assert_close(prepare_data(plan_run(cached)).train.batch(range(4), 3).features.states(), expected)
