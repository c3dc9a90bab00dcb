"""The data stage as a whole: what it trains on, what it leaves out, and what a second run does."""

from collections import Counter

import pytest

from drafthead.data.context import build_context
from drafthead.data.prepare import prepare_data
from drafthead.data.reader import SEED_PROMPTS, read_conversations
from drafthead.data.shards import Shard
from drafthead.data.splits.pool import Pool
from drafthead.errors import InputError
from support import tiny

SIZES = [("A", 30), ("B", 50)]


@pytest.fixture
def prepare(recipe, target):
    return lambda *overrides: prepare_data(build_context(recipe(*overrides), target))


def first_prompts(dataset):
    texts = (dataset.target.embed_head.tokenizer.decode(document.tokens) for document in dataset)
    return {text.removeprefix("<|user|>").partition("<|end|>")[0] for text in texts}


def test_no_measured_prompt_is_trained_on(prepare, tmp_path):
    prompts = tiny.prompts(40, seed=5)
    records = [{"turns": [text, follow_up]} for text in prompts for follow_up in (" ban ?", " den ?")]
    source = tiny.write_jsonl(tmp_path / "source.jsonl", [*records, {"turns": ["late", prompts[0]]}])
    evaluation = tiny.write_jsonl(tmp_path / "eval.jsonl", [text.upper().replace("?", "!") for text in prompts[:5]])
    data = prepare(f"data.sources=[{source}]", f"eval.prompts={evaluation}", "data.max_samples=null")
    held_out = {
        conversation.messages[0].content for conversation in read_conversations(tmp_path / "run/data/held_out.jsonl")
    }
    parts = [first_prompts(data.train), first_prompts(data.validation), held_out]
    assert all(parts)
    assert sorted(text for part in parts for text in part) == sorted(prompts[5:])


def test_the_target_writes_the_validation_replies_even_when_answers_are_kept(prepare, tmp_path):
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [{"prompt": p, "completion": "!!"} for p in tiny.prompts(30, 5)])
    data = prepare(f"data.sources=[{source}]", "data.regenerate=false")
    for dataset, kept in [(data.train, True), (data.validation, False)]:
        assert {"!!" in dataset.target.embed_head.tokenizer.decode(document.tokens) for document in dataset} == {kept}


@pytest.mark.slow
def test_with_no_source_the_target_writes_prompts(prepare):
    data = prepare("data.sources=[]", "data.max_samples=12")
    seeds = {seed.messages[0].content for seed in read_conversations(SEED_PROMPTS)}
    written = first_prompts(data.train) - seeds
    assert data.counts.samples == 12
    assert len(written) >= 6
    assert 2 <= sum(bool(set(text.split()) & set(tiny.WORDS)) for text in written) < len(written)  # beside templates


def sources_of(dataset):
    return Counter(text[0] for text in first_prompts(dataset))


def test_sources_mix_by_weight(prepare, tmp_path):
    a, b = (tiny.write_jsonl(tmp_path / f"{n}.jsonl", [n + text for text in tiny.prompts(k, 5)]) for n, k in SIZES)
    unmeasured = ["data.validation_samples=0", "data.held_out_samples=0", "data.max_new_tokens=2"]
    weighted = f"data.sources=[{{path: {a}, weight: 3}}, {b}]"
    assert sources_of(prepare(weighted, *unmeasured).train) == {"A": 18, "B": 6}
    assert sources_of(prepare(weighted, *unmeasured, "data.max_samples=null").train) == {"A": 30, "B": 10}
    assert sources_of(prepare(f"data.sources=[{a}, {b}]", *unmeasured, "data.max_samples=null").train) == dict(SIZES)


def test_duplicates_go_and_each_row_left_out_is_counted_with_its_line(prepare, tmp_path):
    records = [{"prompt": text, "completion": " ban den"} for text in tiny.prompts(30, 5)]
    records += [records[0], records[1] | {"completion": " din don"}, {"prompt": " ban" * 99, "completion": " ban"}]
    source = tiny.write_jsonl(tmp_path / "s.jsonl", records)
    common = [f"data.sources=[{source}]", "data.max_samples=null", "data.max_length=60"]
    common += ["data.validation_samples=0", "data.held_out_samples=0"]
    kept, rewritten = (prepare(*common, f"data.regenerate={switch}").counts for switch in (False, True))
    assert (kept.samples, kept.skipped) == (31, {"duplicate": 1, "prompt fills data.max_length": 1})
    assert kept.skipped_at == {
        "duplicate": [f"{source}, line 31"],
        "prompt fills data.max_length": [f"{source}, line 33"],
    }
    assert (rewritten.samples, rewritten.skipped["duplicate"]) == (30, 2)


