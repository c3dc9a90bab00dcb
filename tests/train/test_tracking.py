"""What reaches Weights & Biases, read from what its real client writes offline or sends to a mock."""

import getpass
import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import wandb

from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.files import write_versioned
from drafthead.train import job, wandb_run
from drafthead.train.job import train
from drafthead.train.shareable import task_labels
from drafthead.train.tracking import Tracking
from drafthead.train.warm_start import plan_run
from support import tiny
from support.runs import VARIANTS, Killed, dying_at, metrics, python
from support.wandb_records import history, of_kind, offline_runs, records


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_run_and_logs_everything(recipe, tmp_path, no_login):
    tracked = recipe("tracking.wandb=offline", "tracking.upload_drafter=true", "tracking.project=mine")
    with dying_at(6):
        run(tracked)
    result = run(tracked)
    first, second = offline_runs(tmp_path / "run")
    for attempt in (first, second):
        assert (attempt.start.run_id, attempt.start.project) == (result.drafter.training.id, "mine")
        assert (attempt.start.display_name, attempt.start.job_type, attempt.start.resume) == ("run", "train", True)

    data_row, *step_rows = first.rows
    assert (data_row["data/samples"], data_row["data/validation_documents"], data_row["data/skipped"]) == (24, 6, 0)
    assert data_row["data/supervised_tokens"] == result.drafter.training.supervised_tokens
    assert [row["step"] for row in step_rows] == [1, 2, 3, 4, 5]
    lines = metrics(tmp_path / "run")[3:]
    assert [{key: row[key] for key in line} for row, line in zip(second.rows[1:], lines, strict=False)] == lines
    assert {"loss", "loss/depth_3", "accuracy/depth_3", "validation/depth_3", "validation/loss"} <= set(lines[-1])
    assert lines[-1]["mfu"] > 0
    assert lines[-1]["flops_per_second"] > 1e4 * lines[-1]["tokens_per_second"]
    assert second.x_keys == dict.fromkeys(lines[-1].keys() - {"step"}, "step")

    config = second.config
    saved = load_recipe(tmp_path / "run/recipe.yaml").with_method_defaults().model_dump(exclude_none=True)
    assert config["drafter"] == saved["drafter"] | {"taps": list(result.drafter.network.config.taps)}
    assert config["generation"] == saved["generation"]
    assert config["train"] == saved["train"] | {"micro_batch_tokens": 1024}
    assert {"optimizer", "learning_rate", "loss", "unroll_depth", "batch_tokens"} <= config["train"].keys()
    assert (config["data"]["held_out_samples"], config["drafter"]["depth"]) == (2, 3)
    assert "null" not in json.dumps(config)

    figures = second.summary
    evaluation = result.evaluation
    speed = evaluation.speedup
    ((task, of_task),) = evaluation.by_task.items()
    assert figures["validation/best_acceptance_length"] == result.drafter.training.validation_acceptance_length
    assert figures["eval/acceptance_length"] == evaluation.acceptance_length
    assert figures[f"eval/task/{task_labels([task])[task]}"] == of_task.acceptance_length
    assert [figures[f"eval/depth_{depth}"] for depth in (1, 2, 3)] == evaluation.per_depth
    assert (figures["eval/per_token_low"], figures["eval/per_token_high"]) == speed.served.per_token_range
    assert (figures["eval/end_to_end"], figures["eval/best_depth"]) == (speed.served.end_to_end, speed.best_depth)
    assert figures["eval/trained_on_prompts"] == 0
    assert figures["eval/looping_replies"] == evaluation.looping_replies
    (speeds,) = (tmp_path / "run/wandb").rglob("speedup*.table.json")
    first_row = ["one H100 (an estimate)", 1, 1, result.evaluation.speedup.by_load[0].per_token[0]]
    assert json.loads(speeds.read_text())["data"][0][:4] == first_row
    (table,) = (tmp_path / "run/wandb").rglob("by_task*.table.json")
    assert json.loads(table.read_text())["data"][0][:2] == ["overall", result.evaluation.acceptance_length]
    (model,) = second.artifacts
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
        monkeypatch.setattr(wandb_run, "NEUTRAL_FOLDER", neutral)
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
            f"data.folder={home / 'replies'}",
            f"eval.prompts={tiny.write_jsonl(home / 'asked.jsonl', prompts)}",
            "generation.template_args={customer: planted, notes: [planted], enable_thinking: false}",
        )
    )
    sent, drafter = synced(home / "run")
    for private in ("planted", str(tmp_path.parent), sys.prefix):
        assert private.encode() not in sent, sent[sent.index(private.encode()) - 80 :][:200]
    assert b"my-model" in sent
    assert b"eval/task/task 3" in sent
    assert b"enable_thinking" in sent
    (table,) = (home / "run/wandb").rglob("by_task*.table.json")
    labels = [row[0] for row in json.loads(table.read_text())["data"]]
    assert sorted(labels) == ["billing", "overall", "task 1", "task 2", "task 3"]
    assert opened(drafter, tmp_path / "downloaded").fingerprint == open_drafter(home / "run").fingerprint


@pytest.mark.slow
def test_a_joint_adapter_is_uploaded_and_the_users_own_is_not(recipe, target_folder, tmp_path, default_staging, cli):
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

    for name, folders in [("run", {"adapter"}), ("tuned", set())]:  # and the merged target goes with neither
        export = [tmp_path / name, "--engine=vllm", f"--output={tmp_path / name / 'served'}", "--push-to-wandb"]
        assert "once you have run `wandb sync`" in cli("export", *export).out
        (artifact,) = offline_runs(tmp_path / name)[-1].artifacts
        uploaded = {entry.path.partition("/")[0] for entry in artifact.manifest.contents}
        assert {"drafthead.json", "config.json"} <= uploaded
        assert uploaded & {"adapter", "target"} == folders
        assert (tmp_path / name / "served/target").is_dir()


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


