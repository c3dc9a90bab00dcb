"""Whose drafter is accepted more: drafthead's or speculators', each by its defaults and on the same features?

    python benchmarks/speed/quality.py RECIPE [key=value ...] --prompts FILE [--rates RATE ...]

The recipe's method may be eagle3, dflash or dspark. The peer's block drafter gets the recipe's layers, taps, depth,
anchors and Markov rank.

The peer trains once at each learning rate, on the recipe's steps. Its best drafter on the first 64 validation
prompts, at depth 3, is then scored on --prompts beside two of drafthead's: one trained on the same steps, and one for
as many epochs on half of the conversations. Replies that loop are left out. train.seed seeds all three.

If drafthead's is trained already, give that run's recipe.yaml and --peer-only. It then names the peer's best drafter,
for `drafthead eval` to score. --steps shortens the peer's trainings, to find its rate more cheaply.

Trainings are kept in OUTPUT/quality, so the command resumes. It needs the peer: `sh scripts/install-peers.sh python3`.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

from cases import block_shape, join_features, write_target
from safetensors.torch import save_file
from steps import HERE, trainer_python
from tables import print_table
from worker import Case

from drafthead.cli.terminal import TerminalProgress
from drafthead.configs.loader import load_recipe
from drafthead.data.context import build_context
from drafthead.data.prepare import prepare_data
from drafthead.errors import InputError
from drafthead.eval.acceptance.statistics import Gain
from drafthead.files import digest, write_json
from drafthead.models.device import training_precision
from drafthead.run_dir import RunFolder
from drafthead.train.initialize import draft_vocabulary
from drafthead.train.job import train
from drafthead.train.sampler import plan_steps

# The large save_every leaves one validation, at the end, as the peer's time includes none.
OVERRIDES = ["data.features=cached", "train.save_every=1000000", "tracking.wandb=off"]
BLOCK_METHODS = ("dflash", "dspark")
METHODS = ("eagle3", *BLOCK_METHODS)
# The peer's rate is chosen on a short evaluation, because a block drafter takes a pass for each depth.
CHOICE_PROMPTS = 64
CHOICE_DEPTH = 3


def write_peer_case(context, dataset, folder):
    """Write the plan of the steps for the peer, and each of their documents with its cached features.

    A document's last token is left out. It has no features, as there is nothing after it to predict.
    """
    recipe = context.recipe
    target = context.target.whole()
    config = context.drafter
    case = {
        "folder": str(folder),
        "target": write_target(folder / "target", target),
        "depth": recipe.drafter.depth,
        "device": str(target.device),
        "precision": training_precision(recipe.train.precision, target.device),
        "block": block_shape(config) if config.method in BLOCK_METHODS else None,
    }
    steps = plan_steps(dataset.lengths, recipe.train)
    for index in sorted(set().union(*steps)):
        document = dataset[index]
        features = join_features([dataset.batch([index], depth=1).features], config.taps)
        tensors = {"tokens": document.tokens[:-1], "supervised": document.supervised[:-1], **features}
        save_file(tensors, Case(**case).document_file(index))
    vocabulary = draft_vocabulary(dataset, config.vocab_size, config.loss_vocab_size(recipe.drafter))
    save_file({"vocabulary": vocabulary}, folder / "features.safetensors")
    write_json(folder / "plan.json", {"case": case, "steps": steps, "seed": recipe.train.seed})


def train_peer(folder, rate, num_steps):
    """Train the peer at this learning rate, unless that is done, and return its drafter's folder."""
    output = folder / f"speculators-{rate:g}-{num_steps}-steps"
    if not (output / "cost.json").exists():
        script = HERE / "train_speculators.py"
        command = [trainer_python("speculators"), script, folder / "plan.json", str(rate), str(num_steps), output]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return output / "0"  # its checkpointer names the folder after the epoch


def train_ours(recipe, output):
    """Train drafthead's drafter in `output` on the run's replies, unless that is done, and return the drafter's folder.

    The time that is saved with it includes the initialisation and one validation.
    """
    if not (output / "cost.json").exists():
        shutil.rmtree(output, ignore_errors=True)  # a resumed training would seem cheaper than it is
        replies = recipe.data.folder or str(RunFolder(recipe.output).data)
        context = build_context(recipe.with_value("data.folder", replies).changed(output=str(output)))
        prepare_data(context, progress=TerminalProgress())
        started = time.process_time()
        steps = train(context, progress=TerminalProgress()).training.steps
        seconds = time.process_time() - started
        write_json(output / "cost.json", {"steps": steps, "seconds": seconds})
    return RunFolder(output).drafter


def read_cost(drafter):
    """Return the steps and the CPU seconds that the drafter in this folder took."""
    return json.loads((drafter.parent / "cost.json").read_text())


