"""How accurate is `drafthead plan`? Plan a small run on this CPU, make it, and print both with their ratios.

    python benchmarks/plan_accuracy.py [key=value ...]

The keys change the quickstart recipe, after those below. "before" is the plan for an empty folder, in which replies
are taken to reach their limit; "after" is the plan once the data is there to be counted. Memory is peak resident size.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SMALL_RUN = [
    "data.max_samples=64",
    "data.validation_samples=8",
    "data.max_new_tokens=64",
    "data.batch_size=32",
    "train.max_steps=8",
    "train.save_every=8",
    "train.batch_tokens=2048",
    "tracking.wandb=off",
]
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


def run_command(command, overrides):
    """Run a command of drafthead on the CPU, and return its JSON and its peak memory in bytes."""
    arguments = [sys.executable, "-m", "drafthead", command, "quickstart", *overrides, "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=os.environ | {"ACCELERATE_USE_CPU": "true"}) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"drafthead {command} failed")
    return json.loads(output), usage.ru_maxrss * MAXRSS_UNIT


def folder_bytes(folder):
    """Return the total size of the files under a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def planned_bytes(plan):
    """Return the plan's figure for each row of the comparison."""
    disk = plan["disk"]["parts"]
    data = disk["tokens"] + disk["features"] + disk["ends"]
    return {
        "data folder": data,
        "one checkpoint": plan["disk"]["checkpoint"],
        "drafter": disk["drafter"],
        "run folder": data + disk["checkpoints"] + disk["drafter"],
        "memory, data": plan["stages"]["data"]["bytes"],
        "memory, training": plan["stages"]["training"]["bytes"],
    }


def print_comparison(real_bytes, plan_before, plan_after):
    """Print the real figures beside both plans', and then the parts of the second plan."""
    print(f"{plan_after['method']} for {plan_after['target']}, features {plan_after['features']}")
    print(f"{'MB':<18}{'real':>9}{'before':>9}{'ratio':>7}{'after':>9}{'ratio':>7}")
    for name, real in real_bytes.items():
        row = f"{name:<18}{real / 1e6:>9.1f}"
        for plan in (plan_before, plan_after):
            planned = planned_bytes(plan)[name]
            row += f"{planned / 1e6:>9.1f}{planned / real:>7.2f}"
        print(row)
    for name, need in (plan_after["stages"] | {"disk": plan_after["disk"]}).items():
        print(f"{name}:", ", ".join(f"{part} {size / 1e6:.0f}" for part, size in need["parts"].items()))


def main():
    """Plan, prepare the data, plan again and train, all in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*SMALL_RUN, *sys.argv[1:], f"output={folder}"]
        plan_before, _ = run_command("plan", overrides)
        _, data_memory = run_command("data", overrides)
        plan_after, _ = run_command("plan", overrides)
        _, training_memory = run_command("train", overrides)
        run = Path(folder)
        real_bytes = {
            "data folder": folder_bytes(run / "data"),
            "one checkpoint": folder_bytes(max(run.glob("checkpoints/step-*"))),
            "drafter": folder_bytes(run / "drafter"),
            "run folder": folder_bytes(run),
            "memory, data": data_memory,
            "memory, training": training_memory,
        }
    print_comparison(real_bytes, plan_before, plan_after)


if __name__ == "__main__":
    main()
