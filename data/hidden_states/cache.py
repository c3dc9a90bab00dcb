"""Whether to keep the target's hidden states on disk, and computing those that writing has not left there."""

import shutil
from collections.abc import Iterator, Sequence

import torch

from drafthead.data.context import RunContext
from drafthead.data.hidden_states.cache_choice import AUTO_SHARE, CROWDED, CacheCase
from drafthead.data.hidden_states.speeds import measured_speeds
from drafthead.data.shards import DataFolder
from drafthead.errors import InputError
from drafthead.models import ranks
from drafthead.models.batch import Document, Features, fill
from drafthead.models.costs.flops import Text, drafter_flops, pass_flops
from drafthead.models.costs.sizes import model_size
from drafthead.models.device import device_memory, process
from drafthead.models.drafters.registry import build
from drafthead.models.target.device_map import may_shard, weight_bytes
from drafthead.models.target.model import Target, pass_tokens
from drafthead.progress import Progress

# For the choice of features, which does not depend much on it: a row in a reply of a middling document.
TYPICAL_ROW = Text(rows=1, anchors=1, length=512)


def keeps_written_features(plan: RunContext, folder: DataFolder, most_rows: int) -> bool:
    """Return whether the features that the target computes as it writes replies are to be stored."""
    data = plan.recipe.data
    if data.features != "auto":
        return data.features == "cached" and _has_room(plan, folder, most_rows, share=1)
    uncomputed = 0 if data.regenerate and not data.server else most_rows
    return _auto_caches(plan, folder, _case(plan, most_rows, most_rows, most_rows, uncomputed))


def cache_features(plan: RunContext, folder: DataFolder, progress: Progress) -> bool:
    """Complete the cache if it is to be used, and say whether it is. One that is complete already is used."""
    wanted, taps = plan.recipe.data.features, plan.drafter.taps
    if wanted == "live":
        return False
    rows = {shard: int((shard.lengths() - 1).sum()) for part in folder.PARTS for shard in folder.shards(part)}
    missing = [shard for shard, count in rows.items() if count and not shard.has_features(taps)]
    total, epoch, absent = (sum(map(rows.__getitem__, own)) for own in (rows, folder.shards("train"), missing))
    ranks.wait()
    if missing and wanted == "auto" and not _auto_caches(plan, folder, _case(plan, total, epoch, absent, absent)):
        return False
    if missing and not _has_room(plan, folder, total, share=1):
        raise InputError(
            f"Cached features take {_bytes(plan, total) / 1e9:.1f} GB, "
            f"and {folder.root} has room for {_room(folder) / 1e9:.1f} GB",
            "Set data.features=live, which keeps the replies, or choose an output on a larger disk.",
        )
    if own := ranks.share(missing):
        with progress.task("Caching features", len(own)) as advance:
            target = plan.target.whole()
            for shard in own:
                shard.write_features(_on_host(target, shard.documents(), taps))
                advance(1, "")
    if ranks.is_first():
        plan.target.save_ends()
    ranks.wait()
    return True


def _on_host(target: Target, documents: Sequence[Document], taps: Sequence[int]) -> Iterator[Features]:
    """Return the documents' features in parts, so that memory holds those of one pass at a time."""
    lengths = [len(document) - 1 for document in documents]
    passes = fill(range(len(documents)), lengths, pass_tokens(target.device))
    return (Features.cat(target.features_of([documents[i].tokens for i in own], taps)).to("cpu") for own in passes)


def _auto_caches(plan: RunContext, folder: DataFolder, case: CacheCase) -> bool:
    if not _has_room(plan, folder, case.rows, AUTO_SHARE):
        return False
    if case.needs_speeds:
        return case.is_faster(measured_speeds(folder, plan.target.ends.embedding.dtype))
    return case.saves_passes


def _case(plan: RunContext, rows: int, epoch: int, unwritten: int, uncomputed: int) -> CacheCase:
    """Describe this run, of which one `epoch` trains on so many rows."""
    recipe, ends, files = plan.recipe.with_method_defaults(), plan.target.ends, plan.target.files
    train, size = recipe.train, model_size(files.skeleton)
    with torch.device("meta"):
        table = torch.empty(ends.embedding.shape)
        drafter = build(plan.drafter).tie_to_target(table, table)
    depth, taught = train.unroll_depth or recipe.drafter.depth, recipe.drafter.vocab_size or len(table)
    large = ends.device.type == "cuda" and weight_bytes(recipe.target, files) > CROWDED * device_memory(ends.device)
    return CacheCase(
        row_bytes=_row_bytes(plan),
        pass_flops=pass_flops(size, TYPICAL_ROW),
        step_flops=drafter_flops(drafter, depth, taught, size.width, TYPICAL_ROW),
        rows=rows,
        unwritten=unwritten,
        uncomputed=uncomputed,
        trained=train.max_steps * (train.batch_tokens or 0) if train.max_steps else train.epochs * epoch,
        caching_share=1 / process().num_processes if plan.target.spread else 1,
        crowded=any(ranks.gather([large])) and not (process().num_processes > 1 and may_shard(recipe)),
    )


def _has_room(plan: RunContext, folder: DataFolder, rows: float, share: float) -> bool:
    """Return whether a cache fits this share of the disk. It is a vote, as ranks see the disk at different moments."""
    return all(ranks.gather([_bytes(plan, rows) <= share * _room(folder)]))


def _row_bytes(plan: RunContext) -> int:
    return (len(plan.drafter.taps) + 1) * plan.target.ends.embedding[0].nbytes


def _bytes(plan: RunContext, rows: float) -> float:
    return rows * _row_bytes(plan) + 2 * plan.target.ends.embedding.nbytes


def _room(folder: DataFolder) -> int:
    """What is cached already counts as room, so that a resumed run decides as the first one did."""
    return shutil.disk_usage(folder.root).free + folder.cached_bytes()
