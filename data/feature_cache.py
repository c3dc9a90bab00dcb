"""Whether to keep the target's hidden states on disk, and computing those that writing has not left there."""

import shutil
from collections.abc import Sequence

from drafthead.data.plan import DataPlan
from drafthead.data.store import DataFolder
from drafthead.errors import InputError
from drafthead.models import ranks
from drafthead.models.batch import Document, fill
from drafthead.models.features import Features
from drafthead.models.target import Target, pass_tokens
from drafthead.progress import Progress

AUTO_SHARE = 0.5  # of the free disk


def has_room(plan: DataPlan, folder: DataFolder, rows: int) -> bool:
    """Whether a cache of this many rows is allowed, and fits. A vote, as ranks see the disk at different moments."""
    share = {"live": 0, "auto": AUTO_SHARE, "cached": 1}[plan.recipe.data.features]
    return all(ranks.gather([_bytes(plan, rows) <= share * _room(folder)]))


def cache_features(plan: DataPlan, folder: DataFolder, progress: Progress) -> bool:
    """Complete the cache if it is to be used, and say whether it is."""
    wanted, training, taps = plan.recipe.data.features, plan.recipe.train, plan.drafter.taps
    if wanted == "live":
        return False
    rows = {shard: int((shard.lengths() - 1).sum()) for part in folder.PARTS for shard in folder.shards(part)}
    missing = [shard for shard, count in rows.items() if count and not shard.has_features(taps)]
    ranks.wait()
    if missing:
        epoch = sum(rows[shard] for shard in folder.shards("train"))
        live = training.max_steps * (training.batch_tokens or 0) if training.max_steps else training.epochs * epoch
        if wanted == "auto" and sum(rows[shard] for shard in missing) >= live:  # it would save the target no work
            return False
        if not has_room(plan, folder, sum(rows.values())):
            if wanted == "auto":
                return False
            raise InputError(
                f"Cached features take {_bytes(plan, sum(rows.values())) / 1e9:.1f} GB, "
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


def _on_host(target: Target, documents: Sequence[Document], taps: Sequence[int]) -> list[Features]:
    """Return the documents' features in parts, so that the device holds those of one pass at a time."""
    lengths = [len(document) - 1 for document in documents]
    passes = fill(range(len(documents)), lengths, pass_tokens(target.device))
    return [Features.cat(target.features_of([documents[i].tokens for i in own], taps)).to("cpu") for own in passes]


def _bytes(plan: DataPlan, rows: int) -> int:
    embedding = plan.target.ends.embedding
    return rows * (len(plan.drafter.taps) + 1) * embedding[0].nbytes + 2 * embedding.nbytes


def _room(folder: DataFolder) -> int:
    """What is cached already counts as room, so that a resumed run decides as the first one did."""
    return shutil.disk_usage(folder.root).free + folder.cached_bytes()
