"""A target whose layers are divided among the ranks by FSDP2. Its embedding, last norm and head stay whole on each.

Every pass gathers every layer from all ranks, so all must make the same number of passes. That rules out generation.
"""

import os
from collections.abc import Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from drafthead.models import ranks
from drafthead.models.batch import Features
from drafthead.models.device import device_memory, process
from drafthead.models.target.batching import PACKED, Batching
from drafthead.models.target.model import Target, pass_tokens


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
        """Return the features from as many passes as every other rank makes. Packed texts take exactly one."""
        if self.batching is PACKED:
            return PACKED.run(self.run, tokens, lengths, taps)
        passes = len(self.batching.group(lengths, pass_tokens(self.device)))
        for _ in range(max(ranks.gather([passes])) - passes):
            self.run(tokens[None, :1])
        return super().extract(tokens, lengths, taps)

    def _is_exact(self, batching: Batching) -> bool:
        return all(ranks.gather([super()._is_exact(batching)]))


def _mesh(size: int) -> DeviceMesh:
    """A machine's own ranks if they have room, as the links between machines are much slower."""
    device, local = process().device, int(os.environ.get("LOCAL_WORLD_SIZE", ranks.count()))
    roomy = ranks.count() % local == 0 and size / local < device_memory(device) / 2
    shards = local if all(ranks.gather([roomy])) else ranks.count()
    return init_device_mesh(device.type, (ranks.count() // shards, shards), mesh_dim_names=("copy", "shard"))["shard"]
