import shutil
from types import SimpleNamespace

import pytest
from torch.testing import assert_close

from drafthead.data.plan import plan_data
from drafthead.data.prepare import prepare_data
from drafthead.data.reader import SEED_PROMPTS, read_conversations
from drafthead.data.store import Shard
from drafthead.errors import InputError
from support import tiny


@pytest.fixture
def prepare(recipe, target):
    return lambda *overrides: prepare_data(plan_data(recipe(*overrides), target))


def first_prompts(corpus):
    texts = (corpus.target.tokenizer.decode(document.tokens) for document in corpus.documents)
    return {text.removeprefix("<|user|>").partition("<|end|>")[0] for text in texts}


def test_no_measured_prompt_is_trained_on(prepare, tmp_path):
    prompts = tiny.prompts(40, seed=5)
    records = [{"turns": [text, follow_up]} for text in prompts for follow_up in (" ban ?", " den ?")]
    source = tiny.write_jsonl(tmp_path / "source.jsonl", [*records, {"turns": ["late", prompts[0]]}])
    evaluation = tiny.write_jsonl(tmp_path / "eval.jsonl", [text.upper().replace("?", "!") for text in prompts[:5]])
    data = prepare(f"data.sources=[{source}]", f"eval.prompts={evaluation}", "data.max_samples=null")
    held_out = {found.messages[0].content for found in read_conversations(tmp_path / "run/data/held_out.jsonl")}
    parts = [first_prompts(data.train), first_prompts(data.validation), held_out]
    assert all(parts)
    assert sorted(text for part in parts for text in part) == sorted(prompts[5:])


def test_the_target_writes_the_validation_replies_even_when_answers_are_kept(prepare, tmp_path):
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [{"prompt": p, "completion": "!!"} for p in tiny.prompts(30, 5)])
    data = prepare(f"data.sources=[{source}]", "data.regenerate=false")
    for corpus, kept in [(data.train, True), (data.validation, False)]:
        assert {"!!" in corpus.target.tokenizer.decode(document.tokens) for document in corpus.documents} == {kept}


def test_with_no_source_the_target_writes_prompts(prepare):
    data = prepare("data.sources=[]", "data.max_samples=12")
    seeds = {seed.messages[0].content for seed in read_conversations(SEED_PROMPTS)}
    own = first_prompts(data.train) - seeds
    assert data.counts.samples == 12 and len(own) >= 6
    assert all(set(text.split()) & set(tiny.WORDS) for text in own)


def test_cached_features_equal_live_ones_and_follow_the_method(prepare):
    without_taps = prepare("drafter.method=medusa", "data.batch_size=7")
    assert without_taps.train.cached and not without_taps.train.batch([0], 3).features.taps
    cached, live = (prepare(f"data.features={how}", "data.batch_size=7").train for how in ("cached", "live"))
    assert cached.cached and not live.cached
    assert_close(cached.batch([20, 3, 9], 3).features.states(), live.batch([20, 3, 9], 3).features.states())


def test_a_cache_that_does_not_fit_is_refused_or_passed_over(prepare, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match=r"data\.features=live"):
        prepare("data.features=cached")
    assert not prepare().train.cached


def test_a_second_run_writes_only_the_missing_shard(prepare, tmp_path, monkeypatch):
    whole = prepare("data.batch_size=7")
    (tmp_path / "run/data/train-00001.json").unlink()
    written, write = [], Shard.write
    monkeypatch.setattr(
        Shard, "write", lambda shard, dialogues: (written.append(shard.stem.name), write(shard, dialogues))
    )
    assert prepare("data.batch_size=7").counts == whole.counts
    assert written == ["train-00001"]


def test_a_source_that_changed_under_the_same_name_is_read_again(prepare, tmp_path):
    for seed in (5, 6):
        source = tiny.write_jsonl(tmp_path / "source.jsonl", tiny.prompts(12, seed))
        assert first_prompts(prepare(f"data.sources=[{source}]").train) < set(tiny.prompts(12, seed))


def test_when_every_prompt_is_too_long_it_says_so(prepare):
    with pytest.raises(InputError, match=r"Nothing is left .*24 prompt fills data\.max_length"):
        prepare("data.max_length=5")


def test_prompts_that_the_target_wrote_earlier_cannot_become_evaluation_prompts(prepare, tmp_path):
    own = ["data.sources=[]", "data.max_samples=12"]
    prepare(*own)
    (tmp_path / "eval.jsonl").write_text((tmp_path / "run/data/prompts.jsonl").read_text().splitlines()[-1])
    with pytest.raises(InputError, match="already training data"):
        prepare(*own, f"eval.prompts={tmp_path / 'eval.jsonl'}")
