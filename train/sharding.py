"""Train a drafter whose weights and gradients are divided among the ranks by FSDP2. The optimizer's state follows.

Each of the drafter's `shardable_layers` is gathered only while it computes. All other weights are gathered for a whole
pass of the objective, because the loss reads heads and tables outside any module's `forward`.

FSDP changes a module for good, so it gets a copy of the drafter. The original stays plain, and has no values while the
copy trains. It gets them back for each validation, which therefore needs no rank to keep step with another.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh

from drafthead.models import ranks
from drafthead.models.drafters.base import Drafter
from drafthead.train.loss import Objective
from drafthead.train.sharded_tensors import whole


class DrafterSharding:
    """Puts a sharded drafter in the place of an objective's own. All ranks must make every call and pass."""

    def __init__(self, objective: Objective) -> None:
        from torch.distributed.fsdp import fully_shard  # FSDP is slow to import.

        plain = objective.drafter
        for tensor in plain.state_dict().values():
            distributed.broadcast(tensor, 0)  # rounding may have given the ranks different first weights
        self._objective = objective
        self._plain = plain
        self._sharded = _copy_without_new_memory(plain)
        objective.drafter = self._sharded

        mesh = init_device_mesh(plain.vocabulary.device.type, (ranks.count(),))
        frozen = {weight for weight in self._sharded.parameters() if not weight.requires_grad}
        for module in [*self._sharded.shardable_layers(), objective]:
            fully_shard(module, mesh=mesh, ignored_params=frozen)
        self._free_plain_weights()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Give the objective its plain drafter, with the present weights, while this context lasts."""
        self.gather()
        try:
            yield
        finally:
            self._objective.drafter = self._sharded
            self._free_plain_weights()

    @torch.no_grad()
    def gather(self) -> None:
        """Give the objective its plain drafter back, with the present weights."""
        for name, weight in self._plain.named_parameters():
            weight.data = whole(self._sharded.get_parameter(name).detach())
        self._objective.drafter = self._plain

    def _free_plain_weights(self) -> None:
        """Keep only the shapes of the plain drafter's trained weights. Whatever reads one by mistake finds NaN."""
        for weight in self._plain.parameters():
            if weight.requires_grad:
                weight.data = weight.new_full((), torch.nan).expand_as(weight)


def _copy_without_new_memory(drafter: Drafter) -> Drafter:
    """Return a drafter with modules and parameters of its own, whose values lie where the original's do."""
    borrowed = [value for value in vars(drafter).values() if isinstance(value, Tensor)]
    copies: dict[int, Any] = {id(tensor): tensor for tensor in [*borrowed, *drafter.buffers()]}
    copies |= {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in drafter.parameters()}
    return copy.deepcopy(drafter, copies)
