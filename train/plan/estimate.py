"""The answer of `drafthead plan`: what a run will need in memory, disk and time, from its target's config alone."""

import shlex
from dataclasses import replace
from typing import Any

from drafthead.configs.accelerators import ACCELERATORS, Hardware, accelerator_of
from drafthead.configs.engines.fit import planned_serving
from drafthead.configs.engines.registry import DEFAULT_ENGINE, ENGINE_SPECS, refusal
from drafthead.configs.schema import Recipe
from drafthead.configs.server_url import server_root
from drafthead.data.hidden_states.cache_cost import MAX_DISK_SHARE
from drafthead.data.hidden_states.speeds import MATMUL_SHARE, Speeds, host_memory
from drafthead.models.costs.flops import matmul_flops
from drafthead.models.device import target_dtype
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.widening import require_suitable_settings
from drafthead.train.plan.cures import StageMemory, fits, memory_cures
from drafthead.train.plan.data_size import data_size_note
from drafthead.train.plan.disk import (
    cache_parts,
    checkpoint_bytes,
    disk_parts,
    free_bytes_of_other_disk,
    free_disk_bytes,
)
from drafthead.train.plan.duration import (
    UTILIZATION,
    Duration,
    cache_cost,
    data_duration,
    served_data_seconds,
    streaming_seconds,
    training_duration,
)
from drafthead.train.plan.memory import (
    data_memory,
    needs_drafter_sharding,
    needs_target_sharding,
    streamed_bytes,
    training_memory,
)
from drafthead.train.plan.meta_run import Machine, MetaRun
from drafthead.train.plan.server import PlannedServer

DEFAULT_DISK_SPEED = 1e9  # bytes a second for all ranks together: that of a good network disk
MIN_HOURS_FOR_A_SERVER = 0.25  # less writing than this does not repay starting one
FALLBACK_ACCELERATOR = ACCELERATORS["H100"]  # planned for in place of one that only serves
SHOWN_KEYS = (
    "data.max_length",
    "data.max_new_tokens",
    "eval.max_new_tokens",
    "drafter.depth",
    "train.unroll_depth",
    "drafter.vocab_size",
    "train.learning_rate",
    "train.batch_tokens",
    "train.optimizer",
)

Report = dict[str, Any]


def estimate(
    recipe: Recipe,
    accelerator: Hardware | None = None,
    devices: int = 1,
    reply_tokens: int | None = None,
    disk_speed: float | None = None,
) -> Report:
    """Return the plan of a recipe's run, as the command's JSON.

    With no `accelerator` here or in the recipe, the plan is for this machine, and has no hours. `reply_tokens` is the
    mean length of a reply, and `disk_speed` is in bytes a second.
    """
    machine, machine_note = _choose_machine(recipe, accelerator, devices)
    files = TargetFiles(recipe.target.model, recipe.target.revision, recipe.target.trust_remote_code)
    if recipe.data.features != "server":  # a server takes any format that its engine does
        files.require_loadable(read_headers=False)
        require_suitable_settings(recipe.target, files, is_joint=recipe.train.joint is not None)
    run = replace(MetaRun.of(recipe, files, machine, reply_tokens), num_devices=devices, accelerator=accelerator)
    free_bytes = free_disk_bytes(recipe.output)
    other_disk = free_bytes_of_other_disk(recipe)
    speeds = _assumed_speeds(run, disk_speed or DEFAULT_DISK_SPEED)
    run = replace(run, cached=_would_cache(run, free_bytes if other_disk is None else other_disk, speeds))
    run = _with_sharding(run)
    stages = {
        "data": _stage_report(run, data_memory, data_duration(run, speeds)),
        "training": _stage_report(run, training_memory, training_duration(run, speeds)),
    }
    # The workload's note may say that the run would stop, so it comes last, where it is seen.
    notes = [run.note, machine_note, _server_advice(run, stages), *_server_notes(run), run.workload.note]
    return {
        "target": files.facts.model,
        "method": run.recipe.drafter.method,
        "settings": {key: run.recipe.value(key) for key in SHOWN_KEYS},
        "device": {"name": machine.name, "count": devices, "bytes": round(machine.memory)},
        "features": _features(run),
        "fsdp": run.fsdp,
        "shard_drafter": run.shards_drafter,
        "parameters": _parameters_report(run),
        "tokens": _tokens_report(run),
        "stages": stages,
        "utilization": UTILIZATION if machine.data_sheet else None,
        "data_size": data_size_note(run),
        "disk": _disk_report(run, free_bytes, other_disk, speeds),
        "server": _server_report(run, speeds, stages["training"]["hours"]) if run.served else None,
        "engines": {engine: _engine_report(run, engine) for engine in ENGINE_SPECS},
        "notes": [note for note in notes if note],
    }


