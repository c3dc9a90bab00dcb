"""The shipped sweep file, from which W&B's own agent makes each trial's command and environment."""

import os
from types import SimpleNamespace

import pytest
import wandb
import yaml
from wandb import wandb_agent

from drafthead.configs.loader import load_recipe
from drafthead.export.opening import open_drafter
from support.wandb_records import offline_runs


@pytest.fixture
def sweep(cli):
    return yaml.safe_load(cli("sweep").out)


def three_trials(parameters):
    """Return the values of three trials, by their ids. Together they reach both ends of every parameter."""
    choices = {key: spec.get("values") or [spec["min"], 0.003, spec["max"]] for key, spec in parameters.items()}
    return {f"trial{index}": {key: values[index] for key, values in choices.items()} for index in range(3)}


@pytest.mark.slow
def test_three_trials_give_three_comparable_runs(sweep, recipe_file, tmp_path, no_login, monkeypatch, cli):
    recipe = yaml.safe_load(recipe_file.read_text()) | {"tracking": {}, "output": "runs/mine"}
    recipe["train"] |= {"max_steps": 4}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(recipe))
    variables = {"DRAFTHEAD_RECIPE": "mine.yaml", "WANDB_MODE": "offline", "WANDB_SWEEP_ID": "s1"}
    variables |= {"WANDB_PROJECT": sweep["project"], "WANDB_DIR": str(tmp_path)}
    variables |= {"WANDB_RUN_ID": "", "WANDB_SWEEP_PARAM_PATH": ""}  # the agent sets these, and they are to be undone
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def run_in_this_process(command, env, **_):
        assert command[:2] == ["/usr/bin/env", "drafthead"]
        assert env == dict(os.environ)
        wandb.teardown()  # as a new process would, W&B reads its variables again
        done = cli(*command[2:])
        assert done.code == 0, done.err
        assert "WARNING" not in done.err
        return SimpleNamespace()

    monkeypatch.setattr(wandb_agent, "AgentProcess", run_in_this_process)
    agent = wandb_agent.Agent(api=None, queue=None)
    agent._sweep_command = sweep["command"]
    trials = three_trials(sweep["parameters"])
    for trial, values in trials.items():
        arguments = {key: {"value": value} for key, value in values.items()}
        agent._command_run({"run_id": trial, "program": sweep["program"], "args": arguments})

    runs = offline_runs(tmp_path)
    assert [(run.start.run_id, run.start.sweep_id) for run in runs] == [(trial, "s1") for trial in trials]
    scores = [run.summary[sweep["metric"]["name"]] for run in runs]
    for run, score, (trial, values) in zip(runs, scores, trials.items(), strict=True):
        training = open_drafter(tmp_path / "runs/mine/trials" / trial).training
        assert score == training.validation_acceptance_length
        assert {key: training.settings[key] for key in values} == values
        assert run.config["train"]["learning_rate"] == run.config["train.learning_rate"]
    assert len({run.summary["loss"] for run in runs}) == 3
    assert len({(run.summary["tokens"], run.summary["data/validation_tokens"]) for run in runs}) == 1
    assert [run.summary["data/written_replies"] > 0 for run in runs] == [True, False, False]


def test_only_a_trial_gets_a_folder_and_only_once(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_RUN_ID", "x7k2")
    assert load_recipe("quickstart").output == "runs/quickstart"
    monkeypatch.setenv("WANDB_SWEEP_ID", "s1")
    trial = load_recipe("quickstart")
    assert (trial.output, trial.data.folder) == ("runs/quickstart/trials/x7k2", "runs/quickstart/data")
    assert load_recipe("quickstart", [f"output={trial.output}"]).output == trial.output
    assert load_recipe("quickstart", ["data.folder=mine"]).data.folder == "mine"
