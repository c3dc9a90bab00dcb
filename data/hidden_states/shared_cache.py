"""The cache of hidden states in a `data.folder` that runs share. A run's shard has a link to its file there."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from drafthead.data.claims import claims_in
from drafthead.data.context import RunContext
from drafthead.data.shards import Shard
from drafthead.files import digest
from drafthead.models.batch import Features

FOLDER = "features"


class SharedCache:
    """Finds and stores the hidden states of shards by their tokens, whichever run made them."""

    def __init__(self, context: RunContext, data_folder: Path) -> None:
        self._root = data_folder.resolve() / FOLDER
        self._taps: Sequence[int] = context.drafter.taps
        # An engine's numbers are not quite those of the loaded target.
        dtype = str(context.target.embed_head.embedding.dtype)
        self._target = [context.target_key, dtype, context.target.is_served]

    def link(self, shard: Shard) -> bool:
        """Give the shard hidden states that a run has stored, at these taps or more. Return whether there are any."""
        for folder in sorted(self._root.glob(f"{self._key(shard)}-*")):
            stored = replace(shard, features_folder=folder)
            if not stored.has_damaged_features() and stored.has_features(self._taps):
                shard.features_file.unlink(missing_ok=True)
                shard.features_file.symlink_to(stored.features_file)
                return True
        return False

    def fill(self, shards: Sequence[Shard], compute: Callable[[Shard], Iterable[Features]]) -> Iterable[Shard]:
        """Yield each shard once it has its hidden states. Those that another run is computing come last."""
        claims = claims_in(self._root)
        for shard in claims.each(shards, self._key):
            if not self.link(shard):
                folder = self._root / f"{self._key(shard)}-{digest(sorted(self._taps))}"
                replace(shard, features_folder=folder).write_features(compute(shard))
                self.link(shard)
            yield shard

    def _key(self, shard: Shard) -> str:
        tokens = hashlib.sha256(shard.tokens_file.read_bytes()).hexdigest()
        return digest([self._target, shard.stem.name, tokens])  # a file's checksum covers its name
