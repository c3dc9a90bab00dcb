"""No trained drafter and no file of the user's is deleted or overwritten, whatever a command replaces."""

import re
import shutil

import pytest

from drafthead.cli.evaluate import EvalJob
from drafthead.data.shards import Shard
from support import tiny
from support.mock_server import MockServer
from support.runs import contents, dying_at

QUICK = ["data.max_samples=8", "data.batch_size=3", "train.max_steps=4", "eval.limit=3", "eval.trees=[]"]
FOREIGN = {
    "report.html": ["<!doctype html>\n<title>My report</title>", "\x89PNG"],
    "eval.json": ['{"accuracy": 0.9}', '{"format_version": 1, "accuracy": 0.9}', "[1, 2]", "notes"],
    "replies.json": ['{"replies": ["Yes"]}'],
    "bench.json": ['{"workload": 1, "loads": 2}'],
    "baseline.json": ['{"latency": 3}'],
    "candidate.json": ['{"format_version": 1, "name": "mine"}'],
}


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(cli, recipe_file, run):
    return lambda name, *rest: cli(name, recipe_file, f"output={run}", *QUICK, *rest)


def put(run, *names):
    """Write files of the user's, each with contents of its own, and return those."""
    texts = {f"the user's {name}".encode(): run / name for name in names}
    for text, path in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return set(texts)


def held(run):
    return set(contents(run).values())


@pytest.mark.slow
def test_every_drafter_and_every_file_of_the_user_outlives_any_number_of_forced_runs(command, run):
    assert command("train").code == 0
    precious = put(run, "replaced/notes.txt", "replaced/mine/model.bin", "replaced/eval/mine", "data/notes.txt")
    for number, change in enumerate(["train.seed=1", "data.seed=1", "train.seed=2"]):
        folders = ["drafter", "checkpoints", "eval", "export/vllm", "replaced", "replaced/drafter"]
        precious |= put(run, *(f"{folder}/notes-{number}" for folder in folders))
        last = (run / "drafter/model.safetensors").read_bytes()
        precious.add(last)
        assert command("train", change, "--force").code == 0
        assert precious <= held(run)
        assert (run / "replaced/drafter/model.safetensors").read_bytes() == last
    assert (run / "replaced/notes.txt").exists()
    assert (run / "data/notes.txt").exists()


@pytest.mark.slow
def test_an_unfinished_training_displaces_no_checkpoint_and_no_drafter(command, run):
    command("train")
    first = (run / "drafter/model.safetensors").read_bytes()
    precious = set()
    for seed in (1, 2, 3):
        precious |= held(run / "checkpoints")
        with dying_at(4):
            command("train", f"train.seed={seed}", "--force")
    assert precious <= held(run / "replaced")
    assert (run / "replaced/drafter/model.safetensors").read_bytes() == first


@pytest.mark.slow
@pytest.mark.parametrize("regenerate", ["true", "false"])
def test_the_users_files_outlive_data_that_is_set_aside_and_brought_back(command, run, tmp_path, regenerate):
    source = tiny.write_jsonl(tmp_path / "answered.jsonl", tiny.answered_prompts(20, seed=4))
    settings = [f"data.sources=[{source}]", f"data.regenerate={regenerate}"]
    command("data", *settings)
    precious = put(run, "data/prompts.jsonl", "data/notes.txt", "recipe.yaml")
    assert command("data", *settings, "data.seed=1").code == 0
    assert precious <= held(run)
    (aside,) = run.glob("replaced/data-*")
    precious |= put(run, f"replaced/{aside.name}/notes.txt")
    assert command("data", *settings).code == 0
    assert precious <= held(run)


@pytest.mark.parametrize(
    ("name", "text"), [(name, text) for name in ("report.html", "eval.json", "replies.json") for text in FOREIGN[name]]
)
def test_eval_refuses_a_folder_with_someone_elses_file_before_any_work(cli, whole_run, run, monkeypatch, name, text):
    drafter = whole_run("drafter.method=eagle3")
    run.mkdir()
    (run / name).write_text(text)
    monkeypatch.setattr(EvalJob, "run", lambda *_: pytest.fail("It began to evaluate."))
    result = cli("eval", drafter, "--output", run)
    assert result.code == 2
    assert f"{name} was not written by drafthead" in result.err
    assert contents(run) == {run / name: text.encode()}


