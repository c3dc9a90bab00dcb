"""Where the features that a drafter reads come from. Here that is the frozen target; `joint` trains it too."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial

from torch import Tensor, nn

from drafthead.data.prepare import PreparedData
from drafthead.models import ranks
from drafthead.models.batch import Batch
from drafthead.models.drafters.checkpoint import Drift
from drafthead.models.parts import Part
from drafthead.models.target.lora import Adapter
from drafthead.train.prefetch import prefetched
from drafthead.train.sampler import deal


class Source(nn.Module):
    """Its parameters, if it has any, are trained and checkpointed with the drafter's."""

    def __init__(self, data: PreparedData) -> None:
        super().__init__()
        self.data = data

    def batches(self, groups: Iterable[Sequence[int]], depth: int) -> Generator[Batch, None, None]:
        """Yield training documents with the original target's features, which teach. Live ones are not checked."""
        corpus = self.data.train
        with closing(prefetched(partial(corpus.read, depth=depth), groups, corpus.target.ends.device)) as batches:
            for batch in batches:
                with self.original_target():
                    complete = corpus.with_features(batch)
                yield complete

    def require_finite_features(self, indices: Sequence[int]) -> None:
        """Name a training document whose live features are not finite, if there is one. All ranks must call it."""
        with self.original_target():
            for index in indices:
                self.data.train.batch([index], 1)

    def original_target(self) -> AbstractContextManager[object]:
        """Return a context in which the target computes what it did before training."""
        return nullcontext()

    def forward(self, batch: Batch, done: float) -> tuple[Batch, Tensor]:
        """What the drafter reads when this share of the steps is done, and the source's own loss, as a sum."""
        return batch, batch.tokens.new_zeros(()).float()

    def is_whole(self, done: float) -> bool:
        """Whether all that is to be trained has begun to train."""
        return True

    def recomputable(self) -> list[Part]:
        return []

    def validation(self, depth: int, batch_tokens: int) -> Iterator[Batch]:
        """This rank's validation documents, as the target writes them now."""
        corpus = self.data.validation
        for group in deal(range(len(corpus)), corpus.lengths, ranks.count(), batch_tokens)[ranks.index()]:
            batch = corpus.batch(group or [0], depth)  # a sharded target needs every rank in every pass
            if group:
                yield batch

    def drift(self) -> Drift | None:
        """How far the target had moved from the original in the latest validation. All ranks must call it."""
        return None

    def adapter(self) -> Adapter | None:
        """What the target must be served with."""
        return self.data.train.target.ends.adapter

    def release(self) -> None:
        """Leave the target as it was found."""
