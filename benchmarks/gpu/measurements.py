"""The product's own training, writing and verification, timed on this GPU."""

import json
import random
import shutil
import time

import torch

from drafthead.configs.accelerators import ACCELERATORS
from drafthead.configs.loader import load_recipe
from drafthead.configs.sections.drafter import DrafterSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.prepare import prepare_data
from drafthead.data.regenerate.local import LocalGenerator, Request
from drafthead.eval.speedup.cost_model import TARGET, Pass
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


def training(folder, features, given):
    """Train EAGLE-3 with the defaults. The first half of the steps warms the device up, and the second is timed."""
    data = {"sources": [str(folder / "conversations.jsonl")], "regenerate": False, "features": features}
    keys = {
        "target": {"model": str(folder / "target")},
        "data": data | {"validation_samples": 0, "held_out_samples": 0},
        "train": {"max_steps": given.steps, "batch_tokens": given.batch_tokens, "log_every": 1},
        "tracking": {"wandb": "off"},
        "output": str(folder / "run"),
    }
    (folder / "recipe.yaml").write_text(json.dumps(keys))
    recipe = load_recipe(folder / "recipe.yaml", [])
    try:
        plan = plan_run(recipe)
        cached = not prepare_data(plan).hidden_states.runs_target
        if cached:
            plan.target.release()
        torch.cuda.reset_peak_memory_stats()
        job.train(plan)
        peak, planned = torch.cuda.max_memory_allocated(), estimate(recipe, given.data_sheet)
        lines = list(map(json.loads, RunFolder(recipe.output).metrics.read_text().splitlines()))
    finally:
        shutil.rmtree(folder / "run", ignore_errors=True)
    halfway, end = map(totals, (lines[len(lines) // 2 - 1], lines[-1]))
    tokens, flops, seconds = (after - before for before, after in zip(halfway, end, strict=True))
    stage = planned["stages"]["training"]
    planned_tokens = planned["tokens"]["steps"] * tokens / (len(lines) - len(lines) // 2)
    return {
        "features": "cached" if cached else "live",
        "packed": None if cached else plan.target.loaded().batching is PACKED,
        "tokens_per_second": tokens / seconds,
        "planned_tokens_per_second": stage["hours"] and planned_tokens / stage["hours"] / 3600,
        "share_of_peak": given.data_sheet and flops / seconds / ACCELERATORS[given.data_sheet].flops,
        "peak_bytes": peak,
        "planned_bytes": stage["bytes"] - stage["parts"]["process"],  # torch does not count CUDA's own
    }


def totals(line):
    """Return the tokens, FLOPs and seconds of all steps up to a logged one. Its rates are means since the start."""
    seconds = line["tokens"] / line["tokens_per_second"]
    return line["tokens"], line["flops_per_second"] * seconds, seconds


def replies(target, given):
    """Write greedy replies. A random target hardly ever stops, so each has a limit of its own, to make them uneven."""
    rng = random.Random(0)
    requests = [
        Request(rng.choices(range(2, len(target.embedding)), k=rng.randint(16, 128)), rng.randint(2, given.new_tokens))
        for _ in range(given.prompts)
    ]
    writer = LocalGenerator(target, GenerationSettings())
    writer.write([Request(requests[0].prompt, 4)])  # a warm-up
    started = time.perf_counter()
    written = writer.write(requests)
    seconds, tokens = time.perf_counter() - started, sum(len(reply.tokens) for reply in written)
    return {
        "replies": len(written),
        "mean_tokens": tokens / len(written),
        "replies_per_second": len(written) / seconds,
        "tokens_per_second": tokens / seconds,
        "fused": not DecodingBatch(target, ()).masked,
    }


def verification(target, given):
    """Time the target's pass over a chain of drafts, beside the speed-up model's figure. Depth 0 is a plain step."""
    drafter = build(configure(DrafterSettings(), target.identity, target.layer_config))
    drafter.tie_to_target(target.embedding, target.teacher.weight)
    timing, sizes = Timing(target, drafter, GenerationSettings(), given.length), model_size(target.model)
    model = given.data_sheet and Roofline(
        given.data_sheet, sizes, served_drafter_size(drafter, reduced_head=True), given.length
    )
    rows = []
    for batch in (batch for batch in given.batches if batch <= timing.max_concurrency):
        passes = {depth: Pass(TARGET, batch, given.length, depth + 1, depth + 1) for depth in (0, *given.depths)}
        measured, modelled = timing.seconds(passes.values()), model.seconds(passes.values()) if model else {}
        rows += [
            {"batch": batch, "depth": depth, "seconds": measured[one], "model_seconds": modelled.get(one)}
            for depth, one in passes.items()
        ]
    return rows