@pytest.mark.parametrize("name", ["report.html", "bench.json", "baseline.json", "candidate.json"])
def test_bench_refuses_a_folder_with_someone_elses_file_before_any_request(cli, run, name):
    run.mkdir()
    (run / name).write_text(FOREIGN[name][0])
    with MockServer() as server:
        sides = ["--baseline", server.url, "--candidate", server.url]
        result = cli("bench", *sides, "--limit=2", "--concurrency=1", "--output", run)
    assert result.code == 2
    assert f"{name} was not written by drafthead" in result.err
    assert not server.seen
    assert contents(run) == {run / name: FOREIGN[name][0].encode()}


def test_bench_replaces_its_own_files(cli, run, tmp_path):
    (tmp_path / "loose.yaml").write_text("tpot_p50: 999999%")  # or it would take more repeats to be sure
    with MockServer() as server:
        arguments = ["--baseline", server.url, "--candidate", server.url, "--limit=2", "--concurrency=1", "--repeats=3"]
        arguments += ["--guardrails", tmp_path / "loose.yaml"]
        cli("bench", *arguments, "--output", run)
        first = contents(run)
        assert cli("bench", *arguments, "--output", run).code != 2
    assert len(first) == 4
    assert contents(run)[run / "baseline.json"] != first[run / "baseline.json"]


@pytest.mark.slow
def test_a_run_replaces_its_own_report_even_if_cut_short_but_not_the_users(command, run):
    command("run", "export.engines=[]")
    for path, whole in contents(run / "eval").items():
        path.write_bytes(whole[: len(whole) // 2])
    assert command("run", "export.engines=[]").code == 0
    mine = put(run, "eval/report.html")
    result = command("run", "export.engines=[]", "eval.max_new_tokens=10")
    assert result.code == 2
    assert "report.html was not written by drafthead" in result.err
    assert mine <= held(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rewritten"),
    [
        ("data/train-00001.safetensors", ["train-00001"]),
        ("data/train-00001.json", ["train-00001"]),
        ("checkpoints/step-00000004/optimizer.safetensors", []),
        ("checkpoints/training.json", []),
        ("drafter/model.safetensors", []),
        ("drafter/config.json", []),
    ],
)
def test_the_cure_for_a_damaged_file_works_and_costs_only_its_share(command, run, monkeypatch, name, rewritten):
    command("train")
    weights = (run / "drafter/model.safetensors").read_bytes()
    if name.startswith("checkpoints"):
        shutil.rmtree(run / "drafter")
    (run / name).write_bytes(b"\xff" + (run / name).read_bytes()[:40])
    refusal = command("train")
    assert refusal.code == 2
    assert f"{run / name} is damaged" in refusal.err

    if moved := re.search(r"move (\S+) out of the run", refusal.err):
        shutil.move(moved[1], run.with_name("moved"))
    else:
        deleted = re.search(r"delete (this file|\S+\.json)", refusal.err)[1]
        (run / name if deleted == "this file" else run / deleted).unlink()
    written = []
    write = Shard.write

    def observed_write(shard, dialogues):
        written.append(shard.stem.name)
        write(shard, dialogues)

    monkeypatch.setattr(Shard, "write", observed_write)
    assert command("train", *re.findall("--force", refusal.err)).code == 0
    assert written == rewritten
    assert (run / "drafter/model.safetensors").read_bytes() == weights


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda path: path.write_text('{"format_ver'), lambda path: path.unlink()])
def test_the_cure_for_a_damaged_or_missing_manifest_costs_no_reply(command, run, monkeypatch, damage):
    command("data")
    damage(run / "data/manifest.json")
    result = command("data")
    assert result.code == 2
    assert "delete" not in result.err
    shutil.copy(re.search(r"Copy (\S+)", result.err)[1], run / "data/manifest.json")
    monkeypatch.setattr(Shard, "write", lambda *_: pytest.fail("It wrote a shard again."))
    assert command("data").code == 0


@pytest.mark.slow
def test_the_users_files_outlive_a_drafter_that_is_saved_again(command, run, target_folder, tmp_path):
    command("train")
    mine = put(run, "drafter/README.md", "drafter/.git/HEAD")
    moved = shutil.copytree(target_folder, tmp_path / "moved")
    assert command("train", f"target.model={moved}").code == 0
    assert str(moved) in (run / "drafter/config.json").read_text()
    assert mine <= held(run / "drafter")


@pytest.mark.slow
def test_the_users_files_outlive_the_pruning_of_checkpoints(command, run):
    settings = ["train.save_every=1", "data.validation_samples=0"]  # so that the latest is always the best
    with dying_at(2):
        command("train", *settings)
    mine = put(run, "checkpoints/step-00000001/notes.txt", "checkpoints/.step-notes")
    assert command("train", *settings).code == 0
    assert not (run / "checkpoints/step-00000002").exists()
    assert mine <= held(run / "checkpoints")
