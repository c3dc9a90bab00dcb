"""Tensors whose rows may be divided among the ranks. Each function also takes a plain tensor, which is whole on all."""

from collections.abc import Mapping

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from drafthead.models import ranks
from drafthead.models.device import snapshot


def local_part(tensor: Tensor) -> Tensor:
    """Return the rows that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Return all rows of the tensor. If it is sharded, all ranks must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(tensor: Tensor, example: Tensor) -> Tensor:
    """Return a tensor that is whole on every rank, divided as `example` is. The ranks exchange nothing."""
    if not isinstance(example, DTensor):
        return tensor
    return distribute_tensor(tensor, example.device_mesh, example.placements, src_data_rank=None)


def snapshot_on_first_rank(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return whole copies of the tensors on the first rank's host, and none on the others. All ranks must call this.

    Sharded tensors are gathered in turn, so a device holds only one of them whole at a time.
    """
    plain = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, DTensor)}
    copies = snapshot(plain) if ranks.is_first() else {}
    for name in sorted(tensors.keys() - plain.keys()):
        gathered = whole(tensors[name])
        if ranks.is_first():
            copies |= snapshot({name: gathered})
    return copies
