"""Which training settings pay? Train a drafter once for each arm, on one cached data set and for the same steps.

    python benchmarks/ablation.py RECIPE [key=value ...] [--arms NAME ...] [--arm NAME 'key=value ...']

An arm is one variant of the settings. Each is scored on the recipe's validation prompts, and compared with the first by
a paired interval. Finished arms are kept in OUTPUT/ablation, so the command resumes. Set train.max_steps to keep them
short. The method is EAGLE-3, unless drafter.method=NAME is among the overrides.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from drafthead.cli.terminal import TerminalProgress
from drafthead.configs.loader import load_recipe
from drafthead.data.context import build_context
from drafthead.data.prepare import prepare_data
from drafthead.errors import InputError
from drafthead.eval.acceptance.statistics import paired_gain, pooled_acceptance_length
from drafthead.files import digest, write_json
from drafthead.train.checkpoints import Checkpoints
from drafthead.train.job import build_accelerator
from drafthead.train.tracking import Tracking
from drafthead.train.trainer import Trainer

# These are spelt out, so that the results do not move with the defaults that were chosen from them.
BASELINE = "drafter.method=eagle3 drafter.norms=[] train.optimizer=adamw train.loss=soft train.teacher_temperature=0.5"
NO_SIDE_WORK = "train.save_every=1000000 tracking.wandb=off export.engines=[]"
FROZEN_HEAD = "frozen head"  # no recipe key does this, so `train_arm` does
ARMS = {
    "plain": "",
    "muon": "train.optimizer=muon",
    "adamw at muon's rate": "train.learning_rate=0.003",
    "late taps": "drafter.taps=[8,22,29]",  # of SmolLM2-135M's 30 layers
    "3.1 norms": "drafter.norms=[fc_norm,norm_output]",
    FROZEN_HEAD: "",
    "hard": "train.loss=hard",
    "lk": "train.loss=lk",
    "temperature 1": "train.teacher_temperature=1",
    "tv": "train.loss=tv",
    "decaying weights": "drafter.depth_weighting=decay",
    "causal": "drafter.causal=true",
}
BLOCK_METHODS = ("dflash", "dflash2", "dspark")
# The methods to which an arm applies, if not to all.
ARM_METHODS = {
    "late taps": ("eagle3", *BLOCK_METHODS),
    "3.1 norms": ("eagle3",),
    FROZEN_HEAD: ("eagle3",),
    "decaying weights": BLOCK_METHODS,
    "causal": BLOCK_METHODS,
}


def parse_arguments():
    """Return the command line's arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--arms", nargs="+", choices=ARMS, help="by default all that apply to the method")
    parser.add_argument("--arm", nargs=2, action="append", default=[], metavar=("NAME", "OVERRIDES"))
    return parser.parse_args()


def arm_contexts(arguments):
    """Return each arm's run context by name. All share one loaded target."""
    common = [*BASELINE.split(), *NO_SIDE_WORK.split(), *arguments.overrides]
    method = load_recipe(arguments.recipe, common).drafter.method
    applicable = [name for name in ARMS if name not in ARM_METHODS or method in ARM_METHODS[name]]
    names = arguments.arms or applicable
    if other_arms := [name for name in names if name not in applicable]:
        raise InputError(f"The arm `{other_arms[0]}` does not apply to {method}", "Leave it out of --arms.")
    arms = {name: ARMS[name] for name in names} | dict(arguments.arm)
    contexts = {}
    target = None
    for name, overrides in arms.items():
        recipe = load_recipe(arguments.recipe, [*common, *shlex.split(overrides)])
        contexts[name] = build_context(recipe, target)
        target = contexts[name].target.whole()
    return contexts


def prepare_shared_data(contexts):
    """Write the replies once, and cache the hidden states of every layer that any arm reads."""
    taps = set().union(*(context.drafter.taps for context in contexts))
    first = contexts[0]
    drafter = first.drafter.model_copy(update={"taps": tuple(sorted(taps))})
    prepare_data(replace(first, drafter=drafter), progress=TerminalProgress())


def train_arm(context, frozen_head):
    """Train one arm in a temporary folder, and return its validation rounds, its CPU time and its reply tokens."""
    data = prepare_data(context)
    with tempfile.TemporaryDirectory() as folder:
        context = replace(context, recipe=context.recipe.changed(output=folder))
        started = time.process_time()
        checkpoints = Checkpoints(Path(folder, "checkpoints"))
        checkpoints.begin({})
        progress = TerminalProgress()
        with (
            Tracking(context.recipe) as tracking,
            Trainer(context, data, build_accelerator(), checkpoints, tracking, progress=progress) as trainer,
        ):
            if frozen_head:
                trainer.drafter.head(0).requires_grad_(False)
            position = trainer.run(progress)
            seconds = time.process_time() - started
            return {
                "rounds": trainer.validation().rounds,
                "seconds": seconds,
                "tokens": trainer.recorder.supervised_tokens(position.step),
            }


def arm_result(name, context):
    """Return the stored result of an arm, training it first if there is none."""
    settings = context.recipe.with_method_defaults().model_dump(include={"drafter", "train"})
    settings_digest = digest([name, context.settings, settings])
    path = Path(context.recipe.output, "ablation", f"{settings_digest}.json")
    if not path.exists():
        result = train_arm(context, frozen_head=name == FROZEN_HEAD)
        write_json(path, {"arm": name, **result})
    return json.loads(path.read_text())


def main():
    """Train the arms, and print a row of a Markdown table as each one finishes."""
    contexts = arm_contexts(parse_arguments())
    prepare_shared_data(list(contexts.values()))
    print("| Arm | Reply tokens | Acceptance length | Gain (paired 95%) | Time |")
    print("|---|---|---|---|---|")
    baseline = None
    for name, context in contexts.items():
        result = arm_result(name, context)
        baseline = baseline or result
        acceptance_length = pooled_acceptance_length(result["rounds"])
        gain = paired_gain(baseline["rounds"], result["rounds"])
        time_ratio = result["seconds"] / baseline["seconds"]
        print(f"| {name} | {result['tokens']:,} | {acceptance_length:.3f} | {gain} | {time_ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
