"""The target's part in a training step. Here it is frozen; in `joint.py` an adapter of it is trained too."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from drafthead.data.prepare import PreparedData
from drafthead.models import ranks
from drafthead.models.batch import Batch
from drafthead.models.drafters.checkpoint import Drift
from drafthead.models.parts import Part
from drafthead.models.target.lora import Adapter
from drafthead.train.sampler import split_into_micro_batches


class TrainingTarget(nn.Module):
    """The target as the trainer sees it: what the drafter reads, and what it is validated on.

    This class leaves the target frozen, and has no parameters. Those of a subclass are trained and checkpointed with
    the drafter's.
    """

    def __init__(self, data: PreparedData) -> None:
        super().__init__()
        self.data = data

    def forward(self, batch: Batch, fraction_done: float) -> tuple[Batch, Tensor]:
        """Return the batch that the drafter reads at this point of the training, and the target's loss as a sum."""
        return batch, batch.tokens.new_zeros(()).float()

    def original(self) -> AbstractContextManager[object]:
        """Return a context in which the target computes what it did before training."""
        return nullcontext()

    def trains_all_weights(self, fraction_done: float) -> bool:
        """Return whether all weights that are to be trained have begun to train at this point."""
        return True

    def recomputable(self) -> list[Part]:
        """Return the parts of `forward` that activation checkpointing should recompute."""
        return []

    def require_finite_hidden_states(self, indices: Sequence[int]) -> None:
        """Raise an error that names the first of these training documents whose hidden states are not finite.

        All ranks must call it.
        """
        with self.original():
            for index in indices:
                self.data.train.batch([index], depth=1)

    def validation_batches(self, depth: int, batch_tokens: int) -> Iterator[Batch]:
        """Yield this rank's validation documents, with replies that the target in its present state would write."""
        dataset = self.data.validation
        micro_batches = split_into_micro_batches(range(len(dataset)), dataset.lengths, ranks.count(), batch_tokens)[
            ranks.index()
        ]
        for indices in micro_batches:
            batch = dataset.batch(indices or [0], depth)  # a sharded target needs every rank in every pass
            if indices:
                yield batch

    def drift(self) -> Drift | None:
        """Return how far the target was from the original in the latest validation. All ranks must call it."""
        return None

    def adapter(self) -> Adapter | None:
        """Return the adapter that the target must be served with, if there is one."""
        return self.data.train.target.embed_head.adapter

    def restore(self) -> None:
        """Undo whatever training has done to the loaded target."""
