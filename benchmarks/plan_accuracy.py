"""How accurate is `drafthead plan`? Plan a small run on this CPU, make it, and print both with their ratios.

    python benchmarks/plan_accuracy.py [key=value ...]

The run is the quickstart recipe, made smaller by SMALL_RUN and then changed by your keys. "before" is the plan for an
empty folder, which assumes that every reply reaches its limit. "after" is the plan once the data is there to be
counted. Memory is the peak resident size.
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
    environment = os.environ | {"ACCELERATE_USE_CPU": "true"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=environment) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)  # unlike `child.wait`, this gives the process's peak memory
    if status:
        sys.exit(f"drafthead {command} failed")
    return json.loads(output), usage.ru_maxrss * MAXRSS_UNIT


def folder_bytes(folder):
    """Return the total size of the files under a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def planned_bytes(plan):
    """Return the plan's figure for each row of the comparison."""
    disk = plan["disk"]["parts"]
    data = disk["tokens"] + disk["features"] + disk["ends"]  # "ends" is the target's embedding and head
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
    sections = plan_after["stages"] | {"disk": plan_after["disk"]}
    for name, section in sections.items():
        parts = [f"{part} {num_bytes / 1e6:.0f}" for part, num_bytes in section["parts"].items()]
        print(f"{name}: {', '.join(parts)}")


def main():
    """Plan, prepare the data, plan again and train, all in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*SMALL_RUN, *sys.argv[1:], f"output={folder}"]
        plan_before, _ = run_command("plan", overrides)
        _, data_memory = run_command("data", overrides)
        plan_after, _ = run_command("plan", overrides)
        _, training_memory = run_command("train", overrides)
        run = Path(folder)
        last_checkpoint = max(run.glob("checkpoints/step-*"))
        real_bytes = {
            "data folder": folder_bytes(run / "data"),
            "one checkpoint": folder_bytes(last_checkpoint),
            "drafter": folder_bytes(run / "drafter"),
            "run folder": folder_bytes(run),
            "memory, data": data_memory,
            "memory, training": training_memory,
        }
    print_comparison(real_bytes, plan_before, plan_after)


if __name__ == "__main__":
    main()
