"""`drafthead plan`: what a run will need in memory, disk and time, from its target's config alone."""

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from drafthead.configs.accelerators import ACCELERATORS, AcceleratorName
from drafthead.configs.engines import NAMES, Drafting, Serving
from drafthead.configs.schema import Engine, Recipe
from drafthead.data.feature_cache import AUTO_SHARE
from drafthead.data.store import Counts
from drafthead.errors import InputError
from drafthead.eval.costs import drafter_size
from drafthead.eval.roofline import BANDWIDTH_SHARE
from drafthead.layout import RunFolder
from drafthead.models.target_files import TargetFiles
from drafthead.train.blueprint import Blueprint, Machine
from drafthead.train.memory import Parts, data_memory, is_spread, needs_sharding, training_memory, written_at_once
from drafthead.train.utilization import Text, drafter_flops, pass_flops, target_flops

# Assumptions about transformers' eager code. Neither has been measured on an accelerator.
UTILIZATION = 0.35  # of its bfloat16 arithmetic
LAYER_SECONDS = 7e-4  # to launch one layer's kernels, which bounds a decoding step
TOKEN_BYTES = 5  # an id and a mask
COUNTS = (2, 4, 8, 16, 32, 64)  # of devices to suggest; a device map stays within one machine's eight


def estimate(
    recipe: Recipe, accelerator: AcceleratorName | None = None, devices: int = 1, reply_tokens: int | None = None
) -> dict[str, Any]:
    """The command's JSON. With no `accelerator` here or in the recipe, it is for this machine, and has no hours."""
    served = recipe.eval.accelerator
    name = accelerator or (served and ("H100" if ACCELERATORS[served].engine == "nxdi" else served))
    chip = ACCELERATORS[name] if name else None
    machine = Machine(str(name), torch.device("cuda"), chip.memory, chip) if chip else Machine.here(devices)
    files = TargetFiles(recipe.target.model, recipe.target.revision, recipe.target.trust_remote_code)
    run = replace(Blueprint.of(recipe, files, machine, reply_tokens), devices=devices)
    recipe, size, work, notes = run.recipe, run.size, run.work, [run.note]
    if (asked := accelerator or served) and ACCELERATORS[asked].engine == "nxdi":
        notes.append(f"{asked} serves drafters, but drafthead cannot train on it. This plan is for {name}.")
    free, features = _free_disk(run), recipe.data.features
    again = run.steps > run.steps_per_epoch or (recipe.data.regenerate and not recipe.data.server)
    small = sum(_cache(run).values()) <= AUTO_SHARE * free
    run = replace(run, cached=features == "cached" or (features == "auto" and small and again))
    asked_for = bool(recipe.train.fsdp) and devices > 1 and run.may_shard
    run = replace(run, fsdp=needs_sharding(run) if recipe.train.fsdp is None else asked_for)
    stages = {"data": _stage(run, data_memory, _data_work), "training": _stage(run, training_memory, _training_work)}
    return {
        "target": files.facts.model,
        "method": recipe.drafter.method,
        "device": {"name": machine.name, "count": devices, "bytes": round(machine.memory)},
        "features": "cached" if run.cached else "live",
        "fsdp": run.fsdp,
        "parameters": {
            "target": size.stored,
            "active": size.active + run.ends,
            "drafter": run.own,
            "trained": run.trained,
        },
        "tokens": work.train.model_dump(include={"samples", "tokens", "supervised_tokens"})
        | {"longest": work.longest, "steps": run.steps, "basis": work.basis},
        "stages": stages,
        "utilization": UTILIZATION if chip else None,
        "disk": _disk(run, free),
        "engines": {engine: _engine(run, engine) for engine in NAMES},
        "notes": list(filter(None, notes)),
    }


def _stage(
    run: Blueprint, memory: Callable[[Blueprint], Parts], work: Callable[[Blueprint], tuple[float, float]]
) -> dict[str, Any]:
    parts, fits, (flops, waiting), chip = memory(run), _fits(run, memory), work(run), run.machine.chip
    ranks = run.ranks if memory is training_memory else 1 if is_spread(run) else run.devices
    hours = (flops / (UTILIZATION * chip.flops) + waiting) / ranks / 3600 if chip else None
    cures = [] if fits else list(_cures(run, memory))
    return {"bytes": sum(parts.values()), "parts": parts, "fits": fits, "cures": cures, "flops": flops, "hours": hours}


def _fits(run: Blueprint, memory: Callable[[Blueprint], Parts]) -> bool:
    return sum(memory(run).values()) <= run.machine.memory


