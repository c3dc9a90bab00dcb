"""What a rank holds of the target while it trains: none of its layers, a share of each, or all."""

from dataclasses import replace

from drafthead.data.context import RunContext
from drafthead.errors import InputError
from drafthead.models import ranks
from drafthead.models.device import launched_for_fsdp
from drafthead.models.target.batching import PACKED
from drafthead.models.target.device_map import may_shard
from drafthead.progress import Progress
from drafthead.train.plan.memory import needs_sharding
from drafthead.train.plan.meta_run import Machine, MetaRun


def arrange_target(plan: RunContext, cached: bool, progress: Progress) -> None:
    require_placeable(plan, cached)
    if cached and not plan.recipe.train.joint:
        plan.target.release()
    elif ranks.count() > 1 and may_shard(plan.recipe) and _should_shard(plan):
        progress.note(f"Sharding the target's layers over {ranks.count()} ranks.")
        plan.target.shard()
    if not cached and plan.target.ends.device.type == "cuda" and plan.target.loaded().batching is not PACKED:
        progress.note("This target cannot take documents packed, so live features need several passes, and are slower.")


def require_placeable(plan: RunContext, cached: bool) -> None:
    joint = plan.recipe.train.joint
    if ranks.count() > 1 and plan.target.spread and not may_shard(plan.recipe) and (joint or not cached):
        raise InputError(
            "The target takes several devices, and with train.joint, target.quantization or train.fsdp=false "
            "the ranks cannot share it",
            "Start one process." if joint else "Start one process, or set data.features=cached.",
        )


def _should_shard(plan: RunContext) -> bool:
    if plan.recipe.train.fsdp or launched_for_fsdp() or plan.target.spread:
        return True
    run = MetaRun.of(plan.recipe, plan.target.files, Machine.here(ranks.count()))
    return any(ranks.gather([needs_sharding(replace(run, devices=ranks.count()))]))  # devices may differ