def _choose_machine(recipe: Recipe, accelerator: Hardware | None, devices: int) -> tuple[Machine, str | None]:
    """Return the machine to plan for, and a note if the accelerator that was asked for cannot train."""
    requested = accelerator or recipe.eval.accelerator
    if requested is None or requested == "local":
        return Machine.here(devices), None
    chip = accelerator_of(requested)
    if chip.can_train:
        return Machine.of(chip), None
    # The recipe's accelerator is the one that will serve, so it is replaced. One that is passed here is not.
    planned = chip if accelerator else FALLBACK_ACCELERATOR
    note = f"{chip.name} serves drafters, but drafthead cannot train on it. This plan is for {planned.name}."
    return Machine.of(planned), note


def _assumed_speeds(run: MetaRun, disk_speed: float) -> Speeds:
    """Return the speeds that a run would measure. A plan writes nothing, so it has to be told the disk's."""
    machine = run.machine
    if machine.data_sheet:
        flops = UTILIZATION * machine.data_sheet.flops
    else:
        flops = MATMUL_SHARE * matmul_flops(machine.device, target_dtype(run.recipe.target.dtype, machine.device))
    if machine.is_cuda:  # ranks on a CPU share it
        flops *= run.num_ranks
    return Speeds(flops=flops, write=disk_speed, read=disk_speed, host_memory=host_memory())


def _would_cache(run: MetaRun, free_bytes: int, speeds: Speeds) -> bool:
    wants_cache = run.recipe.data.wants_cache
    if wants_cache is not None:
        return wants_cache
    if sum(cache_parts(run).values()) > MAX_DISK_SHARE * free_bytes:
        return False
    if run.served:  # a cache frees the server's devices
        return True
    cost = cache_cost(run)
    return cost.is_faster(speeds) if cost.needs_speeds else cost.saves_passes


def _with_sharding(run: MetaRun) -> MetaRun:
    """Return the run with what it would shard. Unasked, it shards the drafter only if the target's is not enough."""
    requested = run.recipe.train.shard_drafter
    run = replace(run, shards_drafter=bool(requested))
    run = replace(run, fsdp=_would_shard_target(run))
    is_wanted = needs_drafter_sharding(run) if requested is None else requested
    return replace(run, shards_drafter=is_wanted and run.can_shard_drafter)


def _would_shard_target(run: MetaRun) -> bool:
    requested = run.recipe.train.fsdp
    if requested is None:
        return needs_target_sharding(run)
    return requested and run.num_devices > 1 and run.can_shard


def _features(run: MetaRun) -> str:
    if run.served:
        return "server"
    return "cached" if run.cached else "live"


def _parameters_report(run: MetaRun) -> Report:
    return {
        "target": run.target_size.stored,
        "active": run.target_size.active + run.embed_head_weights,
        "drafter": run.drafter_weights,
        "trained": run.trained.total,
    }


def _tokens_report(run: MetaRun) -> Report:
    workload = run.workload
    return {
        "samples": workload.train.samples,
        "tokens": workload.train.tokens,
        "supervised_tokens": workload.train.supervised_tokens,
        "longest": workload.longest,
        "too_long": workload.too_long,
        "steps": run.num_steps,
        "basis": workload.basis,
    }


def _stage_report(run: MetaRun, stage_memory: StageMemory, duration: Duration) -> Report:
    parts = stage_memory(run)
    stage_fits = fits(run, stage_memory)
    hours_by_cause = {cause: seconds / 3600 for cause, seconds in duration.seconds.items() if seconds}
    return {
        "bytes": sum(parts.values()),
        "parts": parts,
        "fits": stage_fits,
        "cures": [] if stage_fits else memory_cures(run, stage_memory),
        "flops": duration.flops,
        "hours": sum(hours_by_cause.values()) if run.machine.data_sheet else None,
        "hours_by_cause": hours_by_cause,
    }


