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
from drafthead.configs.schema import Recipe
from drafthead.configs.sections.export import Engine
from drafthead.data.hidden_states.cache_choice import AUTO_SHARE
from drafthead.data.hidden_states.speeds import MATMUL_SHARE, Speeds, host_memory
from drafthead.errors import InputError
from drafthead.models.costs.flops import matmul_flops
from drafthead.models.costs.sizes import drafter_size
from drafthead.models.device import target_dtype
from drafthead.models.target.files import TargetFiles
from drafthead.run_dir import RunFolder
from drafthead.train.plan.duration import UTILIZATION, Duration, cache_case, data_duration, training_duration
from drafthead.train.plan.memory import Parts, data_memory, needs_sharding, training_memory
from drafthead.train.plan.meta_run import Machine, MetaRun

DISK_SPEED = 1e9  # bytes a second, for all ranks together, unless it is given: that of a good network disk
TOKEN_BYTES = 5  # an id and a mask
SHOWN_KEYS = (
    *("data.max_length", "data.max_new_tokens", "eval.max_new_tokens"),
    *("drafter.depth", "train.unroll_depth", "drafter.vocab_size"),
    *("train.learning_rate", "train.batch_tokens", "train.optimizer"),
)
COUNTS = (2, 4, 8, 16, 32, 64)  # of devices to suggest; a device map stays within one machine's eight


def estimate(
    recipe: Recipe,
    accelerator: AcceleratorName | None = None,
    devices: int = 1,
    reply_tokens: int | None = None,
    disk_speed: float | None = None,
) -> dict[str, Any]:
    """The command's JSON. With no `accelerator` here or in the recipe, it is for this machine, and has no hours."""
    served = None if recipe.eval.accelerator == "local" else recipe.eval.accelerator
    name = accelerator or (served and ("H100" if ACCELERATORS[served].engine == "nxdi" else served))
    chip = ACCELERATORS[name] if name else None
    machine = Machine(str(name), torch.device("cuda"), chip.memory, chip) if chip else Machine.here(devices)
    files = TargetFiles(recipe.target.model, recipe.target.revision, recipe.target.trust_remote_code)
    files.require_loadable(read_headers=False)
    run = replace(MetaRun.of(recipe, files, machine, reply_tokens), devices=devices)
    recipe, size, work, notes = run.recipe, run.size, run.work, [run.note]
    if (asked := accelerator or served) and ACCELERATORS[asked].engine == "nxdi":
        notes.append(f"{asked} serves drafters, but drafthead cannot train on it. This plan is for {name}.")
    free, speeds = _free_disk(run), _speeds(run, disk_speed or DISK_SPEED)
    run = replace(run, cached=_is_cached(run, free, speeds))
    asked_for = bool(recipe.train.fsdp) and devices > 1 and run.may_shard
    run = replace(run, fsdp=needs_sharding(run) if recipe.train.fsdp is None else asked_for)
    stages = {
        "data": _stage(run, data_memory, data_duration(run, speeds)),
        "training": _stage(run, training_memory, training_duration(run, speeds)),
    }
    notes.append(_server_advice(run, stages))
    notes.append(work.note)  # last, where it is seen
    return {
        "target": files.facts.model,
        "method": recipe.drafter.method,
        "settings": {key: recipe.value(key) for key in SHOWN_KEYS},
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
        | {"longest": work.longest, "too_long": work.too_long, "steps": run.steps, "basis": work.basis},
        "stages": stages,
        "utilization": UTILIZATION if chip else None,
        "disk": _disk(run, free) | {"speed": speeds.read},
        "engines": {engine: _engine(run, engine) for engine in NAMES},
        "notes": list(filter(None, notes)),
    }


def _speeds(run: MetaRun, disk_speed: float) -> Speeds:
    """A plan writes nothing, so it cannot measure the disk as a run does."""
    device, chip = run.machine.device, run.machine.chip
    if chip:
        flops = UTILIZATION * chip.flops
    else:
        flops = MATMUL_SHARE * matmul_flops(device, target_dtype(run.recipe.target.dtype, device))
    flops *= run.ranks if device.type == "cuda" else 1  # ranks on a CPU share it
    return Speeds(flops=flops, write=disk_speed, read=disk_speed, host_memory=host_memory())


def _is_cached(run: MetaRun, free: int, speeds: Speeds) -> bool:
    if (features := run.recipe.data.features) != "auto":
        return features == "cached"
    case, has_room = cache_case(run), sum(_cache(run).values()) <= AUTO_SHARE * free
    return has_room and (case.is_faster(speeds) if case.needs_speeds else case.saves_passes)


def _stage(run: MetaRun, memory: Callable[[MetaRun], Parts], duration: Duration) -> dict[str, Any]:
    parts, fits = memory(run), _fits(run, memory)
    hours = {cause: seconds / 3600 for cause, seconds in duration.seconds.items() if seconds}
    return {
        "bytes": sum(parts.values()),
        "parts": parts,
        "fits": fits,
        "cures": [] if fits else list(_cures(run, memory)),
        "flops": duration.flops,
        "hours": sum(hours.values()) if run.machine.chip else None,
        "hours_by_cause": hours,
    }


def _server_advice(run: MetaRun, stages: dict[str, Any]) -> str | None:
    """Recommend a server if the target's own writing would take most of the hours."""
    writing, total = stages["data"]["hours_by_cause"].get("replies", 0), sum(s["hours"] or 0 for s in stages.values())
    if run.recipe.data.server or not run.recipe.data.regenerate or writing <= total / 2:
        return None
    return (
        f"Writing replies would take {writing:,.2f} of the {total:,.2f} hours. A serving engine writes them faster: "
        "serve the target, for example with vLLM, and set data.server to its URL."
    )


def _fits(run: MetaRun, memory: Callable[[MetaRun], Parts]) -> bool:
    return sum(memory(run).values()) <= run.machine.memory


def _cures(run: MetaRun, memory: Callable[[MetaRun], Parts]) -> Iterator[str]:
    """Each change that would make the stage fit, alone or else with activation checkpointing."""
    recipe = run.recipe

    def target(**keys: str | None) -> MetaRun:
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


def _cache(run: MetaRun) -> dict[str, int]:
    counts = run.work.train + run.work.validation
    return {"features": (counts.tokens - counts.samples) * run.feature_bytes, "ends": run.ends * run.value_bytes}


def _disk(run: MetaRun, free: int) -> dict[str, Any]:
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


def _free_disk(run: MetaRun) -> int:
    """With what the run has written already, which the plan counts again."""
    folder = RunFolder(run.recipe.output)
    nearest = next(path for path in (folder.root, *folder.root.resolve().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file", "Pass output=A_FOLDER.")
    written = [path for part in (folder.data, folder.checkpoints) for path in part.rglob("*") if path.is_file()]
    return shutil.disk_usage(nearest).free + sum(path.stat().st_size for path in written)


def _engine(run: MetaRun, engine: Engine) -> dict[str, Any]:
    recipe, config, sampled = run.recipe, run.drafter.config, run.recipe.generation.temperature > 0
    rule = sampled, Drafting(sampled=sampled and recipe.eval.drafts == "sampled")
    serving = Serving(engine, recipe.export, config.method, run.files.facts, config.shape, *rule)
    obstacle = serving.obstacle(continued=bool(recipe.drafter.init))
    return {"serves": obstacle is None, "chosen": engine in recipe.export.engines, "reason": obstacle and str(obstacle)}
