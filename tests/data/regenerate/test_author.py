"""Who wrote the data: the target, another model on the server, or a log."""

import json
import shutil
import threading
from contextlib import ExitStack
from functools import cache

import pytest

from drafthead.configs.sections.target import GenerationSettings, TargetSettings
from drafthead.data.regenerate import served_model
from drafthead.data.regenerate.completions import Dialect
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.data.regenerate.openai_client import ListedModel
from drafthead.data.shards import DataFolder
from drafthead.files import write_versioned
from drafthead.models.target.model import load_target
from drafthead.run_dir import TRAINING_RECORD
from support import tiny
from support.mock_writer import MockWriter, shorten_retry_pauses, usual_reply


@pytest.fixture(scope="module")
def reply_of():
    """Give the function by which the mock replies as the model in this folder."""

    @cache
    def reply_function(folder, dtype="float32"):
        writer = LocalGenerator(load_target(TargetSettings(model=str(folder), dtype=dtype)), GenerationSettings())
        written = cache(lambda prompt: writer.write([Request(list(prompt), 48)])[0].tokens)
        lock = threading.Lock()

        def reply(prompt):
            with lock:
                return written(tuple(prompt))

        return reply

    return reply_function


@pytest.fixture
def target_reply(reply_of, target_folder):
    return reply_of(target_folder)


@pytest.fixture
def serve(monkeypatch):
    shorten_retry_pauses(monkeypatch)
    with ExitStack() as stack:
        yield lambda models, **options: stack.enter_context(MockWriter(tiny.tokenizer(), models=models, **options))


@pytest.fixture
def folder(tmp_path):
    return DataFolder(tmp_path / "run/data")


@pytest.fixture
def command(cli, recipe_file, tmp_path):
    """Give a function that runs a command with this server, or with none, and checks its exit code."""

    def call(server, *more, name="data", code=0):
        small = ["data.max_samples=8", "data.validation_samples=1", "data.features=live", "train.epochs=1"]
        address = [f"data.server.url={server.url}"] if server else []
        done = cli(name, recipe_file, f"output={tmp_path / 'run'}", *small, *address, *more)
        assert done.code == code, done.err
        return done

    return call


def replies(folder):
    """Return each prompt of the training set with its reply."""
    pairs = []
    for shard in folder.shards("train"):
        for document in shard.documents():
            pairs.append(
                (document.tokens[~document.supervised].tolist(), document.tokens[document.supervised].tolist())
            )
    return pairs


def is_written_by(reply, folder):
    stored = replies(folder)
    return len(stored) == 8 and all(tokens == reply(prompt)[:20] for prompt, tokens in stored)


def asked(server):
    return {request.body["model"] for request in server.seen}


def as_first_release(folder):
    """Leave the shards as they were before their tokens were counted by origin, with no store of replies."""
    shutil.rmtree(folder.root / "replies")
    for path in folder.root.glob("*-0*.json"):
        counts = json.loads(path.read_text())
        del counts["written_tokens"], counts["logged_tokens"]
        path.write_text(json.dumps(counts))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["/models/target", "alias"])
def test_of_several_models_the_target_is_asked(command, serve, target_reply, folder, name):
    server = serve({"other-model": usual_reply, name: target_reply})
    command(server)
    assert asked(server) == {name}
    assert is_written_by(target_reply, folder)
    assert folder.settings()["data.server.model"] is None
    assert "data.author" not in folder.settings()


def test_among_many_models_the_target_is_found_by_where_it_was_loaded_from(command, serve, target_reply, target_folder):
    models = {f"other-{number}": usual_reply for number in range(9)} | {"alias": target_reply}
    assert "data.server.model" in command(serve(models), code=2).err
    server = serve(models, roots={"alias": str(target_folder)})
    command(server)
    assert asked(server) == {"alias"}


@pytest.mark.slow
def test_half_precision_and_sampling_raise_no_false_alarm(command, serve, reply_of, target_folder, folder):
    done = command(serve({"alias": reply_of(target_folder, "bfloat16")}), "generation.temperature=1.5")
    assert "not the target" not in done.err
    assert "data.author" not in folder.settings()


@pytest.mark.slow
def test_of_several_other_models_none_writes_unless_it_is_named(command, serve, reply_of, small_folder, folder):
    server = serve({"other-model": usual_reply, "sibling": reply_of(small_folder)})
    message = " ".join(command(server, code=2).err.split())
    assert "does not seem to serve the target" in message
    assert "data.server.model" in message
    assert not server.seen
    assert "sibling is not the target" in command(server, "data.server.model=sibling").err
    assert folder.settings()["data.author"] == "sibling"


@pytest.mark.slow
def test_a_servers_only_model_writes_under_its_own_name_until_the_target_is_served(
    command, serve, target_reply, folder
):
    assert "target-AWQ is not the target" in command(serve({"target-AWQ": usual_reply})).err
    assert is_written_by(usual_reply, folder)
    assert folder.settings()["data.author"] == "target-AWQ"
    command(serve({"alias": target_reply}))
    assert is_written_by(target_reply, folder)
    assert "data.author" not in folder.settings()


