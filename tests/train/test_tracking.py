"""What reaches Weights & Biases, read from what its real client writes offline."""

import getpass
import json
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.train import tracking
from drafthead.train.job import train
from drafthead.train.warm_start import plan_run
from support import tiny
from support.runs import VARIANTS, dying_at, metrics, python

BLOCK_BYTES = 32768
HEADER_BYTES = 7
RECORD_ENDS = (1, 4)  # the kinds of piece that are a whole record, or its last piece


def records(folder):
    """Yield the records of an offline run, which are stored as a LevelDB log."""
    data = next(folder.glob("*.wandb")).read_bytes()
    position = HEADER_BYTES
    pieces = b""
    while position + HEADER_BYTES <= len(data):
        left_in_block = -position % BLOCK_BYTES
        if left_in_block < HEADER_BYTES:
            position += left_in_block
        _, length, kind = struct.unpack_from("<IHB", data, position)
        start = position + HEADER_BYTES
        position = start + length
        pieces += data[start:position]
        if kind in RECORD_ENDS:
            yield Record.FromString(pieces)
            pieces = b""


def of_kind(run_records, kind):
    return [getattr(record, kind) for record in run_records if record.WhichOneof("record_type") == kind]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run_records):
    return [values(row.item) for row in of_kind(run_records, "history")]