def evaluate(drafters, target, prompts, options=()):
    """Return each drafter's score on the same replies, without those that loop."""
    command = [sys.executable, "-m", "drafthead", "eval", *drafters, "--target", target, "--prompts", prompts]
    command += ["--turns", "1", "--accelerator", "H100", "--json"]  # naming one spares the timing of this device
    process = subprocess.run([*command, *options], stdout=subprocess.PIPE, check=True)
    output = json.loads(process.stdout)
    evaluations = output.get("drafters", [output])  # a single drafter's evaluation is not put in a list
    return [evaluation["without_loops"] or evaluation for evaluation in evaluations]


def best_peer(recipe, folder, rates, num_steps):
    """Train the peer at each rate, and return the best. If there are several, it prints their validation scores."""
    drafters = [train_peer(folder, rate, num_steps) for rate in rates]
    if len(drafters) == 1:
        return drafters[0]
    options = ["--limit", str(CHOICE_PROMPTS), "--depth", str(min(CHOICE_DEPTH, recipe.drafter.depth))]
    evaluations = evaluate(drafters, recipe.target.model, Path(recipe.output, "data/validation.jsonl"), options)
    lengths = [evaluation["acceptance_length"] for evaluation in evaluations]
    rows = [{"Rate": f"{rate:g}", "Validation": f"{length:.3f}"} for rate, length in zip(rates, lengths, strict=True)]
    print_table(rows)
    return drafters[lengths.index(max(lengths))]


def result_row(name, drafter, evaluation, peer_evaluation):
    """Return one drafter's row of the final table."""
    length = evaluation["acceptance_length"]
    low, high = evaluation["ci95"]
    cost = read_cost(drafter)
    # One token of each round is the target's own, and the rest are accepted drafts.
    accepted_drafts = length - 1
    peer_accepted_drafts = peer_evaluation["acceptance_length"] - 1
    return {
        "Drafter": name,
        "Steps": str(cost["steps"]),
        "CPU seconds": f"{cost['seconds']:.0f}",
        "Acceptance length": f"{length:.3f} ({low:.2f} to {high:.2f})",
        "Gain (paired)": str(Gain(**evaluation["gain"])) if evaluation.get("gain") else "",
        "Accepted drafts": f"{accepted_drafts / peer_accepted_drafts:.2f}x",
    }


def parse_args():
    """Return the command line's arguments."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    ending = parser.add_mutually_exclusive_group(required=True)
    ending.add_argument("--prompts", help="the prompts of the final table")
    ending.add_argument("--peer-only", action="store_true", help="stop once the peer's drafter is chosen")
    parser.add_argument("--steps", type=int, help="with --peer-only, train on only so many of the recipe's steps")
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2], help="the peer's learning rates")
    args = parser.parse_args()
    if args.steps is not None and (args.steps < 1 or not args.peer_only):
        parser.error("--steps takes a positive number, and needs --peer-only. To shorten both, set train.max_steps")
    if not trainer_python("speculators").exists():
        parser.error("speculators is not installed: run `sh scripts/install-peers.sh python3`")
    return args


def main():
    """Train the peer's drafters and drafthead's, and print how each is accepted."""
    args = parse_args()
    context = build_context(load_recipe(args.recipe, [*OVERRIDES, *args.overrides]))
    recipe = context.recipe
    if recipe.drafter.method not in METHODS:
        raise InputError(
            f"{recipe.drafter.method} is not compared", f"Set drafter.method to one of {', '.join(METHODS)}."
        )
    data = prepare_data(context, progress=TerminalProgress())
    settings_digest = digest([context.settings, recipe.model_dump(include={"drafter", "train"})])
    folder = Path(recipe.output, "quality", settings_digest).resolve()
    if not (folder / "plan.json").exists():
        write_peer_case(context, data.train, folder)

    num_steps = len(plan_steps(data.train.lengths, recipe.train)[: args.steps])
    peer = best_peer(recipe, folder, args.rates, num_steps)
    peer_cost = read_cost(peer)
    if args.peer_only:
        print(f"{peer}: {peer_cost['steps']} steps in {peer_cost['seconds']:.0f} CPU seconds")
        return

    same_tokens = train_ours(recipe, folder / "same-tokens")
    half = recipe.with_value("data.max_samples", data.counts.samples // 2)
    half = half.with_value("train.max_steps", recipe.train.max_steps and math.ceil(recipe.train.max_steps / 2))
    half_tokens = train_ours(half, folder / "half-tokens")

    drafters = {peer.parent.name: peer, "drafthead, same tokens": same_tokens, "drafthead, half": half_tokens}
    options = ["--max-new-tokens", str(recipe.data.max_new_tokens), "--output", folder / "scores"]
    evaluations = evaluate(list(drafters.values()), recipe.target.model, args.prompts, options)
    print(f"\n{data.counts.samples} conversations, {data.counts.supervised_tokens:,} reply tokens\n")
    rows = []
    for (name, drafter), evaluation in zip(drafters.items(), evaluations, strict=True):
        rows.append(result_row(name, drafter, evaluation, peer_evaluation=evaluations[0]))
    print_table(rows)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