@pytest.mark.slow
@pytest.mark.parametrize("cure", ["another URL", "the same URL", "no server"])
def test_another_models_replies_give_way_to_the_targets_and_are_kept_aside(command, serve, target_reply, folder, cure):
    wrong = serve({"/home/someone/target": usual_reply})
    command(wrong)
    assert is_written_by(usual_reply, folder)
    assert folder.settings()["data.author"] == "target"
    if cure == "the same URL":
        wrong.models = {"/home/someone/target": target_reply}
    command({"another URL": serve({"target": target_reply}), "the same URL": wrong, "no server": None}[cure])
    assert is_written_by(target_reply, folder)
    assert "data.author" not in folder.settings()
    moved = serve({"/home/someone/target": usual_reply})
    command(moved, "data.server.model=/home/someone/target")
    assert is_written_by(usual_reply, folder)
    assert not moved.seen


@pytest.mark.slow
def test_a_drafter_of_another_models_replies_says_so_and_force_replaces_them(
    command, serve, target_reply, folder, tmp_path
):
    other = serve({"other-model": usual_reply})
    command(other, "data.server.model=other-model")
    other.status = 503  # its work is done
    command(other, "data.server.model=other-model", "eval.limit=2", name="run")
    card = (tmp_path / "run/export/vllm/README.md").read_text()
    assert "other-model" in card
    assert "written by the target" not in card
    command(None, code=2)
    command(None, "--force")
    assert is_written_by(target_reply, folder)


@pytest.mark.slow
@pytest.mark.parametrize("goes_on", ["elsewhere", "here"])
def test_the_targets_replies_are_kept_under_any_name_and_without_a_server(
    command, serve, target_reply, folder, goes_on
):
    # Its replies are marked by being short, so that a reply that is written again shows.
    down = serve(
        {"alias": target_reply}, fault=lambda request: 503 if request.number >= 5 else {"token_ids": [300, 301, 0]}
    )
    command(down, "data.server.model=alias", "data.server.concurrency=1", "data.server.retries=0", code=2)
    assert "another model than the target" in " ".join(command(serve({"target": usual_reply}), code=2).err.split())
    command(serve({"second-alias": target_reply}) if goes_on == "elsewhere" else None)
    stored = replies(folder)
    assert [tokens for _, tokens in stored].count([300, 301, 0]) == 5
    assert len(stored) == 8
    command(None)
    assert replies(folder) == stored


@pytest.mark.slow
def test_empty_replies_stop_the_run_and_are_asked_again(command, serve, target_reply, folder):
    empty = {"text": "", "token_ids": [], "finish_reason": "stop"}
    faulty = serve({"target": target_reply}, fault=lambda request: empty if request.prompt[1] % 2 else None)
    assert "reply is empty" in " ".join(command(faulty, code=2).err.split())
    command(serve({"target": target_reply}))
    assert is_written_by(target_reply, folder)


@pytest.mark.slow
@pytest.mark.parametrize("goes_on", ["elsewhere", "here"])
def test_a_few_empty_replies_are_asked_again_until_training_begins(
    command, serve, target_reply, folder, tmp_path, goes_on
):
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [{"turns": [text, " ban ?"]} for text in tiny.prompts(20, seed=5)])
    empty = {"text": "", "token_ids": [], "finish_reason": "stop"}
    refused = []

    def fault(request):
        if request.number == 8:  # a second turn
            refused.append(request.prompt)
        return empty if request.prompt in refused else None

    faulty = serve({"target": target_reply}, fault=fault)
    settings = [f"data.sources={source}", "data.features=cached"]
    command(faulty, *settings)
    features = folder.root / "train-00000.features.safetensors"
    before = features.stat().st_mtime_ns
    for status in (None, 503):
        faulty.status = status
        command(faulty, *settings)
        assert folder.counts("train").skipped
        assert features.stat().st_mtime_ns == before
    fixed = serve({"target": target_reply})
    checkpoint = tmp_path / "run/checkpoints/step-1"
    checkpoint.mkdir(parents=True)
    write_versioned(checkpoint.with_name(TRAINING_RECORD), {"settings": folder.settings()})
    command(fixed, *settings)
    assert folder.counts("train").skipped
    assert not fixed.seen
    checkpoint.rmdir()
    command(fixed if goes_on == "elsewhere" else None, *settings)
    assert not folder.counts("train").skipped
    assert [request.prompt for request in fixed.seen] == (refused if goes_on == "elsewhere" else [])


@pytest.mark.slow
def test_the_first_releases_replies_of_another_model_give_way_once_their_server_has_the_target(
    command, serve, target_reply, folder
):
    server = serve({"other-model": usual_reply})
    command(server, "data.batch_size=4")
    stored = {key: value for key, value in folder.settings().items() if key != "data.author"}
    stored["data.server.model"] = None
    folder.begin(stored, folder.day())
    as_first_release(folder)
    (folder.root / "train-00001.json").unlink()  # as if it had been stopped
    command(server, "data.batch_size=4")
    assert is_written_by(usual_reply, folder)
    assert folder.settings() == stored
    assert len(server.seen) == 12
    server.models["target"] = target_reply
    command(server, "--force")
    assert is_written_by(target_reply, folder)


