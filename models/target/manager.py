"""A run's target, of which only as much is in memory as the stage at hand needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch

from drafthead.configs.sections.target import TargetSettings
from drafthead.files import digest
from drafthead.models import ranks
from drafthead.models.device import free_memory, process
from drafthead.models.target.device_map import is_spread
from drafthead.models.target.embed_head import TargetEmbedHead
from drafthead.models.target.files import TargetFiles
from drafthead.models.target.model import Target, load_target, load_text
from drafthead.models.target.positions import uses_long_rope

Result = TypeVar("Result")


class TargetManager:
    def __init__(self, settings: TargetSettings, folder: Path, given: Target | None = None) -> None:
        """`folder` may hold the ends that an earlier stage saved. A `given` target is the caller's, and stays."""
        self.settings, self.folder, self.given = settings, folder, given
        self.files = TargetFiles(settings.model, settings.revision, settings.trust_remote_code)
        if not given:  # saved ends and cached features must not stand in for a target that would be refused
            self.files.require_loadable()
        self.spread = not given and is_spread(settings, self.files)
        self._loaded, self._ends = given, given and given.ends()

    @property
    def ends(self) -> TargetEmbedHead:
        """All ranks must ask for it at the same point the first time."""
        if self._ends is None:
            if all(ranks.gather([self._is_saved()])):
                facts, text = self.files.facts, load_text(self.settings, self.files)
                found = TargetEmbedHead.load(self.folder, *text, model=facts.model, revision=facts.revision)
            else:
                there = torch.device("cpu") if self.spread and ranks.count() > 1 else None
                found = self.on_holders(lambda: self.whole().ends(there))
            self._ends = found.ends(process().device)
        return self._ends

    def on_holders(self, work: Callable[[], Result]) -> Result:
        """Do what needs the whole target: on every rank, or on the first alone if it takes all the devices."""
        return ranks.by_first(work) if self.spread else work()

    @property
    def is_sharded(self) -> bool:
        return self._loaded is not self.given and type(self._loaded) is not Target

    def whole(self) -> Target:
        return self._load(Target) if self.is_sharded else self.loaded()

    def loaded(self) -> Target:
        """Sharded, if it has been; else whole."""
        return self._loaded or self._load(Target)

    def shard(self) -> None:
        from drafthead.models.target.fsdp import ShardedTarget  # FSDP is slow to import

        self.release()
        ranks.wait()  # until the first rank has let go of the others' devices
        identity = self.ends.identity
        self._ends = replace(self._load(ShardedTarget, on_cpu=True).ends(), identity=identity)  # and no second copy

    def release(self) -> None:
        """Free the layers."""
        if self._loaded is not self.given:
            self._loaded = self.given
            free_memory()

    def save_ends(self) -> None:
        if not self._is_saved():
            self.ends.save(self.folder, self._key)

    def distrusts_cache(self) -> bool:
        """Return whether features in the folder may have been computed with LongRoPE's short factors.

        The ends are saved with a complete cache, and their key says which factors were used.
        """
        return uses_long_rope(self.files.config) and not self._is_saved()

    def _is_saved(self) -> bool:
        return (key := TargetEmbedHead.saved_key(self.folder)) is not None and key == self._key

    @cached_property
    def _key(self) -> str:
        tokenizer, adapter = load_text(self.settings, self.files)
        form = self.settings.model_dump(include={"dtype", "quantization"})
        if uses_long_rope(self.files.config):
            form["rope"] = "long"
        weights = self.files.facts.revision or self.files.weights.fingerprint()
        text = [tokenizer.get_vocab(), tokenizer.eos_token_id]
        return digest([weights, self.files.config_fingerprint, text, adapter and adapter.fingerprint, form])

    def _load(self, kind: type[Target], on_cpu: bool = False) -> Target:
        self.release()
        self._loaded = load_target(self.settings, self.files, kind, on_cpu)
        return self._loaded
