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
from cases import write_target
from safetensors.torch import save_file
from steps import HERE, peer_python
from tables import print_table

from drafthead.cli.terminal import TerminalProgress
from drafthead.configs.loader import load_recipe
from drafthead.data.context import plan_data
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


def write_peer_case(plan, corpus, folder):
    """The cached features, end to end. A document's last token has none, as nothing follows it that could be taught."""
    recipe, target, documents = plan.recipe, plan.target.whole(), list(corpus)
    found = [corpus.batch([index], 1).features for index in range(len(corpus))]
    tensors = {name: torch.cat([getattr(own, name)[:-1] for own in documents]) for name in ("tokens", "supervised")}
    tensors["final"] = torch.cat([own.final for own in found])
    tensors["taps"] = torch.cat([torch.cat(list(own.taps.values()), dim=-1) for own in found])
    tensors["lengths"] = torch.tensor(corpus.lengths) - 1
    tensors["vocabulary"] = draft_vocabulary(documents, plan.drafter.vocab_size, recipe.drafter.vocab_size)
    case = {"folder": str(folder), "target": write_target(folder / "target", target), "depth": recipe.drafter.depth}
    case |= {"device": str(target.device), "precision": training_precision(recipe.train.precision, target.device)}
    save_file(tensors, folder / "features.safetensors")
    write_json(folder / "case.json", {"case": case, "steps": plan_steps(corpus.lengths, recipe.train)})


def train_peer(folder, rate):
    output = folder / f"speculators-{rate:g}"
    if not (output / "cost.json").exists():
        command = [peer_python("speculators"), HERE / "train_speculators.py", folder / "case.json", str(rate), output]
        subprocess.run(command, stdout=sys.stderr, check=True)
    return output / "0"


def train_ours(recipe, output):
    """In a folder of its own, on the run's data. Its time includes its initialisation and one validation."""
    if not (output / "cost.json").exists():
        shutil.rmtree(output, ignore_errors=True)  # a resumed training would seem cheaper than it is
        output.mkdir()
        RunFolder(output).data.symlink_to(RunFolder(recipe.output).data.resolve())
        plan, started = plan_data(recipe.changed(output=str(output))), time.process_time()
        steps = train(plan, progress=TerminalProgress()).training.steps
        write_json(output / "cost.json", {"steps": steps, "seconds": time.process_time() - started})
    return RunFolder(output).drafter


def cost(drafter):
    return json.loads((drafter.parent / "cost.json").read_text())


def scored(drafters, target, prompts):
    command = [sys.executable, "-m", "drafthead", "eval", *drafters, "--target", target, "--prompts", prompts]
    command += ["--turns", "1", "--accelerator", "H100", "--json"]  # naming one spares the timing of this device
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return found.get("drafters", [found])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2])
    given = parser.parse_args()
    plan = plan_data(load_recipe(given.recipe, [*OVERRIDES, *given.overrides]))
    data, recipe = prepare_data(plan, progress=TerminalProgress()), plan.recipe
    key = digest([plan.settings, recipe.model_dump(include={"drafter", "train"})])
    folder, model = Path(recipe.output, "quality", key).resolve(), recipe.target.model
    if not (folder / "case.json").exists():
        write_peer_case(plan, data.train, folder)
    same_tokens = train_ours(recipe, folder / "same-tokens")
    swept = [train_peer(folder, rate) for rate in given.rates]
    lengths = [own["acceptance_length"] for own in scored(swept, model, Path(recipe.output, "data/validation.jsonl"))]
    print_table([{"Rate": f"{a:g}", "Validation": f"{b:.3f}"} for a, b in zip(given.rates, lengths, strict=True)])
    peer = swept[lengths.index(max(lengths))]
    steps = int(cost(same_tokens)["steps"] * cost(peer)["seconds"] / cost(same_tokens)["seconds"])
    longer = recipe.changed(train=recipe.train.changed(max_steps=steps))
    same_time = train_ours(longer, folder / f"steps-{steps}")
    drafters = {peer.parent.name: peer, "drafthead, same tokens": same_tokens, "drafthead, same time": same_time}
    found = scored(list(drafters.values()), model, given.prompts)
    print(f"\n{data.counts.samples} conversations, {data.counts.supervised_tokens:,} reply tokens\n")
    print_table(
        [
            {
                "Drafter": name,
                "Steps": str(cost(drafter)["steps"]),
                "CPU seconds": f"{cost(drafter)['seconds']:.0f}",
                "Acceptance length": "{:.3f} ({:.2f} to {:.2f})".format(own["acceptance_length"], *own["ci95"]),
                "Gain (paired)": str(Gain(**own["gain"])) if own.get("gain") else "",
                "Accepted drafts": f"{(own['acceptance_length'] - 1) / (found[0]['acceptance_length'] - 1):.2f}x",
            }
            for (name, drafter), own in zip(drafters.items(), found, strict=True)
        ]
    )


if __name__ == "__main__":
    main()