@pytest.mark.slow
@pytest.mark.parametrize("is_target", [True, False])
def test_replies_of_the_first_release_are_judged_once_their_server_is_dropped(
    command, serve, target_reply, folder, is_target
):
    server = serve({"alias": target_reply if is_target else usual_reply})
    command(server, "data.server.model=alias")
    stored = {key: value for key, value in folder.settings().items() if key != "data.author"}
    stored["data.server.model"] = "alias"
    folder.begin(stored, folder.day())
    as_first_release(folder)
    command(server, "data.server.model=alias")
    assert folder.settings() == stored
    for _ in range(2):
        command(None)
        assert is_written_by(target_reply, folder)
        assert (folder.settings() == stored) == is_target
        assert (folder.counts("train").written_tokens is None) == is_target


@pytest.mark.slow
def test_logged_calls_do_not_make_the_first_releases_replies_look_foreign(
    command, serve, target_reply, folder, tmp_path
):
    logged = [{"role": "assistant", "content": " ban" * 9}, {"role": "tool", "content": " ban den ?"}]
    records = [{"messages": [{"role": "user", "content": text}, *logged]} for text in tiny.prompts(20, seed=7)]
    source = f"data.sources={tiny.write_jsonl(tmp_path / 'calls.jsonl', records)}"
    server = serve({"alias": target_reply})
    command(server, source)
    as_first_release(folder)
    for still_there in (server, None):
        command(still_there, source)
        assert folder.counts("train").written_tokens is None


@pytest.mark.parametrize("regenerate", [True, False])
def test_written_and_logged_tokens_are_counted_apart(command, folder, tmp_path, target, regenerate):
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    (tmp_path / "template").write_text(tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls))
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    rest = [call, {"role": "tool", "content": " ban den ?"}, {"role": "assistant", "content": " fin gon"}]
    records = [{"messages": [{"role": "user", "content": text}, *rest]} for text in tiny.prompts(20, seed=7)]
    source = tiny.write_jsonl(tmp_path / "calls.jsonl", records)
    settings = [f"data.sources={source}", f"data.regenerate={regenerate}", f"target.chat_template={tmp_path}/template"]
    counts = json.loads(command(None, *settings, "--json").out)
    logged = 8 * len(target.tokenizer.encode('{"x": 1}<|end|>' + ("" if regenerate else " fin gon<|end|>")))
    supervised = sum(len(tokens) for _, tokens in replies(folder))
    assert (counts["logged_tokens"], counts["written_tokens"]) == (logged, supervised - logged)
    assert (supervised > logged) == regenerate
    as_first_release(folder)
    counts = json.loads(command(None, *settings, "--json").out)
    assert (counts["logged_tokens"], counts["written_tokens"], counts["supervised_tokens"]) == (None, None, supervised)


@pytest.mark.slow
def test_stored_data_of_nothing_but_empty_replies_is_asked_for_again(command, serve, target_reply, folder, monkeypatch):
    empty = {"text": "", "token_ids": [0], "finish_reason": "stop"}
    with monkeypatch.context() as first_release:
        first_release.setattr(Dialect, "is_empty", lambda *_: False)
        assert "Nothing is left" in command(serve({"target": target_reply}, fault=lambda _: empty), code=2).err
    as_first_release(folder)
    command(serve({"target": target_reply}))
    assert is_written_by(target_reply, folder)


@pytest.mark.slow
def test_an_empty_reply_that_the_target_gives_too_is_no_refusal(command, serve, target_reply, folder, tmp_path, target):
    """The template writes one prompt's whole reply, so that the target has nothing to add."""
    texts = tiny.prompts(8, seed=3)
    written = {text: target_reply(target.tokenizer.encode(f"<|user|>{text}<|end|>\n<|assistant|>")) for text in texts}
    text, tokens = min(written.items(), key=lambda pair: len(pair[1]))
    ahead = "{% if messages[-1].content == '" + text + "' %}" + target.tokenizer.decode(tokens[:-1]) + "{% endif %}"
    (tmp_path / "template").write_text(tiny.TEMPLATE + ahead)
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [{"prompt": text} for text in texts])
    settings = [f"data.sources={source}", "data.validation_samples=0", "data.held_out_samples=0"]
    command(serve({"target": target_reply}), *settings, f"target.chat_template={tmp_path}/template")
    assert folder.counts("train").skipped == {"reply of one token": 1}


def test_an_adapter_is_tried_before_the_model_that_it_adapts():
    base = ListedModel("org/base")
    adapter = ListedModel("support", "/srv/tuned", is_adapter=True)
    other_adapter = ListedModel("sales", "/srv/x", is_adapter=True)
    listed = [ListedModel("org/other"), base, other_adapter, adapter]
    adapted = TargetSettings(model="org/base", adapter="me/tuned")
    assert served_model._models_named_like(adapted, listed) == [adapter, other_adapter, base]
    assert served_model._models_named_like(TargetSettings(model="org/base"), listed) == [base]
