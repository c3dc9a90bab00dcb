"""python -m support.counted_step FOLDER CASES: count what a training step for Llama-3.1-8B asks of a device.

It runs on valueless simulated tensors, with the default recipe at depth 3.
Each case is a number of documents and their length.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoConfig

from drafthead.configs.loader import load_recipe
from drafthead.data.context import plan_data
from drafthead.models.device import free_memory, process
from drafthead.models.drafters.eagle3 import Eagle3
from drafthead.models.files.loading import from_config
from drafthead.models.target.model import Target
from drafthead.train import job
from drafthead.train.plan.estimate import estimate
from drafthead.train.trainer import Trainer
from support import simulated_cuda, tiny
from support.shapes import LLAMA_8B

STEPS = 3  # the second is counted: the first makes the optimiser's state, and the last has no next batch to upload


class Counted(Exception):
    pass


def recipe_for(folder, documents, length):
    """Return a recipe whose every step has so many documents of this length, with 70% of each in its reply."""
    reply = round(0.7 * length) - 1  # the template adds one token to a reply, and four to a prompt
    words = ([tiny.WORDS[i // 40], tiny.WORDS[i % 40]] for i in range(STEPS * documents))
    prompts = (f" {first} {second}" + " ban" * (length - reply - 7) for first, second in words)
    records = [{"prompt": prompt, "completion": " fin" * reply} for prompt in prompts]
    source = tiny.write_jsonl(folder / f"{documents}.jsonl", records)
    data = {"sources": [str(source)], "regenerate": False, "features": "live"}
    data |= {"validation_samples": 0, "held_out_samples": 0}
    train = {"batch_tokens": documents * length, "epochs": 1}
    recipe = {"target": {"model": str(folder)}, "data": data, "train": train, "tracking": {"wandb": "off"}}
    recipe["drafter"] = {"depth": 3}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"output": str(folder / f"run-{documents}")}))
    return load_recipe(folder / "recipe.yaml", [])


def count(target, recipe):
    """Return the counts of the second step of the product's own loop, beside the plan's figures."""
    train_step, found = Trainer._train_step, {}

    def counted_step(trainer, documents, *arguments):
        if trainer.position.step == 1:
            return train_step(trainer, documents, *arguments)
        torch.cuda.reset_peak_memory_stats()
        with simulated_cuda.counting() as tally:
            train_step(trainer, documents, *arguments)
        found.update(documents=len(documents), tokens=sum(trainer.lengths[index] for index in documents))
        found.update(launches=tally.launches, waits=list(tally.waits.elements()), flops=tally.flops)
        found.update(largest_mask=tally.largest_mask, peak=torch.cuda.max_memory_allocated())
        raise Counted

    no_first_weights = patch.object(Eagle3, "initialize")  # it solves equations, which takes values
    with patch.object(Trainer, "_train_step", counted_step), no_first_weights, suppress(Counted):
        job.train(plan_data(recipe, target))
    free_memory()
    training = estimate(recipe, "H100")["stages"]["training"]
    planned = training["bytes"] - training["parts"]["process"]
    return found | {"planned_peak": planned, "planned_flops": training["flops"] / STEPS}


def main(folder, cases):
    config = AutoConfig.for_model("llama", **LLAMA_8B)
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with process().device:
        model = from_config(config, dtype=torch.bfloat16)
    target = Target(model, tiny.tokenizer(), str(folder))
    print(json.dumps([count(target, recipe_for(folder, *case)) for case in cases]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