SHORT = ["tracking.wandb=auto", "train.max_steps=2", "data.max_samples=8"]


@pytest.fixture
def offline(no_login, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")


def die(*_):
    raise Killed


@pytest.mark.slow
def test_one_wandb_run_holds_a_killed_data_stage_the_training_and_its_continuation(
    recipe, tmp_path, offline, wandb_server, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(job, "prepare_data", die)
        train(plan_run(recipe(*SHORT)))
    first = train(plan_run(recipe(*SHORT)))
    train(plan_run(recipe(*SHORT)))  # it has nothing to add
    train(plan_run(recipe(*SHORT, "train.max_steps=4")))
    other = train(plan_run(recipe(*SHORT, "train.seed=1")), force=True)

    attempts = offline_runs(tmp_path / "run")
    assert [attempt.start.run_id for attempt in attempts] == [first.training.id] * 3 + [other.training.id]
    assert other.training.id != first.training.id
    assert [attempt.exit_codes for attempt in attempts] == [[1], [0], [0], [0]]
    assert attempts[0].config["train"]["max_steps"] == 2
    assert wandb_server.received == []

    done = python("-m", "wandb", "sync", *(attempt.folder for attempt in reversed(attempts[:3])))
    assert done.returncode == 0, done.stderr
    (joined,) = wandb_server.runs.values()
    assert [row["step"] for row in joined.history if "loss" in row] == [1, 2, 3, 4]
    assert [row["_step"] for row in joined.history] == list(range(6))  # unless it resumes, each attempt counts from 0
    assert joined.config["train"]["max_steps"] == 4


@pytest.mark.slow
def test_wandbs_variables_are_obeyed_and_the_run_is_found_again_without_them(recipe, tmp_path, offline, monkeypatch):
    variables = {"RUN_ID": "mine", "NAME": "My run", "RUN_GROUP": "tries", "TAGS": "a,b", "PROJECT": "lab"}
    variables |= {"DIR": str(tmp_path / "logs"), "JOB_TYPE": "trial", "RESUME": "never"}
    with monkeypatch.context() as patch, dying_at(2):
        for name, value in variables.items():
            patch.setenv(f"WANDB_{name}", value)
        train(plan_run(recipe(*SHORT)))
    (first,) = (attempt.start for attempt in offline_runs(tmp_path / "logs"))
    assert (first.run_id, first.project, first.display_name) == ("mine", "lab", "My run")
    assert (first.run_group, first.job_type, list(first.tags), first.resume) == ("tries", "trial", ["a", "b"], False)

    wandb.teardown()
    train(plan_run(recipe(*SHORT)))
    (second,) = (attempt.start for attempt in offline_runs(tmp_path / "run"))
    assert (second.run_id, second.project, second.display_name, second.resume) == ("mine", "lab", "", True)


@pytest.mark.slow
def test_the_callers_run_is_used_and_left_open(recipe, tmp_path, no_login):
    with wandb.init(mode="offline", config={"train": "theirs"}) as theirs:
        result = run(recipe(*SHORT, "eval.limit=2", "export.engines=[]"))
        assert wandb.run is theirs
        theirs.log({"afterwards": 1})
    assert offline_runs(tmp_path / "run") == []
    (logged,) = offline_runs(tmp_path)
    assert logged.summary["afterwards"] == 1
    assert logged.summary["eval/acceptance_length"] == result.evaluation.acceptance_length
    assert logged.config["train"] == "theirs"
    assert logged.config["drafthead"]["train"]["max_steps"] == 2
    assert logged.x_keys["loss"] == "step"
    assert logged.x_keys.keys().isdisjoint({"*", "afterwards"})


@pytest.mark.slow
def test_an_offline_recipe_sends_nothing_through_the_callers_online_run(recipe, tmp_path, wandb_server):
    (tmp_path / "run").mkdir()
    with wandb.init(id="theirs"), Tracking(recipe("tracking.wandb=offline")) as tracking:
        tracking.begin_training("ours", 0)
        tracking.log({"step": 1, "loss": 3.0})
    assert {name: logged.history for name, logged in wandb_server.runs.items()} == {"theirs": []}
    assert offline_runs(tmp_path / "run")[0].summary["loss"] == 3.0


def test_an_id_that_was_kept_for_a_training_is_taken_once_even_if_wandb_is_off_by_then(recipe, tmp_path):
    (tmp_path / "run/wandb").mkdir(parents=True)
    write_versioned(tmp_path / "run/wandb/drafthead.json", {"training": "kept", "has_begun": False})
    ids = []
    for _ in range(2):
        tracking = Tracking(recipe())
        tracking.start(None, training_id=None)
        tracking.begin_training(tracking.training_id, 0)
        ids.append(tracking.training_id)
    assert ids[0] == "kept"
    assert ids[1] != "kept"


def test_a_run_that_wandb_refuses_is_explained(recipe, tmp_path, wandb_server):
    wandb_server.is_read_only = True
    (tmp_path / "run").mkdir()
    with pytest.raises(InputError, match="did not start: permission denied"):
        Tracking(recipe("tracking.wandb=auto")).begin_training("ours", 0)
