"""python -m support.counted_step FOLDER CASES: count what a training step for Llama-3.1-8B asks of a device.

It runs on simulated tensors without values, with the default recipe at depth 3.
Each case is a number of documents, their length, and any overrides of that recipe.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import DEFAULT, patch

import torch
from transformers import AutoConfig

from drafthead.configs.loader import load_recipe
from drafthead.data.context import build_context
from drafthead.models.device import free_memory, process_state
from drafthead.models.drafters.registry import network_class
from drafthead.models.files.loading import from_config
from drafthead.models.target.model import Target
from drafthead.train import job
from drafthead.train.plan.estimate import estimate
from drafthead.train.trainer import Trainer
from support import simulated_cuda, tiny
from support.shapes import LLAMA_8B

STEPS = 3  # the second is counted: the first makes the optimizer's state, and the last has no next batch to upload
REPLY_SHARE = 0.7


class StepCounted(Exception):
    """Ends the training once its second step has been counted."""


def write_source(path, num_documents, length):
    """Write prompts that all differ, with answers, so that each makes a document of this length."""
    reply_words = round(REPLY_SHARE * length) - 1  # the template adds one token to a reply
    filler_words = length - reply_words - 7  # and four to a prompt, which begins with two words of its own
    records = []
    for number in range(num_documents):
        first, second = divmod(number, 40)
        prompt = f" {tiny.WORDS[first]} {tiny.WORDS[second]}" + " ban" * filler_words
        records.append({"prompt": prompt, "completion": " fin" * reply_words})
    return tiny.write_jsonl(path, records)


def recipe_for(folder, documents_per_step, length, *overrides):
    """Return a recipe whose every step has so many documents of this length."""
    source = write_source(folder / f"{documents_per_step}.jsonl", STEPS * documents_per_step, length)
    recipe = {
        "target": {"model": str(folder)},
        "data": {
            "sources": [str(source)],
            "regenerate": False,
            "features": "live",
            "validation_samples": 0,
            "held_out_samples": 0,
        },
        "drafter": {"depth": 3},
        "train": {"batch_tokens": documents_per_step * length, "epochs": 1},
        "tracking": {"wandb": "off"},
        "output": tempfile.mkdtemp(dir=folder),
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return load_recipe(folder / "recipe.yaml", overrides)


def count_step(target, recipe):
    """Return the counts of the second step of the product's own loop, beside the plan's figures."""
    train_step = Trainer._train_step
    counts = {}

    def counted_step(trainer, documents, *arguments):
        if trainer.position.step == 1:
            return train_step(trainer, documents, *arguments)
        torch.cuda.reset_peak_memory_stats()
        with simulated_cuda.counting() as tally:
            train_step(trainer, documents, *arguments)
        counts.update(
            documents=len(documents),
            tokens=sum(trainer.lengths[index] for index in documents),
            launches=tally.launches,
            waits=list(tally.waits.elements()),
            flops=tally.flops,
            largest_mask=tally.largest_mask,
            unfused_attention=tally.unfused_attention,
            peak=torch.cuda.max_memory_allocated(),
        )
        raise StepCounted

    context = build_context(recipe, target)
    # It solves equations, which takes values.
    skip_initialization = patch.multiple(network_class(context.drafter.method), initialize=DEFAULT, fit=DEFAULT)
    with patch.object(Trainer, "_train_step", counted_step), skip_initialization, suppress(StepCounted):
        job.train(context)
    free_memory()
    planned = estimate(recipe, "H100")["stages"]["training"]
    counts["planned_peak"] = planned["bytes"] - planned["parts"]["process"]
    counts["planned_flops"] = planned["flops"] / STEPS
    return counts


def main(folder, cases):
    """Print the counts of each case as JSON."""
    config = AutoConfig.for_model("llama", **LLAMA_8B)
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with process_state().device:
        model = from_config(config, dtype=torch.bfloat16)
    target = Target(model, tiny.tokenizer(), str(folder))
    print(json.dumps([count_step(target, recipe_for(folder, *case)) for case in cases]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
