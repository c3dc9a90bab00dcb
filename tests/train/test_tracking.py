"""Against the real W&B client, offline."""

import json
import struct

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.errors import InputError
from support.runs import dying_at, metrics, python

BLOCK, HEADER = 32768, 7


def records(folder):
    """The records of an offline run, which are stored as a LevelDB log."""
    data, position, pending = next(folder.glob("*.wandb")).read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := -position % BLOCK) < HEADER:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pending)
            pending = b""


def of_kind(found, kind):
    return [getattr(record, kind) for record in found if record.WhichOneof("record_type") == kind]


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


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


def test_a_resumed_run_continues_the_same_run_and_logs_everything(recipe, tmp_path, no_login):
    tracked = recipe("tracking.wandb=offline", "tracking.upload_drafter=true", "tracking.project=mine")
    with dying_at(6):
        run(tracked)
    result = run(tracked)
    halves = sorted((list(records(path)) for path in (tmp_path / "run/wandb").glob("offline-run-*")), key=len)
    runs = [of_kind(half, "run")[0] for half in halves]
    assert [(one.run_id, one.project) for one in runs] == [(result.drafter.record.training.id, "mine")] * 2

    first, second = ([values(row.item) for row in of_kind(half, "history")] for half in halves)
    assert [row["step"] for row in first] == [1, 2, 3, 4, 5]
    lines = metrics(tmp_path / "run")[3:]
    assert [{key: row[key] for key in line} for row, line in zip(second, lines, strict=False)] == lines
    assert {"loss", "loss/depth_3", "validation/depth_3", "tokens_per_second"} <= set(lines[-1])
    assert lines[-1]["mfu"] > 0 and lines[-1]["flops_per_second"] > 1e4 * lines[-1]["tokens_per_second"]
    assert second[-1]["eval/acceptance_length"] == result.evaluation.acceptance_length
    assert of_kind(halves[1], "metric")[-1].step_metric == "step"

    config = {key: value for record in of_kind(halves[1], "config") for key, value in values(record.update).items()}
    assert config == load_recipe(tmp_path / "run/recipe.yaml").model_dump()
    (speeds,) = (tmp_path / "run/wandb").rglob("speedup*.table.json")
    first_row = ["one H100 (an estimate)", 1, 1, result.evaluation.speedup.by_load[0].per_token[0]]
    assert json.loads(speeds.read_text())["data"][0][:4] == first_row
    (table,) = (tmp_path / "run/wandb").rglob("by_task*.table.json")
    assert json.loads(table.read_text())["data"][0][:2] == ["overall", result.evaluation.acceptance_length]
    (model,) = (artifact for artifact in of_kind(halves[1], "artifact") if artifact.type == "model")
    assert {entry.path for entry in model.manifest.contents} == {"config.json", "model.safetensors"}


def test_the_drafter_is_uploaded_only_on_request(recipe, tmp_path, no_login):
    run(recipe("tracking.wandb=offline"))
    (folder,) = (tmp_path / "run/wandb").glob("offline-run-*")
    assert {artifact.type for artifact in of_kind(records(folder), "artifact")} == {"run_table"}
    run(recipe("tracking.wandb=offline", "tracking.upload_drafter=true"))  # asked for when all is finished
    found = [record for path in (tmp_path / "run/wandb").glob("offline-run-*") for record in records(path)]
    assert {artifact.type for artifact in of_kind(found, "artifact")} == {"run_table", "model"}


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


def test_with_no_login_it_neither_prompts_nor_connects_and_still_writes_metrics(recipe_file, tmp_path, no_login):
    done = python("-c", WATCHED, "run", recipe_file, "tracking.wandb=auto", f"output={tmp_path / 'run'}")
    assert done.returncode == 0 and "FORBIDDEN" not in done.stderr, done.stderr
    assert metrics(tmp_path / "run")[0]["loss"] > 0
    assert not (tmp_path / "run/wandb").exists()


def test_online_without_a_login_is_refused_before_any_work(recipe, tmp_path, no_login):
    with pytest.raises(InputError, match="wandb login"):
        run(recipe("tracking.wandb=online"))
    assert not (tmp_path / "run").exists()
