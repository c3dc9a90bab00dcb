"""Where the features that a drafter reads come from. Here that is the frozen target; `joint` trains it too."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from drafthead.data.prepare import PreparedData
from drafthead.models import ranks
from drafthead.models.batch import Batch
from drafthead.models.drafters.checkpoint import Drift
from drafthead.models.parts import Part
from drafthead.models.target.lora import Adapter
from drafthead.train.sampler import deal

# Noise on the features that a drafter reads, so that it learns to cope with its own imperfect ones.


def with_noise(batch: Batch, amount: float, seeds: Sequence[Sequence[int]]) -> Batch:
    """Uniform noise of up to `amount` times each row's RMS, so that one setting suits targets of any scale.

    Each document has its own seed: its noise does not depend on the rank or micro-batch that it lands in.
    """
    if not amount:
        return batch
    device = batch.tokens.device
    words = [int(np.random.SeedSequence(seed).generate_state(1)[0]) for seed in seeds]
    generators = [torch.Generator(device).manual_seed(word) for word in words]

    def jitter(state: Tensor) -> Tensor:
        noise = torch.empty_like(state, dtype=torch.float32)
        for span, generator in zip(batch.spans, generators, strict=True):
            noise[span.rows].uniform_(-amount, amount, generator=generator)
        return state + noise * state.float().square().mean(-1, keepdim=True).sqrt()

    return replace(batch, features=batch.features.map(jitter))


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


# Read the next batch, and copy it to the device, while this one is trained on.

Key = TypeVar("Key")
Loaded = TypeVar("Loaded")


def one_ahead(load: Callable[[Key], Loaded], keys: Iterable[Key]) -> Generator[Loaded, None, None]:
    """As `map`, with the loading on another thread. An error is raised where its result is asked for."""
    with ThreadPoolExecutor(1) as thread:
        for due in _with_next_begun(thread.submit(load, key) for key in keys):
            yield due.result()


def prefetched(read: Callable[[Key], Batch], keys: Iterable[Key], device: torch.device) -> Generator[Batch, None, None]:
    """Yield each key's batch on the device. `read` gives it on the host, and runs on another thread.

    Only the caller's thread gives the device work, as Metal aborts the process when two do.
    """
    if device.type != "cuda":
        with closing(one_ahead(read, keys)) as batches:
            yield from (batch.to(device) for batch in batches)
        return
    copies, work = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def read_pinned(key: Key) -> Batch:
        torch.cuda.set_device(device)  # or pinning from this thread would take memory on the first GPU
        return read(key).map(Tensor.pin_memory)

    def start_copy(batch: Batch) -> tuple[Batch, torch.cuda.Event]:
        with torch.cuda.stream(copies):
            return batch.to(device), copies.record_event()

    def hand_over(tensor: Tensor) -> Tensor:
        tensor.record_stream(work)  # or its memory could go to the next copy while it is still read
        return tensor

    with closing(one_ahead(read_pinned, keys)) as batches:
        for batch, copied in _with_next_begun(map(start_copy, batches)):
            work.wait_event(copied)
            yield batch.map(hand_over)


def _with_next_begun(items: Iterable[Loaded]) -> Iterator[Loaded]:
    """Yield each item only once the one behind it has been asked for."""
    for item, _ in pairwise(chain(items, [None])):
        assert item is not None
        yield item
