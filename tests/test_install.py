import os
import subprocess

import pytest

from support.runs import ROOT


def pip_calls(folder, system, gpu, mirror_has_cpu_build):
    """Run the script against stand-ins for python, uname and nvidia-smi."""
    refusal = "" if mirror_has_cpu_build else "*index-url*) ;; *+cpu*) exit 1;;"
    programs = {
        "python": f'[ "$1" = -c ] && exit 1; echo "$*" >> "$0.log"; case "$*" in {refusal} *) ;; esac',
        "uname": f"echo {system}",
        "nvidia-smi": "echo 'GPU 0: H100'" if gpu else "echo 'No devices were found'; exit 6",
    }
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}"}
    subprocess.run(["sh", ROOT / "scripts" / "install-torch.sh", folder / "python"], env=environment, check=True)
    return (folder / "python.log").read_text().splitlines()


@pytest.mark.parametrize("mirror_has_cpu_build", [True, False])
def test_without_a_gpu_only_the_cpu_build_is_asked_for(tmp_path, mirror_has_cpu_build):
    calls = pip_calls(tmp_path, "Linux", False, mirror_has_cpu_build)
    assert all("+cpu" in call for call in calls)
    assert ["index-url" in call for call in calls] == ([False] if mirror_has_cpu_build else [False, True])


@pytest.mark.parametrize(("system", "gpu"), [("Linux", True), ("Darwin", False)])
def test_a_gpu_or_a_mac_gets_the_default_build(tmp_path, system, gpu):
    (call,) = pip_calls(tmp_path, system, gpu, True)
    assert "torch==" in call and "cpu" not in call