def _cures(run: Blueprint, memory: Callable[[Blueprint], Parts]) -> Iterator[str]:
    """Each change that would make the stage fit, alone or else with activation checkpointing."""
    recipe = run.recipe

    def target(**keys: str | None) -> Blueprint:
        return replace(run, fsdp=False, recipe=recipe.changed(target=recipe.target.changed(**keys)))

    ladders = [
        {"": run},
        {
            f"data.features=cached ({sum(_cache(run).values()) / 1e9:,.0f} GB of disk)": replace(
                run, cached=True, fsdp=False
            )
        },
    ]
    if not (recipe.train.joint or recipe.target.adapter or recipe.train.fsdp):
        ladders += [{f"target.quantization={kind}": target(quantization=kind) for kind in ("8bit", "4bit")}]
    if run.machine.device.type == "cuda":  # more ranks on one CPU bring no more memory
        ranked, mapped = replace(target(device_map=None), fsdp=True), target(device_map="auto")
        sharding = run.may_shard and memory is training_memory
        ladders += [
            {f"train.fsdp=true on {count} devices": replace(ranked, devices=count) for count in COUNTS if sharding},
            {f"target.device_map=auto on {count} devices": replace(mapped, devices=count) for count in COUNTS[:3]},
        ]
    for ladder in ladders:
        for lean, (name, other) in product((False, True), ladder.items()):
            train = recipe.train.changed(activation_checkpointing=lean or recipe.train.activation_checkpointing)
            if _fits(replace(other, recipe=other.recipe.changed(train=train)), memory):
                yield " with ".join(filter(None, [name, "train.activation_checkpointing=true" * lean]))
                break


def _text(counts: Counts) -> Text:
    return Text(counts.tokens, counts.supervised_tokens, counts.tokens / max(1, counts.samples))


def _data_work(run: Blueprint) -> tuple[float, float]:
    """Its FLOPs, and the seconds in which decoding waits for memory or for launches."""
    data, work, size, chip = run.recipe.data, run.work, run.size, run.machine.chip
    written = work.train + work.validation if data.regenerate and not data.server else work.validation
    read = work.train + work.validation if run.cached else written
    rows = written_at_once(run)
    held = (size.body + size.experts + size.head + rows * work.longest / 2 * size.cached) * run.value_bytes
    step = max(size.layers * LAYER_SECONDS, held / (BANDWIDTH_SHARE * chip.bandwidth)) if chip else 0
    steps = math.ceil(written.samples / rows) * work.turns * data.max_new_tokens  # a batch waits for its longest reply
    return pass_flops(size, _text(read)) + 2 * size.head * written.supervised_tokens, steps * step


def _training_work(run: Blueprint) -> tuple[float, float]:
    train, text = run.recipe.train, _text(run.work.train)
    own = drafter_flops(run.drafter, run.depth, run.taught, run.size.width, text)
    target = target_flops(run.size, text, not run.cached, bool(train.joint))
    if train.activation_checkpointing:  # one more forward pass, which is about a third of the drafter's work
        own, target = own * 4 / 3, target + bool(train.joint) * pass_flops(run.size, text)
    return run.steps / run.steps_per_epoch * (own + target), 0


def _cache(run: Blueprint) -> dict[str, int]:
    counts = run.work.train + run.work.validation
    return {"features": (counts.tokens - counts.samples) * run.feature_bytes, "ends": run.ends * run.value_bytes}


def _disk(run: Blueprint, free: int) -> dict[str, Any]:
    train, drafter = run.recipe.train, run.drafter
    buffers = sum(tensor.nbytes for name, tensor in drafter.named_buffers() if "." not in name)
    checkpoint = 4 * (run.trained + run.moments) + buffers
    most = min(train.keep_checkpoints + 2, math.ceil(run.steps / train.save_every))  # the best, and one being saved
    merged = run.size.stored * run.value_bytes * bool(train.joint or run.recipe.target.adapter)
    lent = run.ends * run.value_bytes * bool(drafter.config.layer)  # NxDI wants copies of what EAGLE borrows
    # A draft model's LoRA is merged into it, and the target's is stored beside the drafter.
    lora, engines = run.adapter - run.trained * bool(train.lora), run.recipe.export.engines
    parts = {
        "tokens": TOKEN_BYTES * (run.work.train.tokens + run.work.validation.tokens),
        **{name: size * run.cached for name, size in _cache(run).items()},
        "checkpoints": most * checkpoint,
        "drafter": 4 * (run.own + lora) + buffers,
        "exports": sum(
            4 * (drafter_size(drafter, one).stored + lora) + merged + lent * (one == "nxdi") for one in engines
        ),
    }
    total = sum(parts.values())
    return {"bytes": total, "parts": parts, "checkpoint": checkpoint, "free": free, "fits": total <= free}


def _free_disk(run: Blueprint) -> int:
    """With what the run has written already, which the plan counts again."""
    folder = RunFolder(run.recipe.output)
    nearest = next(path for path in (folder.root, *folder.root.resolve().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file", "Pass output=A_FOLDER.")
    written = [path for part in (folder.data, folder.checkpoints) for path in part.rglob("*") if path.is_file()]
    return shutil.disk_usage(nearest).free + sum(path.stat().st_size for path in written)


def _engine(run: Blueprint, engine: Engine) -> dict[str, Any]:
    recipe, config, sampled = run.recipe, run.drafter.config, run.recipe.generation.temperature > 0
    rule = sampled, Drafting(sampled=sampled and recipe.eval.drafts == "sampled")
    serving = Serving(engine, recipe.export, config.method, run.files.facts, config.shape, *rule)
    obstacle = serving.obstacle(continued=bool(recipe.drafter.init))
    return {"serves": obstacle is None, "chosen": engine in recipe.export.engines, "reason": obstacle and str(obstacle)}
