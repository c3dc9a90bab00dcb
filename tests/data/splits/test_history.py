"""What a drafter was trained on follows it through warm starts, and stays out of its exports."""

import shutil

import pytest

from drafthead.data.chat.conversation import Conversation, Message
from drafthead.data.prepare import prepare_data
from drafthead.data.reader import read_conversations
from drafthead.data.shards import DataFolder, Shard
from drafthead.data.splits import history
from drafthead.errors import CheckError, InputError
from drafthead.export.opening import open_drafter
from drafthead.train import initialize, job
from drafthead.train.warm_start import plan_run
from support import tiny
from support.runs import contents, training_prompts, unpack_release_runs

QUICK = ["train.max_steps=1", "data.max_new_tokens=4", "data.validation_samples=null"]
ALL = "data.max_samples=null"


@pytest.fixture
def train(recipe, target, tmp_path):
    """Train briefly into the folder of this name, and give that folder."""

    def train(name, *overrides):
        job.train(plan_run(recipe(*QUICK, f"output={tmp_path / name}", *overrides), target))
        return tmp_path / name

    return train


def trained_on(folder, prompts):
    return history.trained_on(open_drafter(folder), prompts)


def measured_prompts(run):
    files = [*run.glob("data/held_out.jsonl"), run / "data/validation.jsonl"]
    return {prompt.messages[0].content for file in files for prompt in read_conversations(file)}


def as_prompts(texts):
    return list(map(Conversation.of_prompt, texts))


@pytest.mark.slow
def test_no_ancestor_was_trained_on_a_measured_prompt_even_if_its_run_is_gone(train, target, tmp_path):
    first = train("first")
    seen = set(training_prompts(first, target))
    copy = shutil.copytree(first / "drafter", tmp_path / "copy")
    shutil.rmtree(first)
    second = train("second", f"drafter.init={copy}", "data.seed=1", "data.max_samples=40")
    assert not measured_prompts(second) & seen
    seen |= set(training_prompts(second, target))
    shutil.rmtree(second / "data")
    shutil.rmtree(copy)
    third = train("third", f"drafter.init={second}", ALL, "data.seed=2")
    measured = measured_prompts(third)
    assert len(measured) == 24
    assert not measured & seen
    assert trained_on(third, as_prompts([*seen, *measured])) == [True] * len(seen) + [False] * 24


@pytest.mark.slow
def test_a_child_of_all_the_data_is_measured_on_what_its_parent_left_out(train):
    parent = train("parent", ALL)
    child = train("child", ALL, f"drafter.init={parent}", "data.seed=1", "data.held_out_samples=30")
    assert measured_prompts(child) == measured_prompts(parent)


@pytest.mark.slow
def test_a_child_that_writes_its_own_prompts_validates_on_new_ones(train, target):
    parent = train("parent", "data.sources=[]", "data.max_samples=37", "data.validation_samples=0")
    child = train(
        "child", "data.sources=[]", "data.max_samples=30", "data.validation_samples=7", f"drafter.init={parent}"
    )
    assert len(measured_prompts(child)) == 7
    assert not measured_prompts(child) & set(training_prompts(parent, target))


def test_a_child_keeps_its_split_when_only_an_export_is_left_of_its_parent(train, whole_run, tmp_path, monkeypatch):
    parent = shutil.copytree(whole_run("drafter.method=eagle3"), tmp_path / "parent")
    keys = ["data.seed=1", f"drafter.init={parent / 'export/vllm'}"]
    child = train("child", *keys)
    assert trained_on(parent, as_prompts(measured := measured_prompts(child))) == [False] * len(measured)
    shutil.rmtree(parent / "drafter")
    monkeypatch.setattr(Shard, "write", None)
    assert measured_prompts(train("child", *keys)) == measured


