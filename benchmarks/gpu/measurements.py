"""Time drafthead's own training, writing of replies and verification of drafts on this GPU.

Each measurement takes the command line of `run.py` as `args`, and returns its part of the JSON file.
"""

import json
import random
import shutil
import time
from typing import NamedTuple

import torch
from inputs import FIRST_WORD_ID

from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.prepare import prepare_data
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.eval.speedup.cost_model import Pass
from drafthead.eval.speedup.roofline import Roofline
from drafthead.eval.speedup.timing import Timing
from drafthead.models.costs.sizes import model_size, served_drafter_size
from drafthead.models.decoding.batch import DecodingBatch
from drafthead.models.drafters.registry import build, configure
from drafthead.models.target.batching import PACKED
from drafthead.run_dir import RunFolder
from drafthead.train import job
from drafthead.train.plan.estimate import estimate
from drafthead.train.warm_start import plan_run


class StepTotals(NamedTuple):
    """The work and the time of several training steps together."""

    steps: int
    tokens: int
    flops: float
    seconds: float


def measure_training(folder, features, args):
    """Train the method with its defaults, and return its speed and memory beside those that `drafthead plan` gives.

    `folder` holds the target and the conversations, and `features` is "live" or "cached". The first half of the steps
    warms the device up, and the second is timed.
    """
    recipe = _write_recipe(folder, features, args)
    try:
        context = plan_run(recipe)
        is_cached = not prepare_data(context).hidden_states.runs_target
        if is_cached:
            context.target.release()  # its weights would count in the peak, though training does not need them
        torch.cuda.reset_peak_memory_stats()
        job.train(context)
        peak_bytes = torch.cuda.max_memory_allocated()
        plan = estimate(recipe, args.data_sheet)
        metrics_lines = RunFolder(recipe.output).metrics.read_text().splitlines()
    finally:
        shutil.rmtree(folder / "run", ignore_errors=True)

    timed = _second_half([json.loads(line) for line in metrics_lines])
    share_of_peak = None
    if args.data_sheet:
        share_of_peak = timed.flops / timed.seconds / ACCELERATORS[args.data_sheet].flops
    planned_stage = plan["stages"]["training"]
    return {
        "features": "cached" if is_cached else "live",
        "packed": None if is_cached else context.target.loaded().batching is PACKED,
        "tokens_per_second": timed.tokens / timed.seconds,
        "planned_tokens_per_second": _planned_tokens_per_second(plan, timed),
        "share_of_peak": share_of_peak,
        "peak_bytes": peak_bytes,
        "planned_bytes": planned_stage["bytes"] - planned_stage["parts"]["process"],  # torch does not count CUDA's own
    }


def measure_replies(target, args):
    """Write greedy replies to random prompts, and return how fast that was."""
    rng = random.Random(0)
    word_ids = range(FIRST_WORD_ID, len(target.embedding))
    requests = []
    for _ in range(args.prompts):
        prompt = rng.choices(word_ids, k=rng.randint(16, 128))
        # A random target hardly ever stops, so each reply gets a limit of its own, to make their lengths uneven.
        requests.append(Request(prompt, max_new_tokens=rng.randint(2, args.new_tokens)))

    generator = LocalGenerator(target, GenerationSettings())
    generator.write([Request(requests[0].prompt, max_new_tokens=4)])  # a warm-up
    started = time.perf_counter()
    replies = generator.write(requests)
    seconds = time.perf_counter() - started

    num_tokens = sum(len(reply.tokens) for reply in replies)
    return {
        "replies": len(replies),
        "mean_tokens": num_tokens / len(replies),
        "replies_per_second": len(replies) / seconds,
        "tokens_per_second": num_tokens / seconds,
        "fused": not DecodingBatch(target, taps=()).masked,
    }


def measure_verification(target, args):
    """Return the time of the target's pass over a chain of drafts, beside the roofline's estimate of it.

    There is a row for each batch size that fits and each depth. Depth 0 is a step of plain decoding.
    """
    drafter = build(configure(DrafterSettings(), target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    timing = Timing(target, drafter, GenerationSettings(), args.length)
    roofline = None
    if args.data_sheet:
        drafter_size = served_drafter_size(drafter, reduced_head=True)
        roofline = Roofline(ACCELERATORS[args.data_sheet], model_size(target.model), drafter_size, args.length)

    rows = []
    for batch_size in args.batches:
        if batch_size > timing.max_concurrency:
            continue
        passes = {depth: _verification_pass(batch_size, args.length, depth) for depth in (0, *args.depths)}
        measured_seconds = timing.seconds(passes.values())
        estimated_seconds = roofline.seconds(passes.values()) if roofline else {}
        for depth, forward in passes.items():
            row = {
                "batch": batch_size,
                "depth": depth,
                "seconds": measured_seconds[forward],
                "model_seconds": estimated_seconds.get(forward),
            }
            rows.append(row)
    return rows


def _write_recipe(folder, features, args):
    """Write the recipe of a short run that logs every step, and return it as loaded."""
    sections = {
        "target": {"model": str(folder / "target")},
        "data": {
            "sources": [str(folder / "conversations.jsonl")],
            "regenerate": False,
            "features": features,
            "validation_samples": 0,
            "held_out_samples": 0,
        },
        "drafter": {"method": args.method},
        "train": {"max_steps": args.steps, "batch_tokens": args.batch_tokens, "log_every": 1},
        "tracking": {"wandb": "off"},
        "output": str(folder / "run"),
    }
    path = folder / "recipe.yaml"
    path.write_text(json.dumps(sections))  # JSON is valid YAML
    return load_recipe(path)


def _second_half(metrics_by_step):
    """Return the totals of the second half of the steps."""
    halfway = _first_steps(metrics_by_step, len(metrics_by_step) // 2)
    end = _first_steps(metrics_by_step, len(metrics_by_step))
    return StepTotals(
        steps=end.steps - halfway.steps,
        tokens=end.tokens - halfway.tokens,
        flops=end.flops - halfway.flops,
        seconds=end.seconds - halfway.seconds,
    )


def _first_steps(metrics_by_step, num_steps):
    """Return the totals of the first `num_steps` steps."""
    metrics = metrics_by_step[num_steps - 1]  # its tokens are a sum, and its rates are means, since the first step
    seconds = metrics["tokens"] / metrics["tokens_per_second"]
    flops = metrics["flops_per_second"] * seconds
    return StepTotals(steps=num_steps, tokens=metrics["tokens"], flops=flops, seconds=seconds)


def _planned_tokens_per_second(plan, timed):
    """Return the plan's speed for steps as large as the timed ones. Without a data sheet, a plan has none."""
    hours = plan["stages"]["training"]["hours"]
    if hours is None:
        return None
    num_tokens = plan["tokens"]["steps"] * timed.tokens / timed.steps
    return num_tokens / hours / 3600


def _verification_pass(batch_size, context_length, depth):
    num_tokens = depth + 1  # the last accepted token, and the drafts
    return Pass.of_target(
        num_sequences=batch_size, context_length=context_length, num_tokens=num_tokens, num_scored=num_tokens
    )
