"""What a rank holds of the target while it trains: none of its layers, a shard of each, or all of them."""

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


def place_target(context: RunContext, runs_target: bool, progress: Progress) -> None:
    """Free or shard the target's layers, as the training needs. `runs_target` is that of its `HiddenStateSource`."""
    require_placeable(context, runs_target)
    target = context.target
    if not _needs_layers(context, runs_target):
        target.release()
    elif ranks.count() > 1 and may_shard(context.recipe) and _should_shard(context):
        progress.note(f"Sharding the target's layers over {ranks.count()} ranks.")
        target.shard()
    if runs_target and target.embed_head.device.type == "cuda" and target.loaded().batching is not PACKED:
        progress.note("This target cannot take documents packed, so live features need several passes, and are slower.")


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


def _should_shard(context: RunContext) -> bool:
    """Return whether sharding is asked for, or is needed by the estimate that `drafthead plan` shows."""
    if context.recipe.train.fsdp or launched_for_fsdp() or context.target.spread:
        return True
    run = MetaRun.of(context.recipe, context.target.files, Machine.here(ranks.count()))
    is_needed_here = needs_sharding(replace(run, num_devices=ranks.count()))
    return any(ranks.gather([is_needed_here]))  # the ranks' devices may differ
