"""The arithmetic and the time of each stage of a planned run."""

import math
from typing import NamedTuple

from drafthead.configs.accelerators import Accelerator
from drafthead.data.hidden_states.cache_cost import CROWDED_GPU_SHARE, TYPICAL_ROW, CacheCost
from drafthead.data.hidden_states.speeds import Speeds
from drafthead.data.regenerate.jobs import shards_per_group
from drafthead.data.shards import Counts
from drafthead.eval.speedup.roofline import BANDWIDTH_SHARE
from drafthead.models.costs.flops import drafter_flops, pass_flops, target_flops
from drafthead.models.costs.text import Text
from drafthead.models.target.device_map import may_shard
from drafthead.train.optimizer import assign_matrices, muon_flops
from drafthead.train.plan.memory import generation_batch_size, is_spread, state_bytes_per_reply, target_bytes
from drafthead.train.plan.meta_run import MetaRun
from drafthead.train.plan.server import PlannedServer

# These are assumptions about transformers' eager code. None has been measured on an accelerator.
UTILIZATION = 0.35  # the share of the peak bfloat16 arithmetic that is reached
LAYER_SECONDS = 7e-4  # the time to launch one layer's kernels, which bounds a decoding step
UPDATE_BYTES = 48  # what clipping and the optimizer read and write for each trained weight


class Duration(NamedTuple):
    """The work and the time of one stage."""

    flops: float  # of all ranks
    seconds: dict[str, float]  # by cause. It is empty unless the accelerator was chosen by name


def cache_cost(run: MetaRun) -> CacheCost:
    """Return what caching hidden states would cost and save, as `data.features=auto` will work it out."""
    train_counts = run.workload.train
    rows = num_rows(train_counts + run.workload.validation)
    target_is_large = run.machine.is_cuda and target_bytes(run) > CROWDED_GPU_SHARE * run.machine.memory
    would_shard = run.num_ranks > 1 and may_shard(run.recipe)
    return CacheCost(
        row_bytes=run.hidden_state_bytes,
        target_flops_per_row=pass_flops(run.target_size, TYPICAL_ROW),
        drafter_flops_per_row=_drafter_flops(run, TYPICAL_ROW),
        cached_rows=rows,
        unwritten_rows=rows,
        uncomputed_rows=0 if run.writes_replies else rows,
        trained_rows=run.num_epochs * num_rows(train_counts),
        caching_share=1 / run.num_ranks if is_spread(run) else 1,
        crowded=target_is_large and not would_shard,
    )


def num_rows(counts: Counts) -> int:
    """Return how many rows of hidden states these documents have: one for each token but a document's last."""
    return counts.tokens - counts.samples


def data_duration(run: MetaRun, speeds: Speeds) -> Duration:
    """Return what it takes to write the replies and to cache their hidden states."""
    if run.served:
        return Duration(0.0, served_data_seconds(run, speeds) if run.machine.data_sheet else {})
    size = run.target_size
    written = run.workload.validation
    caching_flops = 0.0
    if run.writes_replies:  # which gives their hidden states too
        written = run.workload.train + written
    elif run.cached:
        caching_flops = pass_flops(size, _text(run.workload.train))
    writing_flops = pass_flops(size, _text(written)) + 2 * size.head * written.supervised_tokens
    flops = writing_flops + caching_flops
    data_sheet = run.machine.data_sheet
    if data_sheet is None:
        return Duration(flops, {})
    num_writers = 1 if is_spread(run) else run.num_devices
    flops_per_second = num_writers * UTILIZATION * data_sheet.flops
    decoding_seconds = _num_decoding_steps(run, written, num_writers) * _decoding_step_seconds(run, data_sheet)
    seconds = {
        "replies": writing_flops / flops_per_second + decoding_seconds,
        "features": caching_flops / flops_per_second,
    }
    if run.cached:
        seconds["disk"] = cache_cost(run).writing_seconds(speeds)
    return Duration(flops, seconds)


def served_data_seconds(run: MetaRun, speeds: Speeds) -> dict[str, float]:
    """Return by cause how long the data stage waits for its server, and for the disk beyond that."""
    server = PlannedServer(run)
    workload = run.workload
    regenerates = run.recipe.data.regenerate
    seconds = {"replies": server.writing_seconds(workload.validation)}
    if regenerates:
        seconds["replies"] += server.writing_seconds(workload.train)
    if not run.cached:
        return seconds
    seconds["features"] = 0 if regenerates else server.reading_seconds(workload.train)
    num_writes = 2 if server.writes_to_output_disk else 1  # the server's files, and then the cache
    seconds["disk"] = max(0, num_writes * cache_cost(run).writing_seconds(speeds) - sum(seconds.values()))
    return seconds


