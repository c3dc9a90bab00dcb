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
from drafthead.models.device import device_memory, process_state
from drafthead.models.target.batching import PACKED, Batching
from drafthead.models.target.model import Target, pass_tokens


class ShardedTarget(Target):
    """A target that is sharded over the ranks.

    It is loaded on the CPU, where its weights are mapped from their files, and so shared by a machine's ranks.
    """

    def _place_weights(self) -> None:
        mesh = _shard_mesh(sum(weight.nbytes for weight in self._layers.parameters()))
        for layer in self._layers:  # Each is moved and divided before the next, so no device ever holds them all.
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        self.model.to(process_state().device)
        # With the decoder as FSDP's root, the next layer's gather overlaps the work of this one.
        unsharded = set(self._decoder.parameters()) - set(self._layers.parameters())
        fully_shard(self._decoder, mesh=mesh, ignored_params=unsharded)

    def extract(self, tokens: Tensor, lengths: Sequence[int], taps: Sequence[int]) -> Features:
        """Return the features from as many passes as every other rank makes. Packed texts take exactly one."""
        if self.batching is PACKED:
            return PACKED.run(self.run, tokens, lengths, taps)
        num_passes = len(self.batching.group(lengths, pass_tokens(self.device)))
        most_passes = max(ranks.gather([num_passes]))
        for _ in range(most_passes - num_passes):
            self.run(tokens[None, :1])  # This pass only takes part in the other ranks' gathers.
        return super().extract(tokens, lengths, taps)

    def _is_exact(self, batching: Batching) -> bool:
        return all(ranks.gather([super()._is_exact(batching)]))


def _shard_mesh(layers_bytes: int) -> DeviceMesh:
    """Return the ranks that share one copy of the layers.

    Those are one machine's ranks if they have room, as the links between machines are much slower.
    """
    device = process_state().device
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.count()))
    machines_are_equal = ranks.count() % local_ranks == 0
    fits_machine = machines_are_equal and layers_bytes / local_ranks < device_memory(device) / 2
    num_shards = local_ranks if all(ranks.gather([fits_machine])) else ranks.count()
    num_copies = ranks.count() // num_shards
    return init_device_mesh(device.type, (num_copies, num_shards), mesh_dim_names=("copy", "shard"))["shard"]
