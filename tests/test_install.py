import os
import re
import shutil
import subprocess
import tomllib

import pytest

from support.runs import ROOT, python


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
    assert "torch==" in call
    assert "cpu" not in call


# An editable install of the checkout is on the path too, and must lend nothing.
INSTALLED_COMMAND = """
import runpy, sys
try:
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
finally:
    print(*(f"imported {module.__file__}" for name, module in sys.modules.items() if name.startswith("drafthead")))
"""


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def git(folder, *arguments):
    unconfigured = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    subprocess.run(command, cwd=folder, env=unconfigured, check=True, capture_output=True)


@pytest.mark.slow
def test_installed_from_git_or_a_wheel_it_is_whole_and_runs_the_quickstart(target_folder, tmp_path):
    clone, sites, expected = tmp_path / "clone", [], {}
    litter = shutil.ignore_patterns("__pycache__", ".*")
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in folders.items():
        shutil.copytree(ROOT / folder, clone / folder, dirs_exist_ok=True, ignore=litter)
        inside = "".join(f"{part}/" for part in package.split(".")[1:])
        expected |= {inside + name: content for name, content in files_in(clone / folder).items()}
    assert {"py.typed", "configs/recipes/quickstart.yaml", "data/prompts/seeds.jsonl"} < set(expected)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "The working tree"]):
        git(clone, *arguments)

    for line in re.findall(r"^pip (?:install|wheel) .*", (ROOT / "docs/walkthrough.md").read_text(), re.MULTILINE):
        words = [word.replace("URL", clone.as_uri()) for word in line.split()]
        words = [found for word in words for found in (clone.glob(word) if "*" in word else [word])]
        if words[1] == "install":
            sites.append(tmp_path / f"site-{len(sites)}")
            words += ["--no-deps", "--no-compile", "--target", sites[-1]]
        offline = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
        done = python("-m", *words, *offline, cwd=clone)
        assert done.returncode == 0, done.stderr
    from_git, from_wheel = sites
    assert files_in(from_git / "drafthead") == files_in(from_wheel / "drafthead") == expected

    # The two are the same byte for byte, so one run speaks for both.
    small = ["data.max_samples=16", "data.validation_samples=4", "data.max_new_tokens=12", "train.max_steps=2"]
    small += ["eval={max_new_tokens: 12, limit: 4, accelerator: H100}", "tracking.wandb=off"]
    command = [from_wheel / "bin/drafthead", "run", "quickstart", f"target.model={target_folder}", *small]
    done = python("-c", INSTALLED_COMMAND, *command, cwd=tmp_path, PYTHONPATH=str(from_wheel))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("imported ") == done.stdout.count(f"imported {from_wheel}/") > 0
    assert "vllm serve" in (tmp_path / "runs/quickstart/export/vllm/README.md").read_text()
