"""Which levers pay? Train EAGLE-3 once for each arm, on one cached data set and for the same steps.

    python benchmarks/ablation.py RECIPE [key=value ...] [--arms NAME ...] [--arm NAME 'key=value ...']

Arms are scored on the recipe's validation prompts, against the first, with paired intervals. Each finished arm is kept
in OUTPUT/ablation, so the command resumes. Set train.max_steps to keep them short.
"""

import argparse
import json
import shlex
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from drafthead.cli.terminal import TerminalProgress
from drafthead.configs.loader import load_recipe
from drafthead.data.context import plan_data
from drafthead.data.prepare import prepare_data
from drafthead.eval.acceptance.statistics import length_of, paired_gain
from drafthead.files import digest, write_json
from drafthead.train.checkpoints import Checkpoints
from drafthead.train.tracking import Tracking
from drafthead.train.trainer import Trainer

# Spelt out, so that the table does not move with the defaults that it chose.
PLAIN = "drafter.method=eagle3 drafter.norms=[] train.optimizer=adamw train.loss=soft train.teacher_temperature=0.5"
ARMS = {
    "plain": "",
    "muon": "train.optimizer=muon",
    "adamw at muon's rate": "train.learning_rate=0.003",
    "late taps": "drafter.taps=[8,22,29]",  # of SmolLM2-135M's 30 layers
    "3.1 norms": "drafter.norms=[fc_norm,norm_output]",
    "frozen head": "",  # no recipe key: see `train_arm`
    "hard": "train.loss=hard",
    "lk": "train.loss=lk",
    "temperature 1": "train.teacher_temperature=1",
}


def train_arm(plan, data, frozen_head):
    """The rounds of each validation prompt after the last step."""
    with tempfile.TemporaryDirectory() as folder:
        plan = replace(plan, recipe=plan.recipe.changed(output=folder))
        checkpoints, started = Checkpoints(Path(folder, "checkpoints")), time.process_time()
        checkpoints.begin({})
        with Tracking(plan.recipe) as tracking, Trainer(plan, data, checkpoints, tracking) as trainer:
            if frozen_head:
                trainer.drafter.head(0).requires_grad_(False)
            steps = trainer.run(TerminalProgress()).step
            seconds = time.process_time() - started
            return {
                "rounds": trainer.validation_rounds(),
                "seconds": seconds,
                "tokens": trainer.supervised_tokens(steps),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--arm", nargs=2, action="append", default=[], metavar=("NAME", "OVERRIDES"))
    given = parser.parse_args()
    common = [*PLAIN.split(), "train.save_every=1000000", "tracking.wandb=off", "export.engines=[]", *given.overrides]
    plans, target = {}, None
    for name, overrides in [*((name, ARMS[name]) for name in given.arms), *given.arm]:
        plans[name] = plan_data(load_recipe(given.recipe, [*common, *shlex.split(overrides)]), target)
        target = plans[name].target.whole()
    first = next(iter(plans.values()))
    taps = tuple(sorted({tap for plan in plans.values() for tap in plan.drafter.taps}))
    prepare_data(replace(first, drafter=first.drafter.model_copy(update={"taps": taps})), progress=TerminalProgress())

    print("| Arm | Reply tokens | Acceptance length | Gain (paired 95%) | Time |\n|---|---|---|---|---|")
    baseline = None
    for name, plan in plans.items():
        settings = plan.recipe.with_method_defaults().model_dump(include={"drafter", "train"})
        path = Path(plan.recipe.output, "ablation", f"{digest([name, plan.settings, settings])}.json")
        if not path.exists():
            write_json(path, {"arm": name, **train_arm(plan, prepare_data(plan), name == "frozen head")})
        found = json.loads(path.read_text())
        baseline = baseline or found
        length, gain = length_of(found["rounds"]), paired_gain(baseline["rounds"], found["rounds"])
        cost = found["seconds"] / baseline["seconds"]
        print(f"| {name} | {found['tokens']:,} | {length:.3f} | {gain} | {cost:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