def streaming_seconds(run: MetaRun) -> float:
    """Return how long a server takes to compute the hidden states of all training steps."""
    if run.cached or not run.served:
        return 0
    return run.num_epochs * PlannedServer(run).reading_seconds(run.workload.train)


def _num_decoding_steps(run: MetaRun, written: Counts, num_writers: int) -> float:
    """Return how many steps each writing rank makes.

    A batch is refilled until its group of shards runs out of prompts. Then it waits for its longest reply.
    """
    data = run.recipe.data
    full_steps = written.supervised_tokens / num_writers / generation_batch_size(run)
    num_groups = math.ceil(written.samples / num_writers / data.batch_size / shards_per_group(run.machine.device))
    mean_reply_tokens = written.supervised_tokens / max(1, written.samples)
    waiting_steps = max(0, run.workload.mean_turns * data.max_new_tokens - mean_reply_tokens)
    return full_steps + num_groups * waiting_steps


def _decoding_step_seconds(run: MetaRun, data_sheet: Accelerator) -> float:
    """Return the slower of launching a step's kernels, and reading the weights and the key-value cache."""
    size = run.target_size
    # A recurrent state is read and written.
    bytes_per_reply = run.workload.longest / 2 * size.cached * run.value_bytes + 2 * state_bytes_per_reply(run)
    read_bytes = (size.body + size.experts + size.head) * run.value_bytes + generation_batch_size(run) * bytes_per_reply
    return max(size.layers * LAYER_SECONDS, read_bytes / (BANDWIDTH_SHARE * data_sheet.bandwidth))


def training_duration(run: MetaRun, speeds: Speeds) -> Duration:
    """Return what all training steps take. Uploads and checkpoints go on beside them, and cost nothing."""
    train = run.recipe.train
    is_joint = train.joint is not None
    text = _text(run.workload.train)._replace(anchors=run.anchors_per_epoch)
    flops_of_drafter = run.num_epochs * _drafter_flops(run, text)
    is_live = not (run.cached or run.served)
    flops_of_target = run.num_epochs * target_flops(run.target_size, text, live=is_live, joint=is_joint)
    if train.activation_checkpointing:  # one more forward pass, which is about a third of the drafter's work
        flops_of_drafter *= 4 / 3
        if is_joint:
            flops_of_target += run.num_epochs * pass_flops(run.target_size, text)
    muon_flops_by_rank = _muon_flops_by_rank(run)
    flops = flops_of_drafter + flops_of_target + sum(muon_flops_by_rank)
    data_sheet = run.machine.data_sheet
    if data_sheet is None:
        return Duration(flops, {})
    flops_per_second = UTILIZATION * data_sheet.flops
    update_bytes = run.num_steps * run.trained.total * UPDATE_BYTES / run.drafter_split
    update_seconds = update_bytes / (BANDWIDTH_SHARE * data_sheet.bandwidth)
    seconds = {
        "target": flops_of_target / flops_per_second / run.num_ranks,
        "drafter": flops_of_drafter / flops_per_second / run.num_ranks,
        "optimizer": max(muon_flops_by_rank) / flops_per_second + update_seconds,  # all ranks wait for the busiest
    }
    if run.cached:  # the disk is read beside the steps, so only the time by which it outlasts them counts
        seconds["disk"] = max(0, cache_cost(run).reading_seconds(speeds) - sum(seconds.values()))
    elif run.served:  # likewise the server, and the disk that it writes to
        seconds["server"] = max(0, streaming_seconds(run) - sum(seconds.values()))
        if PlannedServer(run).writes_to_output_disk:
            writing_seconds = cache_cost(run).trained_rows * run.hidden_state_bytes / speeds.write
            seconds["disk"] = max(0, writing_seconds - sum(seconds.values()))
    return Duration(flops, seconds)


def _muon_flops_by_rank(run: MetaRun) -> list[int]:
    shapes = run.trained.muon_shapes
    flops = [0] * run.num_ranks
    for shape, rank in zip(shapes, assign_matrices(shapes, run.num_ranks), strict=True):
        flops[rank] += run.num_steps * muon_flops(shape)
    return flops


def _drafter_flops(run: MetaRun, text: Text) -> float:
    return drafter_flops(run.drafter, run.unroll_depth, run.loss_vocab_size, run.target_size.width, text)


def _text(counts: Counts) -> Text:
    return Text(rows=counts.tokens, anchors=counts.supervised_tokens, length=counts.tokens / max(1, counts.samples))
