"""The cache of hidden states on disk: how much room it takes, filling it, and dropping its damaged files.

Each shard has one file in it. With the target's embedding and head beside them, training needs no layer of the target.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from drafthead.data.context import RunContext
from drafthead.data.hidden_states.shared_cache import SharedCache
from drafthead.data.hidden_states.speeds import Speeds
from drafthead.data.shards import DataFolder, Shard
from drafthead.data.states_server.remote_target import AnyTarget, RemoteTarget
from drafthead.errors import InputError, join_names
from drafthead.files import read_versioned
from drafthead.models import ranks
from drafthead.models.batch import Document, Features, group_by_budget
from drafthead.models.target.model import pass_tokens
from drafthead.progress import Progress

SERVED_TOKENS = 65536  # that a server is sent at once, which fill several of its passes


def row_bytes(context: RunContext) -> int:
    """Return the size of one token's hidden states: the final one, and one for each tap."""
    return (len(context.drafter.taps) + 1) * context.target.embed_head.embedding[0].nbytes


def has_room(context: RunContext, folder: DataFolder, num_rows: float, disk_share: float = 1) -> bool:
    """Return whether a cache of so many rows fits this share of the free disk.

    All ranks must call this. They vote, as they see the disk at different moments.
    """
    fits = _cache_bytes(context, num_rows) <= disk_share * _free_bytes(context, folder)
    return all(ranks.gather([fits]))


def require_room(context: RunContext, folder: DataFolder, num_rows: int) -> None:
    """Raise `InputError` unless a cache of so many rows fits the disk. All ranks must call this."""
    if not has_room(context, folder, num_rows):
        without_cache = "data.server.states.cache=false" if context.remote_target else "data.features=live"
        raise InputError(
            f"Cached features take {_cache_bytes(context, num_rows) / 1e9:.1f} GB, "
            f"and {context.shared_folder or folder.root} has room for {_free_bytes(context, folder) / 1e9:.1f} GB",
            f"Set {without_cache}, which keeps the replies, or put data.folder on a larger disk.",
        )


def fill_cache(context: RunContext, missing: Sequence[Shard], progress: Progress) -> None:
    """Store the hidden states of these shards, and the target's embedding and head. All ranks must call this."""
    if shards := ranks.share(missing):
        with progress.task("Caching features", len(shards)) as advance:
            for _ in _filled(context, shards):
                advance(1, "")
    if ranks.is_first():
        context.target.save_embed_head()
    ranks.wait()


def drop_damaged_cache(folder: DataFolder, progress: Progress) -> None:
    """Delete each damaged file of the cache, so that the data stage finds it missing and computes it again."""
    damaged = []
    if folder.speeds.exists() and not _holds_speeds(folder.speeds):
        damaged.append(folder.speeds)
    damaged += [shard.features_file for shard in folder.all_shards() if shard.has_damaged_features()]
    for path in damaged:
        path.unlink()
    if damaged:
        names = join_names([str(path) for path in damaged], most=1)
        progress.note(f"Dropped damaged files of the cache, which are rebuilt as needed: {names}.")


def _filled(context: RunContext, shards: Sequence[Shard]) -> Iterator[Shard]:
    """Yield each shard once it has its hidden states."""

    def compute(shard: Shard) -> Iterator[Features]:
        return _compute_in_passes(context.whole_target(), shard.documents(), context.drafter.taps)

    if context.shared_folder:
        yield from SharedCache(context, context.shared_folder).fill(shards, compute)
        return
    for shard in shards:
        shard.write_features(compute(shard))
        yield shard


def _compute_in_passes(target: AnyTarget, documents: Sequence[Document], taps: Sequence[int]) -> Iterator[Features]:
    """Yield the documents' hidden states on the host, so that memory holds those of one pass at a time."""
    num_rows = [len(document) - 1 for document in documents]
    budget = SERVED_TOKENS if isinstance(target, RemoteTarget) else pass_tokens(target.device)
    for indices in group_by_budget(range(len(documents)), num_rows, budget):
        texts = [documents[index].tokens for index in indices]
        yield Features.cat(target.features_of(texts, taps)).to("cpu")


def _cache_bytes(context: RunContext, num_rows: float) -> float:
    embedding_and_head = 2 * context.target.embed_head.embedding.nbytes
    return num_rows * row_bytes(context) + embedding_and_head


def _free_bytes(context: RunContext, folder: DataFolder) -> int:
    """Return the free disk. What is cached already counts, so that a resumed run decides as the first one did."""
    return shutil.disk_usage(context.shared_folder or folder.root).free + folder.cached_bytes()


def _holds_speeds(path: Path) -> bool:
    try:
        Speeds.model_validate(read_versioned(path))
    except (InputError, ValidationError):
        return False
    return True
