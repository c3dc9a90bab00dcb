"""Choose a run's source of hidden states by `data.features`, and make it ready."""

from typing import NamedTuple

import torch

from drafthead.data.context import RunContext
from drafthead.data.hidden_states.cache import fill_cache, has_room, require_room, row_bytes
from drafthead.data.hidden_states.cache_cost import CROWDED_GPU_SHARE, MAX_DISK_SHARE, TYPICAL_ROW, CacheCost
from drafthead.data.hidden_states.served import ServedHiddenStates
from drafthead.data.hidden_states.shared_cache import SharedCache
from drafthead.data.hidden_states.source import CachedHiddenStates, HiddenStateSource, LiveHiddenStates
from drafthead.data.hidden_states.speeds import measured_speeds
from drafthead.data.shards import DataFolder
from drafthead.models import ranks
from drafthead.models.costs.flops import drafter_flops, pass_flops
from drafthead.models.costs.sizes import model_size
from drafthead.models.device import device_memory, process_state
from drafthead.models.drafters.registry import build
from drafthead.models.target.device_map import may_shard, weight_bytes
from drafthead.progress import Progress


class _RowCounts(NamedTuple):
    """The numbers of rows that decide whether a cache pays."""

    cached: int  # that the whole cache would hold: those of the training and the validation set
    per_epoch: int  # of the training set
    unwritten: int  # that are not on the disk yet
    uncomputed: int  # of the unwritten ones, those that need a pass of the target just for the cache


def prepare_source(context: RunContext, folder: DataFolder, progress: Progress) -> type[HiddenStateSource]:
    """Return the kind of source to train with, having filled the cache if that is the one.

    All ranks must call this, once the shards are written. `auto` always uses a cache that is complete already.
    """
    uncached = ServedHiddenStates if context.remote_target else LiveHiddenStates
    wants_cache = context.recipe.data.wants_cache
    if wants_cache is False:
        return uncached
    _link_shared_cache(context, folder)
    rows_of = {shard: shard.feature_rows() for shard in folder.all_shards()}
    missing = [shard for shard, rows in rows_of.items() if rows and not shard.has_features(context.drafter.taps)]
    missing_rows = sum(rows_of[shard] for shard in missing)
    rows = _RowCounts(
        cached=sum(rows_of.values()),
        per_epoch=sum(rows_of[shard] for shard in folder.shards("train")),
        unwritten=missing_rows,
        uncomputed=missing_rows,
    )
    ranks.wait()  # all ranks look before any writes, and so agree on what is missing
    if missing:
        if wants_cache is None and not _is_worth_caching(context, folder, rows):
            return uncached
        require_room(context, folder, rows.cached)
    fill_cache(context, missing, progress)
    return CachedHiddenStates


def should_cache_while_generating(context: RunContext, folder: DataFolder, max_rows: int) -> bool:
    """Return whether to store the hidden states that the target computes as it writes replies of at most these rows."""
    settings = context.recipe.data
    if context.shared_folder:  # Their rounding would depend on which replies other runs had written.
        return False
    if settings.wants_cache is not None:
        return settings.wants_cache and has_room(context, folder, max_rows)
    generates_here = settings.regenerate and not settings.server
    uncomputed = 0 if generates_here else max_rows  # writing a reply computes its hidden states anyway
    rows = _RowCounts(cached=max_rows, per_epoch=max_rows, unwritten=max_rows, uncomputed=uncomputed)
    return _is_worth_caching(context, folder, rows)


def _link_shared_cache(context: RunContext, folder: DataFolder) -> None:
    """Give the shards the hidden states that other runs have stored. All ranks must call this."""
    if context.shared_folder and ranks.is_first():
        cache = SharedCache(context, context.shared_folder)
        for shard in folder.all_shards():
            if not shard.has_features(context.drafter.taps):
                cache.link(shard)
    ranks.wait()


def _is_worth_caching(context: RunContext, folder: DataFolder, rows: _RowCounts) -> bool:
    if not has_room(context, folder, rows.cached, disk_share=MAX_DISK_SHARE):
        return False
    if context.remote_target:  # a cache frees the server's devices
        return True
    cost = _cache_cost(context, rows)
    if cost.needs_speeds:
        return cost.is_faster(measured_speeds(folder, context.target.embed_head.embedding.dtype))
    return cost.saves_passes


def _cache_cost(context: RunContext, rows: _RowCounts) -> CacheCost:
    recipe = context.recipe.with_method_defaults()
    train = recipe.train
    target_size = model_size(context.target.files.skeleton)
    with torch.device("meta"):
        embedding = torch.empty(context.target.embed_head.embedding.shape)
        drafter = build(context.drafter).tie_to_target(embedding, embedding)
    depth = train.unroll_depth or recipe.drafter.depth
    loss_vocab_size = drafter.config.loss_vocab_size(recipe.drafter)
    trained_rows = train.max_steps * (train.batch_tokens or 0) if train.max_steps else train.epochs * rows.per_epoch
    return CacheCost(
        row_bytes=row_bytes(context),
        target_flops_per_row=pass_flops(target_size, TYPICAL_ROW),
        drafter_flops_per_row=drafter_flops(drafter, depth, loss_vocab_size, target_size.width, TYPICAL_ROW),
        cached_rows=rows.cached,
        unwritten_rows=rows.unwritten,
        uncomputed_rows=rows.uncomputed,
        trained_rows=trained_rows,
        caching_share=1 / process_state().num_processes if context.target.spread else 1,
        crowded=_is_crowded(context),
    )


def _is_crowded(context: RunContext) -> bool:
    """Return whether the target takes much of any rank's GPU, and cannot be sharded."""
    device = context.target.embed_head.device
    is_large = False
    if device.type == "cuda":
        is_large = weight_bytes(context.recipe.target, context.target.files) > CROWDED_GPU_SHARE * device_memory(device)
    can_shard = process_state().num_processes > 1 and may_shard(context.recipe)
    return any(ranks.gather([is_large])) and not can_shard
