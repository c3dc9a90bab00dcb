"""A target whose layers are divided among the ranks by FSDP2. Its embedding, last norm and head stay whole on each.

Every pass gathers every layer from all ranks, so all must make the same number of passes. That rules out generation.
"""

import os
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from drafthead.models import ranks
from drafthead.models.architecture import probe_tokens
from drafthead.models.device import device_memory, process
from drafthead.models.extraction import PACKED, PADDED, Batching, is_exact
from drafthead.models.features import Features
from drafthead.models.target import Target
from drafthead.models.target_attention import may_replace_attention


class ShardedTarget(Target):
    """It starts on the CPU, where its weights are mapped from their files and so shared by a machine's ranks."""

    def _place(self) -> None:
        device, mesh = process().device, _mesh(sum(weight.nbytes for weight in self._layers.parameters()))
        for layer in self._layers:  # each is moved and cut up before the next, so no device ever holds them all
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        self.model.to(device)
        whole = set(self._decoder.parameters()) - set(self._layers.parameters())
        fully_shard(self._decoder, mesh=mesh, ignored_params=whole)  # a root lets the next gather overlap the work

    def extract(self, tokens: Tensor, lengths: Sequence[int], taps: Sequence[int]) -> Features:
        """Return the features from exactly one pass."""
        return self.batching.run(self.run, tokens, lengths, taps)

    @cached_property
    def batching(self) -> Batching:
        """Packed if that is exact on every rank, and else padded."""
        exact = may_replace_attention(self.model) and is_exact(PACKED, self.run, probe_tokens(self.model)[0])
        return PACKED if all(ranks.gather([exact])) else PADDED


def _mesh(size: int) -> DeviceMesh:
    """A machine's own ranks if they have room, as the links between machines are much slower."""
    device, local = process().device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks.count()))
    roomy = ranks.count() % local == 0 and size / local < device_memory(device) / 2
    shards = local if all(ranks.gather([roomy])) else ranks.count()
    return init_device_mesh(device.type, (ranks.count() // shards, shards), mesh_dim_names=("copy", "shard"))["shard"]