def test_an_export_tells_nothing_away_from_its_run(train, whole_run, target, tmp_path):
    run = whole_run("drafter.method=eagle3")
    prompts = as_prompts([min(training_prompts(run, target)), min(measured_prompts(run))])
    away = shutil.copytree(run / "export/vllm", tmp_path / "away")
    assert (trained_on(run / "export/vllm", prompts), trained_on(away, prompts)) == ([True, False], None)
    assert (run / "drafter/trained_on.json").read_bytes() not in contents(away).values()
    child = train("child", f"drafter.init={away}")
    assert trained_on(child, as_prompts(["new"])) is None
    assert trained_on(child, as_prompts([min(training_prompts(child, target)), "new"])) == [True, False]


def about(document):
    return Conversation((Message("system", document), Message("user", "Summarise this."), Message("assistant", "")))


def test_a_shared_line_does_not_make_a_new_document_trained_on(train, tmp_path):
    documents = list(dict.fromkeys(tiny.prompts(20, seed=4)))
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [about(text).as_prompt_record() for text in documents])
    run = train("run", f"data.sources={source}", ALL)
    assert trained_on(run, [about("A new document")]) == [False]
    assert sum(trained_on(run, list(map(about, documents)))) == len(documents) - 4


@pytest.fixture
def released(tmp_path):
    """A finished run of the first release, and the file of its prompts."""
    unpack_release_runs(tmp_path)
    return tmp_path / "finished", tmp_path / "prompts.jsonl"


def test_a_drafter_of_the_first_release_is_known_by_its_sources_or_else_its_shards(released):
    run, source = released
    prompts = read_conversations(source)
    data = DataFolder(run / "data")
    exact = trained_on(run, prompts)
    assert sum(exact) == data.counts("train").samples
    assert not any(trained_on(run, read_conversations(data.held_out)))
    source.unlink()
    plain = [i for i, prompt in enumerate(prompts) if prompt.task == "words"]
    assert trained_on(run, [prompts[i] for i in plain]) == [exact[i] for i in plain]
    assert trained_on(run, [prompt for prompt in prompts if prompt.task == "documents"]) is None
    shutil.rmtree(run / "data")
    assert trained_on(run, prompts) is None


def test_a_child_of_the_first_release_is_measured_on_new_prompts(released, cli, tmp_path):
    run, _ = released
    keys = [f"drafter.init={run}", "data.seed=1", "data.max_new_tokens=2", f"output={tmp_path / 'child'}"]
    assert cli("data", run / "recipe.yaml", *keys).code == 0
    held_out = read_conversations(tmp_path / "child/data/held_out.jsonl")
    trained = {key for shard in DataFolder(run / "data").shards("train") for key in shard.prompt_keys()}
    assert held_out
    assert not any(prompt.prompt_keys[-1] in trained for prompt in held_out if prompt.task == "words")


@pytest.fixture
def other_replies(whole_run, tmp_path):
    """Overrides that continue a drafter on replies of which its vocabulary has no token but the last."""
    records = [{"prompt": text, "completion": "0123456789"} for text in tiny.prompts(30, seed=5)]
    source = tiny.write_jsonl(tmp_path / "digits.jsonl", records)
    return [f"drafter.init={whole_run('drafter.method=eagle3')}", f"data.sources={source}", "data.regenerate=false"]


def test_a_vocabulary_that_misses_the_replies_is_refused_before_training(train, other_replies, tmp_path):
    with pytest.raises(InputError, match=r"covers \d% .* would cover 100%") as stop:
        train("run", *other_replies)
    assert not list(tmp_path.glob("run/checkpoints/step-*"))
    train("run", *other_replies, stop.value.cure.split()[-1].rstrip("."))


def test_a_loss_of_zero_in_every_step_is_a_failure_each_time(recipe, target, tmp_path, monkeypatch):
    monkeypatch.setattr(initialize, "draft_vocabulary", lambda *_, **__: initialize.torch.arange(350, 382))
    plan = plan_run(recipe("train.max_steps=7"), target)
    prepare_data(plan)
    for _ in range(2):
        with pytest.raises(CheckError, match="loss was 0 in every step"):
            job.train(plan)
    assert not (tmp_path / "run/drafter").exists()
