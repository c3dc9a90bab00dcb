"""The target's hidden states, as drafters read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from drafthead.models.transfer import upload


@dataclass(frozen=True)
class Features:
    """Tap `i` is the input of the target's layer `i`; `final` is its state after the last norm."""

    final: Tensor  # [..., hidden]
    taps: dict[int, Tensor]  # each [..., hidden]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Features":
        return Features(change(self.final), {layer: change(state) for layer, state in self.taps.items()})

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice | Tensor, ...]) -> "Features":
        return self.map(lambda state: state[index])

    def states(self) -> list[Tensor]:
        return [self.final, *self.taps.values()]

    def to(self, device: torch.device | str) -> "Features":
        return self.map(lambda state: upload(state, torch.device(device)))

    def split(self, lengths: Sequence[int]) -> list["Features"]:
        """Return views of consecutive runs of rows."""
        return [self[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]

    def finite_rows(self) -> Tensor:
        """Return whether each row is finite in every state."""
        return torch.stack([state.isfinite().all(-1) for state in self.states()]).all(0)

    @staticmethod
    def cat(parts: Sequence["Features"]) -> "Features":
        return Features(
            torch.cat([part.final for part in parts]),
            {layer: torch.cat([part.taps[layer] for part in parts]) for layer in parts[0].taps},
        )
