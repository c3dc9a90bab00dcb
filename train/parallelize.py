"""What a rank holds while it trains: none, a shard or all of the target's layers, and a shard or all of the drafter."""

from dataclasses import replace

import torch

from drafthead.data.context import RunContext
from drafthead.errors import InputError
from drafthead.models import ranks
from drafthead.models.device import launched_for_fsdp
from drafthead.models.drafters.registry import build
from drafthead.models.target.batching import PACKED
from drafthead.models.target.device_map import may_shard
from drafthead.progress import Progress
from drafthead.train.plan.memory import needs_drafter_sharding, needs_target_sharding
from drafthead.train.plan.meta_run import Machine, MetaRun


def place_target(context: RunContext, runs_target: bool, progress: Progress) -> None:
    """Free or shard the target's layers, as the training needs. `runs_target` is that of its `HiddenStateSource`."""
    require_placeable(context, runs_target)
    target = context.target
    if not _needs_layers(context, runs_target):
        target.release()
    elif ranks.count() > 1 and may_shard(context.recipe) and _should_shard_target(context):
        progress.note(f"Sharding the target's layers over {ranks.count()} ranks.")
        target.shard()
    if runs_target and target.embed_head.device.type == "cuda" and target.loaded().batching is not PACKED:
        progress.note("This target cannot take documents packed, so live features need several passes, and are slower.")


def should_shard_drafter(context: RunContext, runs_target: bool) -> bool:
    """Return whether sharding the drafter is asked for, or is needed beside what `place_target` has left."""
    requested = context.recipe.train.shard_drafter
    if ranks.count() == 1 or requested is False:
        return False
    if requested:
        return True
    with torch.device("meta"):
        if not build(context.drafter).shardable_layers():  # which spares reading the sources for an estimate
            return False
    run = replace(_outline(context), cached=not runs_target, fsdp=context.target.is_sharded)
    return any(ranks.gather([needs_drafter_sharding(run)]))  # the ranks' devices may differ


def require_placeable(context: RunContext, runs_target: bool) -> None:
    """Refuse a training in which each of several ranks needs the layers of a target that takes all devices."""
    if ranks.count() == 1 or not context.target.spread:
        return
    if _needs_layers(context, runs_target) and not may_shard(context.recipe):
        raise InputError(
            "The target takes several devices, and with train.joint, target.quantization or train.fsdp=false "
            "the ranks cannot share it",
            "Start one process." if context.recipe.train.joint else "Start one process, or set data.features=cached.",
        )


def _needs_layers(context: RunContext, runs_target: bool) -> bool:
    return runs_target or context.recipe.train.joint is not None


def _should_shard_target(context: RunContext) -> bool:
    """Return whether sharding is asked for, or is needed by the estimate that `drafthead plan` shows."""
    if context.recipe.train.fsdp or launched_for_fsdp() or context.target.spread:
        return True
    return any(ranks.gather([needs_target_sharding(_outline(context))]))  # the ranks' devices may differ


def _outline(context: RunContext) -> MetaRun:
    """Return the run as `drafthead plan` sees it on these ranks."""
    recipe = context.recipe.with_value("target.device_map", None)  # a plan takes that for a single process
    run = MetaRun.of(recipe, context.target.files, Machine.here(ranks.count()))
    return replace(run, num_devices=ranks.count(), shards_drafter=bool(recipe.train.shard_drafter))
