import os
import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml
from accelerate.commands import launch

from support.runs import ROOT

LAUNCH = ROOT / "launch"
SCRIPT = LAUNCH / "slurm.sbatch"
PATIENCE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


@pytest.fixture
def launched(monkeypatch):
    """Gives what `accelerate launch` with these arguments would hand to torchrun, and the workers' environment."""

    def call(*arguments):
        seen = []
        monkeypatch.setattr("torch.distributed.run.run", lambda options: seen.append((options, dict(os.environ))))
        monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
        monkeypatch.setattr(launch, "simple_launcher", lambda _: pytest.fail("only one process would start"))
        launch.launch_command(launch.launch_command_parser().parse_args(list(map(str, arguments))))
        return seen[0]

    return call


@pytest.mark.parametrize(("name", "ranks", "fsdp"), [("ddp", "8", None), ("fsdp", "8", "2"), ("cpu", "2", None)])
def test_a_config_starts_its_ranks(launched, name, ranks, fsdp):
    options, environment = launched("--config_file", LAUNCH / f"{name}.yaml", "-m", "drafthead.train", "quickstart")
    assert (options.nproc_per_node, options.module, options.training_script) == (ranks, True, "drafthead.train")
    assert (environment.get("ACCELERATE_USE_FSDP"), environment.get("FSDP_VERSION")) == (fsdp and "true", fsdp)


def test_the_job_is_valid_and_has_time_to_save(launched):
    job = yaml.safe_load((LAUNCH / "job.yaml").read_text())
    kubernetes_validate.validate(job, "1.34", strict=True)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {entry["name"]: entry for entry in container["env"]}
    assert 30 < int(variables[PATIENCE]["value"]) < pod["terminationGracePeriodSeconds"]
    assert "value" not in variables["HF_TOKEN"]
    assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}
    options, _ = launched(*container["command"][2:], *container["args"])
    assert int(options.nproc_per_node) == container["resources"]["limits"]["nvidia.com/gpu"]
    assert (options.training_script, options.training_script_args[0]) == ("drafthead", "run")


def submitted(folder, ending, *arguments):
    """Run the script with stand-ins for Slurm, on the second of three nodes. `ending` is what the launcher does."""
    programs = {
        "scontrol": 'if [ "$1" = show ]; then printf "node-a\\nnode-b\\nnode-c\\n"; else echo "scontrol $*"; fi',
        "scancel": 'echo "scancel $*"; kill -TERM "$(cat launcher)"',
        "srun": 'shift; SLURM_NODEID=1 exec "$@"',
        "accelerate": f'printf "%s\\n" "${PATIENCE}" "$@" > arguments; echo $$ > launcher; {ending}',
    }
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "77", "SLURM_JOB_NODELIST": "node-[a-c]"}
    environment |= {"SLURM_JOB_NUM_NODES": "3", "SLURM_GPUS_ON_NODE": "4"}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True, "timeout": 60}
    return subprocess.run(["bash", SCRIPT, *arguments], check=False, **options)


def test_the_slurm_script_builds_each_nodes_command(tmp_path, launched, monkeypatch):
    subprocess.run(["bash", "-n", SCRIPT], check=True)
    done = submitted(tmp_path, "exit 0", "my recipe.yaml", "data.sources=[a, $b]")
    assert (done.returncode, done.stdout) == (0, "")
    patience, command, *arguments = (tmp_path / "arguments").read_text().splitlines()
    monkeypatch.chdir(ROOT)
    options, _ = launched(*arguments)
    assert (command, options.nnodes, options.nproc_per_node, options.node_rank) == ("launch", "3", "4", 1)
    assert options.rdzv_endpoint == "node-a:20077"
    assert options.training_script_args == ["run", "my recipe.yaml", "data.sources=[a, $b]"]
    assert 30 < int(patience) < int(re.search(r"^#SBATCH --signal=B:USR1@(\d+)", SCRIPT.read_text(), re.MULTILINE)[1])


def warned(status):
    """A launcher that sends the script Slurm's warning, and takes a moment to save when it is told to stop."""
    return f'trap "sleep 0.2; echo saved; exit {status}" TERM; sleep 0.2; kill -USR1 $PPID; sleep 1; sleep 1'


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(
    ("ending", "status", "lines"),
    [
        ("exit 1", 1, []),
        ("exit 143", 143, ["scontrol requeue 77"]),
        (warned(137), 137, ["scancel --signal=TERM 77", "saved", "scontrol requeue 77"]),
        (warned(0), 0, ["scancel --signal=TERM 77", "saved"]),
    ],
    ids=["failed", "pre-empted", "out of time", "done just in time"],
)
def test_only_a_stopped_run_is_requeued_and_only_once_it_has_saved(tmp_path, ending, status, lines):
    done = submitted(tmp_path, ending, "quickstart")
    assert (done.returncode, done.stdout.splitlines()) == (status, lines)


def test_the_slurm_script_asks_for_a_recipe(tmp_path):
    done = submitted(tmp_path, "exit 0")
    assert done.returncode
    assert "Name a recipe" in done.stderr
    assert not (tmp_path / "arguments").exists()