@pytest.fixture
def no_login(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")  # a mistake here must not leave the machine
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_run_and_logs_everything(recipe, tmp_path, no_login):
    tracked = recipe("tracking.wandb=offline", "tracking.upload_drafter=true", "tracking.project=mine")
    with dying_at(6):
        run(tracked)
    result = run(tracked)
    halves = sorted((list(records(path)) for path in (tmp_path / "run/wandb").glob("offline-run-*")), key=len)
    runs = [of_kind(half, "run")[0] for half in halves]
    assert [(attempt.run_id, attempt.project) for attempt in runs] == [(result.drafter.record.training.id, "mine")] * 2

    first, second = map(history, halves)
    assert [row["step"] for row in first] == [1, 2, 3, 4, 5]
    lines = metrics(tmp_path / "run")[3:]
    assert [{key: row[key] for key in line} for row, line in zip(second, lines, strict=False)] == lines
    assert {"loss", "loss/depth_3", "validation/depth_3", "tokens_per_second"} <= set(lines[-1])
    assert lines[-1]["mfu"] > 0
    assert lines[-1]["flops_per_second"] > 1e4 * lines[-1]["tokens_per_second"]
    assert second[-1]["eval/acceptance_length"] == result.evaluation.acceptance_length
    assert of_kind(halves[1], "metric")[-1].step_metric == "step"

    config = {}
    for record in of_kind(halves[1], "config"):
        config |= values(record.update)
    saved = load_recipe(tmp_path / "run/recipe.yaml").with_method_defaults().model_dump()
    assert all(config[section] == saved[section] for section in ("drafter", "train", "generation"))
    resolved = [config["train"][key] for key in ("optimizer", "learning_rate", "loss", "unroll_depth", "batch_tokens")]
    assert None not in [*resolved, config["data"]["max_length"], config["drafter"]["depth"]]
    speed = result.evaluation.speedup
    assert (second[-1]["eval/per_token_low"], second[-1]["eval/per_token_high"]) == speed.served.per_token_range
    assert second[-1]["eval/trained_on_prompts"] == 0
    assert second[-1]["eval/looping_replies"] == result.evaluation.looping_replies
    (speeds,) = (tmp_path / "run/wandb").rglob("speedup*.table.json")
    first_row = ["one H100 (an estimate)", 1, 1, result.evaluation.speedup.by_load[0].per_token[0]]
    assert json.loads(speeds.read_text())["data"][0][:4] == first_row
    (table,) = (tmp_path / "run/wandb").rglob("by_task*.table.json")
    assert json.loads(table.read_text())["data"][0][:2] == ["overall", result.evaluation.acceptance_length]
    (model,) = (artifact for artifact in of_kind(halves[1], "artifact") if artifact.type == "model")
    assert {entry.path for entry in model.manifest.contents} == {"config.json", "model.safetensors"}


@pytest.mark.slow
def test_the_drafter_is_uploaded_only_on_request(recipe, tmp_path, no_login):
    run(recipe("tracking.wandb=offline"))
    (folder,) = (tmp_path / "run/wandb").glob("offline-run-*")
    logged = list(records(folder))
    assert not of_kind(logged, "artifact")  # whose files would lie outside the folder
    rows = history(logged)
    (table,) = (row["eval/by_task.path"] for row in rows if "eval/by_task.path" in row)
    assert (folder / "files" / table).is_file()
    assert not (folder / "files" / table).is_symlink()
    assert table in [file.path for record in of_kind(logged, "files") for file in record.files]
    run(recipe("tracking.wandb=offline", "tracking.upload_drafter=true"))  # asked for when all is finished
    logged = [record for path in (tmp_path / "run/wandb").glob("offline-run-*") for record in records(path)]
    assert {artifact.type for artifact in of_kind(logged, "artifact")} == {"model"}


@pytest.fixture
def default_staging(no_login, tmp_path, monkeypatch):
    """Leave it to drafthead where artifacts wait for their upload, and clear that place afterwards."""
    monkeypatch.delenv("WANDB_DATA_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "planted-user"))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as neutral:
        monkeypatch.setattr(tracking, "NEUTRAL_FOLDER", neutral)
        yield


def synced(run_folder):
    """Return all that `wandb sync` would send, as bytes, and the drafter's files by their names in its artifact."""
    sent = []
    drafter = {}
    for folder in run_folder.glob("wandb/offline-run-*"):
        sent += [path.read_bytes() for path in (folder / "files").rglob("*") if path.is_file()]
        for record in records(folder):
            for entry in record.artifact.manifest.contents:
                content = Path(entry.local_path).read_bytes()
                sent.append(content)
                if record.artifact.type == "model":
                    drafter[entry.path] = content
            sent.append(record.SerializeToString())
    return b"\n".join(sent), drafter


def opened(files, folder):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return open_drafter(folder)


@pytest.mark.slow
def test_nothing_of_the_user_or_the_machine_reaches_wandb(
    recipe, target_folder, tmp_path, default_staging, monkeypatch
):
    home = tmp_path / "planted-home"
    model = shutil.copytree(target_folder, home / "my-model")
    (home / "chat.jinja").write_text("{# planted template #}" + tiny.TEMPLATE)
    script = home / "planted_script.py"
    script.write_text("planted = 'code'")
    author = ["-c", "user.name=planted", "-c", "user.email=planted@example.com"]
    for git in ("init", "remote add origin ssh://planted.example/repo", "commit --allow-empty -m planted"):
        subprocess.run(["git", *author, *git.split()], cwd=home, check=True, capture_output=True)
    monkeypatch.chdir(home)
    monkeypatch.setattr(sys, "argv", [str(script), "--planted-argument"])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "planted-host")
    monkeypatch.setattr(getpass, "getuser", lambda: "planted-user")
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    tasks = ["billing"] * 3 + ["planted@example.com"] * 3 + ["Why was my planted card declined"] * 3 + ["planted"]
    prompts = [{"prompt": text, "task": task} for text, task in zip(tiny.prompts(10, seed=9), tasks, strict=True)]
    run(
        recipe(
            *("tracking.wandb=offline", "tracking.upload_drafter=true", "train.max_steps=2", "export.engines=[]"),
            *(f"target.model={model}", f"target.chat_template={home / 'chat.jinja'}", f"output={home / 'run'}"),
            f"eval.prompts={tiny.write_jsonl(home / 'asked.jsonl', prompts)}",
            "generation.template_args={customer: planted, notes: [planted], enable_thinking: false}",
        )
    )
    sent, drafter = synced(home / "run")
    for private in ("planted", str(tmp_path.parent), sys.prefix):
        assert private.encode() not in sent, sent[sent.index(private.encode()) - 80 :][:200]
    assert b"my-model" in sent
    assert b"enable_thinking" in sent
    (table,) = (home / "run/wandb").rglob("by_task*.table.json")
    labels = [row[0] for row in json.loads(table.read_text())["data"]]
    assert sorted(labels) == ["billing", "overall", "task 1", "task 2", "task 3"]
    assert opened(drafter, tmp_path / "downloaded").fingerprint == open_drafter(home / "run").fingerprint


@pytest.mark.slow
def test_a_joint_adapter_is_uploaded_and_the_users_own_is_not(recipe, target_folder, tmp_path, default_staging):
    tracked = ["tracking.wandb=offline", "tracking.upload_drafter=true", "train.max_steps=2", "data.max_samples=8"]
    joint = train(plan_run(recipe(*tracked, *VARIANTS["joint"])))
    sent, files = synced(tmp_path / "run")
    assert opened(files, tmp_path / "joint").adapter.fingerprint == joint.adapter.fingerprint
    assert str(target_folder.parent).encode() not in sent

    with_user_adapter = recipe(
        *tracked, f"target.adapter={tmp_path / 'run/drafter/adapter'}", f"output={tmp_path / 'tuned'}"
    )
    tuned = train(plan_run(with_user_adapter))
    sent, files = synced(tmp_path / "tuned")
    assert tuned.adapter
    assert files.keys() == {"config.json", "model.safetensors"}
    assert opened(files, tmp_path / "alone").fingerprint == tuned.fingerprint
    assert str(tmp_path).encode() not in sent


WATCHED = """
import sys
from drafthead.cli.main import main

def refuse(event, arguments):
    starts_wandb = event == "subprocess.Popen" and "wandb" in str(arguments[:2])
    if starts_wandb or event in ("socket.connect", "socket.getaddrinfo", "builtins.input"):
        print("FORBIDDEN", event, file=sys.stderr)
        raise SystemExit(9)

sys.addaudithook(refuse)
main()
"""


@pytest.mark.slow
def test_with_no_login_it_neither_prompts_nor_connects_and_still_writes_metrics(recipe_file, tmp_path, no_login):
    result = python("-c", WATCHED, "run", recipe_file, "tracking.wandb=auto", f"output={tmp_path / 'run'}")
    assert result.returncode == 0, result.stderr
    assert "FORBIDDEN" not in result.stderr, result.stderr
    assert metrics(tmp_path / "run")[0]["loss"] > 0
    assert not (tmp_path / "run/wandb").exists()


def test_online_without_a_login_is_refused_before_any_work(recipe, tmp_path, no_login):
    with pytest.raises(InputError, match="wandb login"):
        run(recipe("tracking.wandb=online"))
    assert not (tmp_path / "run").exists()
