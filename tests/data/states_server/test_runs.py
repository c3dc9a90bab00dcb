"""Runs whose hidden states come from a server equal those that load the target, and survive the server's death."""

import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from drafthead.cli.pipeline import run
from drafthead.configs.loader import load_recipe
from drafthead.data.prepare import prepare_data
from drafthead.data.shards import DataFolder
from drafthead.errors import InputError
from drafthead.train.job import train
from drafthead.train.trainer import Trainer
from drafthead.train.warm_start import plan_run
from support import tiny
from support.runs import assert_same_training, in_one_launch, last_weights

SMALL = ["data.max_samples=12", "data.validation_samples=3", "data.batch_size=6", "train.batch_tokens=96"]
SMALL += ["data.max_new_tokens=12", "eval.max_new_tokens=12", "data.held_out_samples=3", "eval.trees=[]"]
STREAM = "data.server.states.cache=false"


@pytest.fixture(scope="module")
def local_run(recipe_file, tmp_path_factory):
    """The same run with the target loaded."""
    output = tmp_path_factory.mktemp("local")
    return output, run(load_recipe(recipe_file, [*SMALL, f"output={output}"]))


def tokens_of(output):
    shards = DataFolder(output / "data").all_shards()
    return [document.tokens.tolist() for shard in shards for document in shard.documents()]


def replies_asked(server):
    return [request.prompt for request in server.seen if request.is_for_reply]


def test_a_run_that_loads_no_layer_equals_one_that_loads_them_all(
    server, served_recipe, local_run, ends_folder, cli, tmp_path
):
    local_output, local = local_run
    output = tmp_path / "run"
    result = run(served_recipe(server, *SMALL))
    assert tokens_of(output) == tokens_of(local_output)
    assert_same_training(output, local_output)
    assert result.evaluation.by_depth == local.evaluation.by_depth
    assert result.evaluation.speedup == local.evaluation.speedup
    for export, local_export in zip(result.exports, local.exports, strict=True):
        (caution,) = set(export.cautions) - set(local_export.cautions)
        assert "lacks some of its shards" in caution
        assert [other for other in export.cautions if other != caution] == list(local_export.cautions)
    assert all(request.is_for_reply and request.keeps_reply for request in server.seen)  # one request gave both
    assert server.files() == []

    assert "Name that with --server URL" in cli("eval", output).err
    evaluated = cli("eval", output, "--server", server.url, "--json")
    assert json.loads(evaluated.out)["acceptance_length"] == local.evaluation.acceptance_length
    assert cli("check", output, "--engine", "vllm", "--target", ends_folder, "--server", server.url).code == 0
    assert cli("eval", output, "--decode").code == 2  # which shows that these files cannot be loaded
    assert "run the target's layers here" in cli("eval", output, "--decode", "--server", server.url).err

    server.is_dead = True  # a finished run needs no server
    assert run(served_recipe(server, *SMALL)).evaluation.by_depth == result.evaluation.by_depth


@pytest.mark.slow
def test_a_block_drafter_learns_the_same_from_a_server(server, served_recipe, recipe, tmp_path):
    block = [*SMALL, "drafter.method=dspark", "drafter.depth=3"]
    served = run(served_recipe(server, *block, STREAM))
    local = run(recipe(*block, f"output={tmp_path / 'local'}"))
    assert_same_training(tmp_path / "run", tmp_path / "local")
    assert served.evaluation.by_depth == local.evaluation.by_depth


