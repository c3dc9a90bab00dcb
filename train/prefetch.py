"""Load the next batch while this one is trained on."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import TypeVar

Key = TypeVar("Key")
Loaded = TypeVar("Loaded")


def one_ahead(load: Callable[[Key], Loaded], keys: Iterable[Key]) -> Generator[Loaded, None, None]:
    """As `map`, with the loading on another thread. An error is raised where its result is asked for."""
    with ThreadPoolExecutor(1) as thread:
        for due, _ in pairwise(chain((thread.submit(load, key) for key in keys), [None])):
            assert due is not None
            yield due.result()