def test_too_many_conversations_without_answers_stop_the_run(prepare, tmp_path):
    records = [{"prompt": text, "completion": " ban den" * (i % 2)} for i, text in enumerate(tiny.prompts(30, 5))]
    overrides = [f"data.sources=[{tiny.write_jsonl(tmp_path / 's.jsonl', records)}]", "data.regenerate=false"]
    overrides += ["data.batch_size=8"]
    with pytest.raises(InputError, match=r"cannot be used: no answer.*: \d+ .*s\.jsonl, line") as stop:
        prepare(*overrides)
    assert len(list(tmp_path.glob("run/data/train-*.json"))) == 1  # it did not wait for the rest
    assert prepare(*overrides, stop.value.cure.split()[-1].rstrip(".")).counts.samples


def test_a_second_run_writes_only_the_missing_shard(prepare, tmp_path, monkeypatch):
    whole = prepare("data.batch_size=7")
    (tmp_path / "run/data/train-00001.json").unlink()
    written = []
    write = Shard.write

    def observed_write(shard, dialogues):
        written.append(shard.stem.name)
        write(shard, dialogues)

    monkeypatch.setattr(Shard, "write", observed_write)
    assert prepare("data.batch_size=7").counts == whole.counts
    assert written == ["train-00001"]


def test_a_second_run_does_not_parse_the_sources_again(prepare, monkeypatch):
    first = prepare("data.max_samples=4")
    monkeypatch.setattr(Pool, "of_sources", lambda *_: pytest.fail("It parsed the sources again."))
    assert prepare("data.max_samples=4").counts == first.counts


def test_a_source_that_changed_under_the_same_name_is_read_again(prepare, tmp_path):
    for seed in (5, 6):
        source = tiny.write_jsonl(tmp_path / "source.jsonl", tiny.prompts(12, seed))
        assert first_prompts(prepare(f"data.sources=[{source}]").train) < set(tiny.prompts(12, seed))


def test_when_every_prompt_is_too_long_it_says_so(prepare):
    with pytest.raises(
        InputError, match=r"Nothing is left .*in all 24 conversations, the prompt fills data\.max_length"
    ):
        prepare("data.max_length=5")


def test_prompts_that_the_target_wrote_earlier_cannot_become_evaluation_prompts(prepare, tmp_path):
    no_source = ["data.sources=[]", "data.max_samples=12"]
    prepare(*no_source)
    (tmp_path / "eval.jsonl").write_text((tmp_path / "run/data/prompts.jsonl").read_text().splitlines()[-1])
    with pytest.raises(InputError, match="already training data"):
        prepare(*no_source, f"eval.prompts={tmp_path / 'eval.jsonl'}")


def test_a_common_opening_costs_no_conversation_and_a_later_turn_does_not_leak(prepare, tmp_path):
    distinct = [text * 2 for text in tiny.prompts(41, seed=5)]
    popular = " ban den" * 4
    records = [{"turns": [popular if i % 2 else "Hi", text]} for i, text in enumerate(distinct)]
    source = tiny.write_jsonl(tmp_path / "source.jsonl", records)
    evaluation = tiny.write_jsonl(tmp_path / "eval.jsonl", [{"turns": ["Hi", distinct[0]]}])
    overrides = [
        "data.max_samples=null",
        "data.max_new_tokens=2",
        "data.held_out_samples=5",
        "data.validation_samples=5",
    ]
    counts = prepare(f"data.sources=[{source}]", f"eval.prompts={evaluation}", *overrides).counts
    assert counts.skipped_at == {"repeats an evaluation or validation prompt": [f"{source}, line 1"]}
    assert counts.samples == 40 - 2 * 5


def test_no_written_reply_is_lost_to_a_smaller_batch_or_a_mistaken_setting(prepare, monkeypatch):
    first = [document.tokens.tolist() for document in prepare("data.batch_size=7").train]
    assert prepare("data.batch_size=7", "data.max_samples=5").counts.samples == 5
    monkeypatch.setattr(Shard, "write", None)
    for size in (7, 2):
        assert [document.tokens.tolist() for document in prepare(f"data.batch_size={size}").train] == first