def test_another_start_of_the_server_evaluates_the_run(start_server, served_recipe, target_folder, cli, tmp_path):
    first = start_server(root=tmp_path / "first")
    output = tmp_path / "run"
    train(plan_run(served_recipe(first, *SMALL, f"data.server.states.folder={first.root}", "train.max_steps=1")))
    evaluated = cli("eval", output, "--server", start_server().url, "--target", target_folder)
    assert evaluated.code == 0
    assert "differ" not in evaluated.out + evaluated.err  # The whole model cannot be compared with a part of it.

    unnamed = start_server(subfolder="states")
    refused = cli("eval", output, "--server", unnamed.url)
    assert "--server takes the keys of data.server" in " ".join(refused.err.split())
    assert cli("eval", output, "--server", f"{{url: '{unnamed.url}', states: {{layers: [0, 2, 3, 4]}}}}").code == 0
    assert "The URL of --server is not valid" in cli("eval", output, "--server", "nowhere").err
    assert "--server has the unknown key `port`" in cli("eval", output, "--server", "{url: 'http://a', port: 1}").err


def test_the_targets_own_prompts_outlast_a_death_of_the_server(server, served_recipe, tmp_path):
    def prompts_of(name):
        own = [
            "data.sources=[]",
            "data.max_samples=48",  # the target writes a quarter of them, so it needs a second batch
            "data.batch_size=6",
            "data.server.concurrency=1",
            f"output={tmp_path / name}",
        ]
        prepare_data(plan_run(served_recipe(server, *SMALL, *own)))
        return (tmp_path / name / "data/prompts.jsonl").read_text()

    expected = prompts_of("undisturbed")
    num_requests = len(server.seen)
    server.seen.clear()
    server.fault = lambda request: "die" if request.number == 8 else None  # in the second batch
    with pytest.raises(InputError, match="keeps failing"):
        prompts_of("run")
    assert not (tmp_path / "run/data/prompts.jsonl").exists()
    server.is_dead = False
    assert prompts_of("run") == expected
    assert len(server.seen) == num_requests + 2  # The fatal request had two attempts.


def test_streamed_states_stay_within_the_folders_limit(server, served_recipe, local_run, tmp_path):
    limit = 40_000  # about two documents' states
    train(plan_run(served_recipe(server, *SMALL, STREAM, f"data.server.states.max_gb={limit / 1e9}")))
    assert_same_training(tmp_path / "run", local_run[0])
    assert not list((tmp_path / "run/data").glob("*.features.safetensors"))
    assert limit / 4 < server.most_bytes <= limit
    assert server.files() == []


