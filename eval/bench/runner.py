"""Put servers under load, in turns."""

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from drafthead.configs.server_url import Address, key_variable
from drafthead.errors import InputError
from drafthead.eval.bench.client import TIMED_OUT, Client, connected
from drafthead.eval.bench.measurement import Measurement, Repeat, Reply, Workload
from drafthead.eval.bench.prometheus import Reading, use_between
from drafthead.eval.bench.stopping import Sides, StoppingRule
from drafthead.progress import SILENT, Advance, Progress

NOT_SENT = "not sent after timeouts"
DENIED = ("HTTP 401", "HTTP 403")
POLL_SECONDS = 0.5
TICK_SECONDS = 0.01
SPARE = 2  # requests beyond one a connection: so many warm a server up, and so many timeouts in a row end a load


def measure(
    addresses: Mapping[str, Address],
    workload: Workload,
    *,
    model: str | None = None,
    timeout: float = 120,
    rule: StoppingRule | None = None,
    progress: Progress = SILENT,
) -> Sides:
    """Measure the servers for as long as the rule asks. Without one, take the workload's repeats and no more.

    One server works at a time, in the order A B B A, so that a drifting machine weighs on both alike.
    """
    sides = [_Side(name, address, workload, model, timeout, progress) for name, address in addresses.items()]
    session = uuid.uuid4().hex

    def take(repeats: int, loads: Sequence[int]) -> Sides:
        for concurrency in loads:
            done = len(sides[0].loads.get(concurrency, []))
            if done:
                progress.note(f"{done} repeats at concurrency {concurrency} cannot tell yet: going on to {repeats}.")
            total = len(sides) * (repeats - done) * len(workload.order(concurrency, 0))
            with progress.task(f"Concurrency {concurrency}", total) as advance:
                for side in sides:
                    asyncio.run(side.warm_up(concurrency))
                for repeat in range(done, repeats):
                    for side in reversed(sides) if repeat % 2 else sides:
                        asyncio.run(side.repeat(concurrency, repeat, advance))
        return {side.name: side.result(session) for side in sides}

    return rule.run(take, workload) if rule else take(workload.repeats, workload.concurrency)


@dataclass
class _Side:
    name: str
    address: Address
    workload: Workload
    model: str | None
    timeout: float
    progress: Progress
    loads: dict[int, list[Repeat]] = field(default_factory=dict)  # by concurrency
    told: set[str] = field(default_factory=set)
    timeouts: int = 0  # in a row

    async def warm_up(self, concurrency: int) -> None:
        self.timeouts = 0
        async with connected(self.address, self.timeout, self._tell) as client:
            self.model = self.model or await client.first_model()
            order = self.workload.order(concurrency, -1)[: concurrency + SPARE]
            replies = await self._send(client, order, concurrency, lambda amount, status: None)
        if not self.loads and all(reply.error in DENIED for reply in replies):
            raise InputError(f"The {self.name} denies access ({replies[0].error})", self._key_cure)

    async def repeat(self, concurrency: int, number: int, advance: Advance) -> None:
        # New connections: a server closes those that sat idle during the other side's turn.
        async with connected(self.address, self.timeout, self._tell) as client:
            before = {} if self.timeouts >= concurrency + SPARE else await client.metrics()
            during: list[Reading] = []
            lags: list[float] = []
            ended = asyncio.Event()
            async with asyncio.TaskGroup() as group:
                watchers = [group.create_task(_watch_lag(lags))]
                watchers += [group.create_task(_watch_cache(client, during, ended))] if before else []
                start = time.perf_counter()
                replies = await self._send(client, self.workload.order(concurrency, number), concurrency, advance)
                seconds = time.perf_counter() - start
                ended.set()
                for watcher in watchers:
                    watcher.cancel()
            engine = use_between(before, during, before and await client.metrics())
        repeat = Repeat(replies=replies, seconds=seconds, client_lag=fmean(lags or [0]), engine=engine)
        self.loads.setdefault(concurrency, []).append(repeat)

    async def _send(self, client: Client, order: list[int], concurrency: int, advance: Advance) -> list[Reply]:
        """Each connection sends its next request when its last has ended."""
        waiting, salt = iter(enumerate(order)), uuid.uuid4().hex
        replies = [Reply(prompt=prompt, error=NOT_SENT) for prompt in order]

        async def connection() -> None:
            for slot, prompt in waiting:
                if self.timeouts < concurrency + SPARE:
                    # A salt for each pass: prompts share cached prefixes with each other, but never with themselves.
                    own_salt = f"{salt}{slot // len(self.workload.prompts)}"
                    replies[slot] = await client.ask(self.model, self.workload, prompt, own_salt)
                    self.timeouts = self.timeouts + 1 if replies[slot].error == TIMED_OUT else 0
                advance(1, self.name)

        await asyncio.gather(*(connection() for _ in range(concurrency)))
        return replies

    def _tell(self, kind: str, detail: str) -> None:
        if kind not in self.told:
            self.told.add(kind)
            cure = f" {self._key_cure}" if kind in DENIED else ""
            self.progress.note(f"A request to the {self.name} failed ({kind}): {detail}{cure}")

    @property
    def _key_cure(self) -> str:
        return f"Put a valid key in {key_variable(self.name)}."

    def result(self, session: str) -> Measurement:
        url, model = self.address.hidden(self.address.root), self.model and self.address.hidden(self.model)
        loads = [self.loads[concurrency] for concurrency in self.workload.concurrency]
        return Measurement(session=session, url=url, model=model, workload=self.workload, loads=loads)


async def _watch_cache(client: Client, readings: list[Reading], ended: asyncio.Event) -> None:
    """The cache's use is a gauge, which reads zero again once the load has ended."""
    await asyncio.sleep(POLL_SECONDS / 10)
    while not ended.is_set():  # an HTTP library may swallow a cancellation
        readings.append(await client.metrics())
        await asyncio.sleep(POLL_SECONDS)


async def _watch_lag(lags: list[float]) -> None:
    """A client that is busy, or short of a core, reads chunks as late as it wakes from a sleep."""
    while True:
        due = time.perf_counter() + TICK_SECONDS
        await asyncio.sleep(TICK_SECONDS)
        lags.append(max(0, time.perf_counter() - due))
