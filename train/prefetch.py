"""Read the next batch, and copy it to the device, while this one is trained on."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, pairwise
from typing import TypeVar

import torch
from torch import Tensor

from drafthead.models.batch import Batch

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
