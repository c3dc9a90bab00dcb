"""A whole run whose replies come from a server."""

import json
import re
from collections import Counter

import pytest

from drafthead.data.shards import DataFolder
from drafthead.models.target import manager
from support import tiny
from support.forked import forked
from support.mock_writer import MockWriter, shorten_retry_pauses, usual_reply
from support.runs import contents

SECRETS = {
    "DRAFTHEAD_SERVER_API_KEY": "sk-server-secret",
    "OPENAI_API_KEY": "sk-openai-secret",
    "HF_TOKEN": "hf_hubsecret",
    "WANDB_API_KEY": "5ec" * 13 + "0",
}


def serving(**options):
    return MockWriter(tiny.tokenizer(), models={"target": None}, **options)


@pytest.mark.slow
def test_a_server_that_goes_down_costs_no_reply_and_doubles_none(cli, recipe_file, tmp_path, monkeypatch):
    shorten_retry_pauses(monkeypatch)
    arguments = ["data", recipe_file, f"output={tmp_path}", "data.batch_size=5", "data.server.retries=1", "--json"]
    with serving(fault=lambda request: 503 if request.number >= 13 else None) as down:
        first = cli(*arguments, f"data.server.url={down.url}", "data.server.concurrency=1")
    assert first.code == 2
    assert "run again" in first.err
    with serving(fault=lambda request: None if request.earlier else 429) as flaky:
        assert json.loads(cli(*arguments, f"data.server.url={flaky.url}").out)["samples"] == 24
    answered = [*down.seen[:13], *(request for request in flaky.seen if request.earlier)]
    documents = [document for shard in DataFolder(tmp_path / "data").shards("train") for document in shard.documents()]
    expected = Counter((*request.prompt, *usual_reply(request.prompt)) for request in answered)
    assert Counter(tuple(document.tokens.tolist()) for document in documents) == expected


@pytest.mark.slow
def test_no_key_reaches_a_file_the_terminal_or_wandb(recipe_file, tmp_path):
    with serving(fault=lambda request: 400 if request.prompt[1] % 9 == 0 else None) as server:
        overrides = [f"output={tmp_path}", f"data.server={server.url}", "tracking.wandb=offline", "data.max_unusable=1"]
        done = forked("-m", "drafthead", "run", recipe_file, *overrides, **SECRETS)
    assert done.returncode == 0, done.stderr
    assert server.seen[0].headers["Authorization"] == "Bearer sk-server-secret", done.stderr
    written = contents(tmp_path) | {"terminal": (done.stdout + done.stderr).encode()}
    assert list(tmp_path.glob("wandb/*/*.wandb"))
    assert (tmp_path / "export/vllm/README.md") in written
    assert not [path for path, content in written.items() if re.search("|".join(SECRETS.values()).encode(), content)]


@pytest.mark.slow
def test_refused_prompts_are_counted_and_asked_again_once_they_stop_the_run(cli, recipe_file, tmp_path):
    source = tiny.write_jsonl(tmp_path / "s.jsonl", [{"turns": [text, " ban ?"]} for text in tiny.prompts(40, seed=5)])
    arguments = ["data", recipe_file, f"output={tmp_path / 'run'}", f"data.sources={source}", "--json"]

    def refused(request):
        return len(request.prompt) == 9

    with serving(fault=lambda request: (400, "Not today") if refused(request) else None) as moody:
        stopped = cli(*arguments, f"data.server={moody.url}")
    assert stopped.code == 2
    assert "refused by the server" in stopped.err
    assert "Not today" in stopped.err
    with serving() as fixed:
        counts = json.loads(cli(*arguments, f"data.server={fixed.url}").out)
    assert (counts["samples"], counts["skipped"]) == (24, {})
    assert len(fixed.seen) == 2 * len({tuple(request.prompt) for request in moody.seen if refused(request)})


def test_a_server_that_cannot_be_used_is_named_before_the_target_loads(cli, recipe_file, tmp_path, monkeypatch):
    shorten_retry_pauses(monkeypatch)
    monkeypatch.setattr(manager, "load_target", None)
    with serving(status=401) as closed:
        assert "denies access" in cli("data", recipe_file, f"output={tmp_path}", f"data.server={closed.url}").err
