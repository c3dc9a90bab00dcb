"""The arithmetic and the time of each stage of a planned run."""

import math
from typing import NamedTuple

from drafthead.data.hidden_states.cache import TYPICAL_ROW
from drafthead.data.hidden_states.cache_choice import CROWDED, CacheCase
from drafthead.data.hidden_states.speeds import Speeds
from drafthead.data.regenerate.jobs import shards_per_group
from drafthead.data.shards import Counts
from drafthead.eval.speedup.roofline import BANDWIDTH_SHARE
from drafthead.models.costs.flops import Text, drafter_flops, pass_flops, target_flops
from drafthead.models.target.device_map import may_shard
from drafthead.train.optimizer import assign_matrices, muon_flops
from drafthead.train.plan.memory import is_spread, target_bytes, written_at_once
from drafthead.train.plan.meta_run import MetaRun

# Assumptions about transformers' eager code. None has been measured on an accelerator.
UTILIZATION = 0.35  # of its bfloat16 arithmetic
LAYER_SECONDS = 7e-4  # to launch one layer's kernels, which bounds a decoding step
UPDATE_BYTES = 48  # that clipping and the optimiser read and write for each trained weight


class Duration(NamedTuple):
    """What a stage takes."""

    flops: float  # of all ranks
    seconds: dict[str, float]  # by cause. Only a named accelerator has any


def cache_case(run: MetaRun) -> CacheCase:
    """Describe the run as `data.features=auto` will see it."""
    counts, data, machine = run.work.train + run.work.validation, run.recipe.data, run.machine
    rows = counts.tokens - counts.samples
    large = machine.device.type == "cuda" and target_bytes(run) > CROWDED * machine.memory
    return CacheCase(
        row_bytes=run.feature_bytes,
        pass_flops=pass_flops(run.size, TYPICAL_ROW),
        step_flops=drafter_flops(run.drafter, run.depth, run.taught, run.size.width, TYPICAL_ROW),
        rows=rows,
        unwritten=rows,
        uncomputed=0 if data.regenerate and not data.server else rows,
        trained=run.steps / run.steps_per_epoch * (run.work.train.tokens - run.work.train.samples),
        caching_share=1 / run.ranks if is_spread(run) else 1,
        crowded=large and not (run.ranks > 1 and may_shard(run.recipe)),
    )


def data_duration(run: MetaRun, speeds: Speeds) -> Duration:
    """Return what writing the replies and caching their features take."""
    data, work, size, chip = run.recipe.data, run.work, run.size, run.machine.chip
    written = work.train + work.validation if data.regenerate and not data.server else work.validation
    writing = pass_flops(size, _text(written)) + 2 * size.head * written.supervised_tokens
    caching = pass_flops(size, _text(work.train)) if run.cached and written is work.validation else 0
    if not chip:
        return Duration(writing + caching, {})
    writers, rows = 1 if is_spread(run) else run.devices, written_at_once(run)
    held = (size.body + size.experts + size.head + rows * work.longest / 2 * size.cached) * run.value_bytes
    step = max(size.layers * LAYER_SECONDS, held / (BANDWIDTH_SHARE * chip.bandwidth))
    # Rows are refilled until a group of shards runs out of prompts. Then the batch waits for its longest reply.
    groups = math.ceil(written.samples / writers / data.batch_size / shards_per_group(run.machine.device))
    draining = work.turns * data.max_new_tokens - written.supervised_tokens / max(1, written.samples)
    steps = written.supervised_tokens / writers / rows + groups * max(0, draining)
    speed = writers * UTILIZATION * chip.flops
    seconds = {
        "replies": writing / speed + steps * step,
        "features": caching / speed,
        "disk": cache_case(run).writing_seconds(speeds) * run.cached,
    }
    return Duration(writing + caching, seconds)


def training_duration(run: MetaRun, speeds: Speeds) -> Duration:
    """Return what all training steps take. Uploads and checkpoints go on beside them, and cost nothing."""
    train, text, chip = run.recipe.train, _text(run.work.train), run.machine.chip
    epochs = run.steps / run.steps_per_epoch
    drafter = epochs * drafter_flops(run.drafter, run.depth, run.taught, run.size.width, text)
    target = epochs * target_flops(run.size, text, not run.cached, bool(train.joint))
    if train.activation_checkpointing:  # one more forward pass, which is about a third of the drafter's work
        drafter *= 4 / 3
        target += epochs * pass_flops(run.size, text) * bool(train.joint)
    muon_by_rank = [0] * run.ranks
    for shape, owner in zip(run.muon_shapes, assign_matrices(run.muon_shapes, run.ranks), strict=True):
        muon_by_rank[owner] += run.steps * muon_flops(shape)
    flops = drafter + target + sum(muon_by_rank)
    if not chip:
        return Duration(flops, {})
    speed = UTILIZATION * chip.flops
    updating = run.steps * run.trained * UPDATE_BYTES / (BANDWIDTH_SHARE * chip.bandwidth)
    seconds = {
        "target": target / speed / run.ranks,
        "drafter": drafter / speed / run.ranks,
        "optimizer": max(muon_by_rank) / speed + updating,  # all ranks wait for the busiest
    }
    seconds["disk"] = max(0, cache_case(run).reading_seconds(speeds) * run.cached - sum(seconds.values()))
    return Duration(flops, seconds)


def _text(counts: Counts) -> Text:
    return Text(counts.tokens, counts.supervised_tokens, counts.tokens / max(1, counts.samples))