def test_a_death_of_the_server_at_any_stage_costs_no_reply_and_no_step(
    server, served_recipe, local_run, monkeypatch, tmp_path
):
    recipe = served_recipe(server, *SMALL, STREAM, "data.server.concurrency=1")
    output = tmp_path / "run"
    validation = {tuple(tokens[:-1]) for tokens in tokens_of(local_run[0])[-3:]}

    def run_until(is_fatal):
        server.is_dead = False
        server.fault = lambda request: "die" if is_fatal(request) else None
        with pytest.raises(InputError, match=r"The server .* (keeps failing .* run again|cannot be reached)"):
            run(recipe)
        assert server.files() == []

    def position():
        return json.loads((max(output.glob("checkpoints/step-*")) / "position.json").read_text())

    run_until(lambda request: request.number == 8)  # while replies are written
    run_until(lambda request: tuple(request.prompt) in validation)
    assert (position()["step"], position()["awaits_validation"]) == (3, True)
    train_step = Trainer._train_step

    def step_after_death(trainer, documents, batches, *others):
        if trainer.position.step == 5:  # the batches that were read ahead are not waited for
            server.is_dead = True
            batches = iter(lambda: trainer.data.train.batch(documents, depth=1), None)
        return train_step(trainer, documents, batches, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_train_step", step_after_death)
        run_until(lambda request: False)
    assert (position()["step"], position()["awaits_validation"]) == (4, False)
    num_replies = len(replies_asked(server))
    run_until(lambda request: len(replies_asked(server)) == num_replies + 3)  # at the evaluation's last reply
    server.is_dead = False
    server.fault = lambda request: None
    result = run(recipe)

    num_unanswered = 2 * (1 + recipe.data.server.retries)  # two requests died, and each was tried again
    assert len(replies_asked(server)) == 12 + 3 + 3 + num_unanswered
    assert result.drafter.training.best_step == local_run[1].drafter.training.best_step
    torch.testing.assert_close(last_weights(output), last_weights(local_run[0]), rtol=0, atol=2e-3)


@pytest.mark.parametrize("begins_served", [True, False])
def test_changing_the_source_keeps_the_replies_and_drops_the_cache(
    server, recipe, served_recipe, target_folder, tmp_path, begins_served
):
    local = recipe(*SMALL, "data.features=cached")
    served = served_recipe(server, *SMALL, f"target.model={target_folder}")
    first, second = (served, local) if begins_served else (local, served)
    prepare_data(plan_run(first))
    (cache, *_) = files = sorted((tmp_path / "run/data").glob("train-00000.*safetensors"))
    times = [file.stat().st_mtime_ns for file in files]
    expected = {name: tensor.clone() for name, tensor in load_file(cache).items()}
    server.seen.clear()
    prepare_data(plan_run(second))
    assert [file.stat().st_mtime_ns == time for file, time in zip(files, times, strict=True)] == [False, True]
    torch.testing.assert_close(load_file(cache), expected, rtol=1e-4, atol=1e-4)
    assert not replies_asked(server)
    assert not (tmp_path / "run/replaced").exists()


def test_logged_answers_and_self_written_prompts_need_no_layer(server, served_recipe, recipe_file, tmp_path):
    source = tmp_path / "answered.jsonl"
    prompts = (recipe_file.parent / "prompts.jsonl").read_text().splitlines()
    source.write_text("".join(line.replace("}", ', "completion": " ban ben bin"}\n') for line in prompts))
    logged = prepare_data(plan_run(served_recipe(server, *SMALL, f"data.sources={source}", "data.regenerate=false")))
    assert len(replies_asked(server)) == len(logged.validation) == 3
    assert all(shard.has_features([0, 2, 3]) for shard in logged.train.shards)
    own = served_recipe(server, *SMALL, "data.sources=[]", "data.max_samples=3", f"output={tmp_path / 'own'}")
    assert prepare_data(plan_run(own)).counts.samples


def test_changed_files_are_noticed_without_loading_them(server, served_recipe, ends_folder, cli, tmp_path):
    copy = shutil.copytree(ends_folder, tmp_path / ends_folder.name)
    train(plan_run(served_recipe(server, *SMALL, f"target.model={copy}", "train.max_steps=1")))
    ends = load_file(copy / "ends.safetensors")
    save_file({name: 1.05 * tensor for name, tensor in ends.items()}, copy / "ends.safetensors")
    exported = cli("export", tmp_path / "run", "--engine", "vllm", "--output", tmp_path / "export")
    assert exported.code == 0
    assert "served target differ from" in " ".join((exported.out + exported.err).split())


@pytest.mark.slow
def test_two_ranks_stream_as_one_does(server, served_overrides, recipe_file, local_run, tmp_path):
    arguments = ["run", recipe_file, *served_overrides(server), *SMALL, STREAM, f"output={tmp_path / 'run'}"]
    in_one_launch([(arguments, {})])
    assert_same_training(tmp_path / "run", local_run[0])
    assert server.files() == []


@pytest.mark.slow
def test_two_ranks_keep_their_replies_if_the_server_dies_in_an_evaluation(server, served_recipe, tmp_path):
    output = tmp_path / "run"
    train(plan_run(served_recipe(server, *SMALL, "train.max_steps=1", "data.server.concurrency=1")))
    server.seen.clear()

    def die_at_the_last_reply(request):
        if request.number == 3:
            time.sleep(1)  # The other rank's request is answered first.
            return "die"
        return None

    server.fault = die_at_the_last_reply
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", tiny.prompts(4, seed=35))
    command = ["eval", output, "--server", server.url, "--prompts", prompts, "--output", tmp_path / "eval"]
    with pytest.raises(AssertionError, match="keeps failing"):
        in_one_launch([(command, {})])
    assert len(json.loads((tmp_path / "eval/replies.json").read_text())["replies"]) == 3  # Each rank asks for two.
