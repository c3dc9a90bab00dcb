"""Whose EAGLE-3 is accepted more: drafthead's or speculators', each by its defaults and on the same features?

    python benchmarks/speed/quality.py RECIPE [key=value ...] --prompts FILE [--rates RATE ...]

The peer trains once at each rate, on the recipe's steps, and its best on the validation prompts is scored on --prompts
beside two of ours: one from the same steps, and one from as many steps as fit the peer's CPU time. Trainings are kept
in OUTPUT/quality, so the command resumes. It needs the peer: `sh scripts/install-peers.sh python3`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from cases import as_peers_store, write_target
from safetensors.torch import save_file
from steps import HERE, peer_python
from tables import print_table

from drafthead.cli.terminal import TerminalProgress
from drafthead.configs.loader import load_recipe
from drafthead.data.context import build_context
from drafthead.data.prepare import prepare_data
from drafthead.eval.acceptance.statistics import Gain
from drafthead.files import digest, write_json
from drafthead.models.device import training_precision
from drafthead.run_dir import RunFolder
from drafthead.train.initialize import draft_vocabulary
from drafthead.train.job import train
from drafthead.train.sampler import plan_steps

# One validation, at the end: the peer's time holds none.
OVERRIDES = ["drafter.method=eagle3", "data.features=cached", "train.save_every=1000000", "tracking.wandb=off"]


def write_peer_case(context, dataset, folder):
    """Write the cached features end to end. A document's last token has none, as nothing after it could be taught."""
    recipe = context.recipe
    target = context.target.whole()
    documents = list(dataset)
    tensors = {
        **as_peers_store([dataset.batch([index], 1).features for index in range(len(dataset))]),
        "tokens": torch.cat([document.tokens[:-1] for document in documents]),
        "supervised": torch.cat([document.supervised[:-1] for document in documents]),
        "lengths": torch.tensor(dataset.lengths) - 1,
        "vocabulary": draft_vocabulary(documents, context.drafter.vocab_size, recipe.drafter.vocab_size),
    }
    case = {
        "folder": str(folder),
        "target": write_target(folder / "target", target),
        "depth": recipe.drafter.depth,
        "device": str(target.device),
        "precision": training_precision(recipe.train.precision, target.device),
    }
    save_file(tensors, folder / "features.safetensors")
    write_json(folder / "case.json", {"case": case, "steps": plan_steps(dataset.lengths, recipe.train)})


def train_peer(folder, rate):
    """Train the peer at this learning rate, unless that is done, and return its drafter's folder."""
    output = folder / f"speculators-{rate:g}"
    if not (output / "cost.json").exists():
        command = [peer_python("speculators"), HERE / "train_speculators.py", folder / "case.json", str(rate), output]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return output / "0"


def train_ours(recipe, output):
    """Train on the run's data in a folder of its own. The time includes the initialisation and one validation."""
    if not (output / "cost.json").exists():
        shutil.rmtree(output, ignore_errors=True)  # a resumed training would seem cheaper than it is
        output.mkdir()
        RunFolder(output).data.symlink_to(RunFolder(recipe.output).data.resolve())
        context = build_context(recipe.changed(output=str(output)))
        started = time.process_time()
        steps = train(context, progress=TerminalProgress()).training.steps
        write_json(output / "cost.json", {"steps": steps, "seconds": time.process_time() - started})
    return RunFolder(output).drafter


def cost(drafter):
    """Return the steps and the CPU seconds that the drafter in this folder took."""
    return json.loads((drafter.parent / "cost.json").read_text())


def evaluate(drafters, target, prompts):
    """Return the JSON of each drafter's evaluation on the same replies."""
    command = [sys.executable, "-m", "drafthead", "eval", *drafters, "--target", target, "--prompts", prompts]
    command += ["--turns", "1", "--accelerator", "H100", "--json"]  # naming one spares the timing of this device
    output = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return output.get("drafters", [output])


def best_peer(recipe, folder, rates):
    """Train the peer at each rate, print how each does on the validation prompts, and return the best."""
    drafters = [train_peer(folder, rate) for rate in rates]
    evaluations = evaluate(drafters, recipe.target.model, Path(recipe.output, "data/validation.jsonl"))
    lengths = [evaluation["acceptance_length"] for evaluation in evaluations]
    print_table([{"Rate": f"{rate:g}", "Validation": f"{tau:.3f}"} for rate, tau in zip(rates, lengths, strict=True)])
    return drafters[lengths.index(max(lengths))]


def result_row(name, drafter, evaluation, peer_evaluation):
    """Return one drafter's row of the final table."""
    length = evaluation["acceptance_length"]
    low, high = evaluation["ci95"]
    return {
        "Drafter": name,
        "Steps": str(cost(drafter)["steps"]),
        "CPU seconds": f"{cost(drafter)['seconds']:.0f}",
        "Acceptance length": f"{length:.3f} ({low:.2f} to {high:.2f})",
        "Gain (paired)": str(Gain(**evaluation["gain"])) if evaluation.get("gain") else "",
        "Accepted drafts": f"{(length - 1) / (peer_evaluation['acceptance_length'] - 1):.2f}x",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2])
    args = parser.parse_args()
    context = build_context(load_recipe(args.recipe, [*OVERRIDES, *args.overrides]))
    recipe = context.recipe
    data = prepare_data(context, progress=TerminalProgress())
    key = digest([context.settings, recipe.model_dump(include={"drafter", "train"})])
    folder = Path(recipe.output, "quality", key).resolve()
    if not (folder / "case.json").exists():
        write_peer_case(context, data.train, folder)

    same_tokens = train_ours(recipe, folder / "same-tokens")
    peer = best_peer(recipe, folder, args.rates)
    steps = int(cost(same_tokens)["steps"] * cost(peer)["seconds"] / cost(same_tokens)["seconds"])
    same_time = train_ours(recipe.with_value("train.max_steps", steps), folder / f"steps-{steps}")

    drafters = {peer.parent.name: peer, "drafthead, same tokens": same_tokens, "drafthead, same time": same_time}
    evaluations = evaluate(list(drafters.values()), recipe.target.model, args.prompts)
    print(f"\n{data.counts.samples} conversations, {data.counts.supervised_tokens:,} reply tokens\n")
    rows = []
    for (name, drafter), evaluation in zip(drafters.items(), evaluations, strict=True):
        rows.append(result_row(name, drafter, evaluation, peer_evaluation=evaluations[0]))
    print_table(rows)


if __name__ == "__main__":
    main()
