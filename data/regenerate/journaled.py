"""The loaded target writes only the replies that a journal lacks, and adds each to it as soon as it ends."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drafthead.data.claims import POLL_SECONDS
from drafthead.data.regenerate.journal import Journal
from drafthead.data.regenerate.local import LocalGenerator, OnProgress, Reply, Request


@dataclass(frozen=True)
class JournaledGenerator:
    """A `LocalGenerator` behind a journal. A reply that comes from the journal has no hidden states."""

    generator: LocalGenerator
    journal: Journal

    def write(self, requests: Sequence[Request], advance: OnProgress = lambda _: None) -> list[Reply]:
        """Return one reply for each request, in order."""
        replies = dict(self.stream(dict(enumerate(requests)), advance))
        return [replies[index] for index in range(len(requests))]

    def stream(self, waiting: dict[int, Request], advance: OnProgress) -> Iterator[tuple[int, Reply]]:
        """Do what `LocalGenerator.stream` does. It waits for another writer's replies only with nothing else to do."""
        queue: dict[int, Request] = {}  # that the target is yet to begin
        claimed: dict[int, Request] = {}  # those, and the ones that it is writing
        busy: dict[int, Request] = {}

        def admit_waiting() -> Iterator[tuple[int, Reply]]:
            while waiting:  # the caller may answer a reply that was found with the next turn
                triage = self.journal.triage(waiting)
                waiting.clear()
                queue.update(triage.claimed)
                claimed.update(triage.claimed)
                busy.update(triage.busy)
                advance(len(triage.found))
                yield from triage.found.items()

        try:
            while waiting or busy:
                waiting.update(busy)
                busy.clear()
                yield from admit_waiting()
                if busy and not queue:
                    time.sleep(POLL_SECONDS)
                    continue
                for key, reply in self.generator.stream(queue, advance):
                    request = claimed.pop(key)
                    self.journal.add(request, reply)
                    yield key, reply
                    for twin in [twin for twin, other in busy.items() if other.prompt == request.prompt]:
                        del busy[twin]
                        advance(1)
                        yield twin, reply
                    yield from admit_waiting()
        finally:
            self.journal.release(claimed.values())
