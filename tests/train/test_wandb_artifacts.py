"""Drafters and exports as artifacts, between W&B's real client and a mock of its server."""

import json

import pytest

from drafthead.cli.pipeline import run
from drafthead.errors import InputError
from drafthead.export.opening import open_drafter
from drafthead.train.job import train
from drafthead.train.warm_start import plan_run

SHORT = ["tracking.wandb=auto", "train.max_steps=2", "data.max_samples=8", "eval.limit=2"]
FEW_PROMPTS = ["--limit=2", "--max-new-tokens=8", "--accelerator=H100"]


@pytest.mark.slow
def test_artifacts_have_their_lineage_and_are_drafters_in_every_command(
    recipe, recipe_file, target_folder, tmp_path, wandb_server, cli, monkeypatch
):
    monkeypatch.delenv("WANDB_DATA_DIR")  # whose path W&B would learn

    def used_by(*arguments):
        """Run a command, and return the artifacts that its W&B run has used."""
        done = cli(*arguments)
        assert done.code == 0, done.err
        return [*wandb_server.runs.values()][-1].used

    drafter = run(recipe(*SHORT, "tracking.upload_exports=true", "export.engines=[vllm]")).drafter
    name = f"drafter-{drafter.training.id}"
    uploaded, export = wandb_server.artifacts
    assert (uploaded.name, export.name) == (f"{name}:v0", f"{name}-vllm:v0")
    assert uploaded.logged_by == export.logged_by == drafter.training.id
    assert set(wandb_server.runs[export.logged_by].used) == {uploaded.name}
    assert export.metadata["fingerprint"] == drafter.fingerprint
    assert export.files["model.safetensors"] == (tmp_path / "run/export/vllm/model.safetensors").read_bytes()
    assert str(target_folder.parent).encode() not in b"".join(wandb_server.received)

    reference = f"wandb:acme/drafthead/{name}:latest"
    export_reference = f"wandb:acme/drafthead/{name}-vllm:v0"
    target = f"--target={target_folder}"
    assert open_drafter(reference).fingerprint == drafter.fingerprint
    assert "with --target" in cli("eval", reference).err  # the artifact does not tell where a local target lies
    assert used_by("eval", reference, target, *FEW_PROMPTS) == [uploaded.name]
    assert used_by("eval", export_reference, *FEW_PROMPTS) == [export.name]
    assert used_by("eval", tmp_path / "run", *FEW_PROMPTS) == [uploaded.name]
    assert cli("generate", reference, "ban", target, "--max-new-tokens=4").code == 0
    report = json.loads(cli("check", export_reference, "--engine=vllm", "--json").out)
    assert (report["artifact"], report["passed"]) == (export_reference, True)
    assert used_by("export", reference, target, "--engine=sglang", "--output=out", "--push-to-wandb") == [uploaded.name]
    assert wandb_server.artifacts[-1].name == f"{name}-sglang:v0"
    assert wandb_server.runs[wandb_server.artifacts[-1].logged_by].fields["jobType"] == "export"

    warm_start = [*SHORT, f"drafter.init={reference}", "output=warm", "tracking.upload_drafter=true"]
    assert cli("plan", recipe_file, *warm_start).code == 0
    successor = train(plan_run(recipe(*warm_start)))
    assert wandb_server.runs[successor.training.id].used == [uploaded.name]
    assert wandb_server.runs[successor.training.id].config["drafter"]["init"] == reference
    assert wandb_server.artifacts[-1].metadata["init_fingerprint"] == drafter.fingerprint
    assert successor.training.init == uploaded.name


@pytest.mark.parametrize(
    ("reference", "mode", "words"),
    [
        ("wandb:drafter:v0", "online", "Write wandb:ENTITY/PROJECT/NAME:ALIAS"),
        ("wandb:acme/../drafter:v0", "online", "Write wandb:ENTITY/PROJECT/NAME:ALIAS"),
        ("wandb:acme/lab/drafter:v0", "online", "Run `wandb login`"),
        ("wandb:acme/lab/drafter:v0", "offline", "Set WANDB_MODE=online"),
        ("wandb:acme/lab/drafter:v0", "disabled", "Set WANDB_MODE=online"),
    ],
)
def test_a_reference_that_cannot_be_followed_is_refused(no_login, monkeypatch, reference, mode, words):
    monkeypatch.setenv("WANDB_MODE", mode)
    with pytest.raises(InputError, match=words):
        open_drafter(reference)


def test_an_artifact_that_does_not_exist_is_named(wandb_server):
    with pytest.raises(InputError, match=r"W&B did not give the artifact acme/lab/drafter:v0 \(.*not found"):
        open_drafter("wandb:acme/lab/drafter:v0")


def test_a_push_without_a_login_is_refused_before_the_drafter_is_opened(no_login, cli):
    done = cli("export", "./missing", "--engine=vllm", "--output=out", "--push-to-wandb")
    assert done.code == 2
    assert "wandb login" in done.err