def _disk_report(run: MetaRun, free_bytes: int, other_disk: int | None, speeds: Speeds) -> Report:
    """Return the run's use of disk. `other_disk` is the room in a `data.folder` that lies on another one."""
    parts = disk_parts(run)
    total = sum(parts.values())
    if other_disk is not None:  # The cache goes there and the rest does not, so neither disk can help out the other.
        cache, rest = parts["features"], total - parts["features"]
        both_fit = cache <= other_disk and rest <= free_bytes
        free_bytes = free_bytes + other_disk if both_fit else min(free_bytes, rest) + min(other_disk, cache)
    return {
        "bytes": total,
        "parts": parts,
        "checkpoint": checkpoint_bytes(run),
        "free": free_bytes,
        "fits": total <= free_bytes,
        "speed": speeds.read,
    }


def _server_report(run: MetaRun, speeds: Speeds, training_hours: float | None) -> Report:
    planned = PlannedServer(run)
    server = planned.server
    arguments = None if server.refusal() else server.command()
    load = (planned.concurrency, planned.mean_length) if planned.fits else (1, server.max_length)
    parts = {part: round(size) for part, size in planned.memory(*load).items()}
    data_seconds = sum(served_data_seconds(run, speeds).values())
    if run.cached:
        bytes_per_second = (run.workload.train + run.workload.validation).tokens * planned.state_bytes / data_seconds
    else:
        seconds = 3600 * training_hours if training_hours else streaming_seconds(run)
        bytes_per_second = run.num_epochs * run.workload.train.tokens * planned.state_bytes / seconds
    return {
        "command": shlex.join(arguments) if arguments else None,
        "arguments": arguments,
        "command_notes": [*server.command_notes(), *_partial_copy_notes(run)] if arguments else [],
        "url": server_root("server", server.settings.url),
        "layers": server.layers,
        "cached": run.cached,
        "devices": server.parallelism.devices_label,
        "tensor_parallel": server.parallelism.degree,
        "machines": server.parallelism.machines,
        "memory": {
            "bytes": sum(parts.values()),
            "parts": parts,
            "usable": round(planned.usable_memory),
            "fits": planned.fits,
        },
        "concurrency": planned.concurrency,
        "folder": {
            "path": str(server.folder),
            "bytes": planned.folder_bytes,
            "speed": bytes_per_second,
            "limits_concurrency": planned.is_held_back_by_folder,
        },
        "host_bytes": streamed_bytes(run),
        "hours": {"data": data_seconds / 3600, "training": streaming_seconds(run) / 3600},
    }


def _partial_copy_notes(run: MetaRun) -> list[str]:
    if not (run.files.repository.is_local and run.files.weights.absent_shards()):
        return []
    return ["That folder lacks some shards. Give the server the whole model, and name that in data.server.model."]


def _server_notes(run: MetaRun) -> list[str]:
    if not run.served:
        return []
    server = PlannedServer(run).server
    if error := server.refusal():
        return [f"The run would be refused. {error}"]
    return list(server.cautions())


def _engine_report(run: MetaRun, engine: str) -> Report:
    serving = planned_serving(run.recipe, engine, run.files.facts, run.drafter.config.shape)
    error = refusal(serving)
    parallelism = serving.parallelism
    return {
        "serves": error is None,
        "chosen": engine in run.recipe.export.engines,
        "reason": str(error) if error else None,
        "devices": parallelism.devices_label,
        "tensor_parallel": parallelism.degree,
        "machines": parallelism.machines,
        "fits": parallelism.lack_of_memory() is None,
    }


def _server_advice(run: MetaRun, stages: dict[str, Report]) -> str | None:
    """Return the advice to use a server, if the target's own writing would take most of the hours."""
    writing_hours = stages["data"]["hours_by_cause"].get("replies", 0)
    total_hours = sum(stage["hours"] or 0 for stage in stages.values())
    if not run.writes_replies or writing_hours <= max(total_hours / 2, MIN_HOURS_FOR_A_SERVER):
        return None
    return (
        f"Writing replies would take {writing_hours:,.2f} of the {total_hours:,.2f} hours. A serving engine writes "
        f"them faster: serve the target, for example with {DEFAULT_ENGINE.title}, and set data.server to its URL."
    )
