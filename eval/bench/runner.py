"""Put servers under load, in turns, until the repeats are enough for a verdict."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from drafthead.configs.server_url import ServerAddress, key_variable
from drafthead.errors import InputError
from drafthead.eval.bench.changes import load_changes, repeats_by_side
from drafthead.eval.bench.client import TIMED_OUT, BenchClient, connect
from drafthead.eval.bench.guardrails import DEFAULT_MARGINS, GuardrailCheck, Margins, check_load, outcome_of
from drafthead.eval.bench.measurement import BenchWorkload, Repeat, SideMeasurement, Sides, TimedReply
from drafthead.eval.bench.prometheus import Reading, use_between
from drafthead.progress import SILENT, Advance, Progress

MAX_REPEATS = 48
_NOT_SENT = "not sent after timeouts"
_ACCESS_DENIED = ("HTTP 401", "HTTP 403")
_METRICS_POLL_SECONDS = 0.5
_LAG_PROBE_SECONDS = 0.01
# Both are counted beyond one for each connection.
_EXTRA_WARM_UP_REQUESTS = 2
_EXTRA_TIMEOUTS_BEFORE_GIVING_UP = 2

# Brings the live sides to a number of repeats at each of the given loads, and returns all that they have done so far.
TakeRepeats = Callable[[int, Sequence[int]], Sides]


@dataclass(frozen=True)
class StoppingRule:
    """Doubles the repeats of each load that is still undecided, until there is a verdict or the limit is reached.

    Every look at the intervals is another chance for noise to pass. Doubling keeps the looks few.
    """

    margins: Margins = field(default_factory=DEFAULT_MARGINS.copy)
    max_repeats: int = MAX_REPEATS
    saved_sides: Sides = field(default_factory=dict)  # measured earlier, so they take no more repeats
    before_more_repeats: Callable[[Sides], object] = lambda sides: None  # called with all that is measured so far

    def run(self, take_repeats: TakeRepeats, workload: BenchWorkload) -> Sides:
        """Take repeats for as long as the rule asks, and return the saved and the live sides together."""
        num_repeats = workload.repeats
        open_loads = workload.concurrency
        while True:
            sides = self.saved_sides | take_repeats(num_repeats, open_loads)
            if num_repeats >= self.max_repeats:
                return sides
            checks = []
            for concurrency in open_loads:
                checks += self._check(sides, workload, concurrency)
            if outcome_of(checks) != "inconclusive":
                return sides
            self.before_more_repeats(sides)
            open_loads = sorted({check.concurrency for check in checks if check.status == "inconclusive"})
            num_repeats = min(2 * num_repeats, self.max_repeats)

    def _check(self, sides: Sides, workload: BenchWorkload, concurrency: int) -> list[GuardrailCheck]:
        repeats = repeats_by_side(sides, concurrency)
        if len(repeats) == 1:
            # A side that is saved for later gets no second chance, so it goes on until it would pass against itself.
            (only_side,) = repeats.values()
            rotated = [*only_side[1:], only_side[0]]
            repeats = {"baseline": only_side, "candidate": rotated}
        return check_load(concurrency, load_changes(repeats, workload.is_greedy), self.margins)


def measure_sides(
    addresses: Mapping[str, ServerAddress],
    workload: BenchWorkload,
    *,
    model: str | None = None,
    timeout: float = 120,
    rule: StoppingRule | None = None,
    progress: Progress = SILENT,
) -> Sides:
    """Measure the servers for as long as the rule asks. Without a rule, take the workload's repeats and no more.

    `addresses` are by the side's name, and `timeout` is in seconds for one whole reply.
    """
    live_sides = [
        _LiveSide(name=name, address=address, workload=workload, model=model, timeout=timeout, progress=progress)
        for name, address in addresses.items()
    ]
    session = uuid.uuid4().hex

    def take_repeats(num_repeats: int, loads: Sequence[int]) -> Sides:
        for concurrency in loads:
            _take_turns(live_sides, concurrency, num_repeats, progress)
        return {side.name: side.measurement(session) for side in live_sides}

    if rule is None:
        return take_repeats(workload.repeats, workload.concurrency)
    return rule.run(take_repeats, workload)


def _take_turns(sides: Sequence["_LiveSide"], concurrency: int, num_repeats: int, progress: Progress) -> None:
    """Bring each side to `num_repeats` at one load.

    One server works at a time, in the order A B B A, so that a drifting machine weighs on both alike.
    """
    num_done = len(sides[0].repeats_by_load.get(concurrency, []))
    if num_done:
        progress.note(f"At concurrency {concurrency}, {num_done} repeats give no verdict. Going on to {num_repeats}.")
    requests_per_repeat = len(sides[0].workload.request_order(concurrency, repeat_index=0))
    num_requests = len(sides) * (num_repeats - num_done) * requests_per_repeat
    with progress.task(f"Concurrency {concurrency}", num_requests) as advance:
        for side in sides:
            asyncio.run(side.warm_up(concurrency))
        for repeat_index in range(num_done, num_repeats):
            turn_order = sides[::-1] if repeat_index % 2 else sides
            for side in turn_order:
                asyncio.run(side.take_repeat(concurrency, repeat_index, advance))


@dataclass
class _LiveSide:
    """A running server, and the repeats that it has been put through so far."""

    name: str
    address: ServerAddress
    workload: BenchWorkload
    model: str | None
    timeout: float
    progress: Progress
    repeats_by_load: dict[int, list[Repeat]] = field(default_factory=dict)
    reported_error_kinds: set[str] = field(default_factory=set)
    timeouts_in_a_row: int = 0

    async def warm_up(self, concurrency: int) -> None:
        """Send a few requests that are not counted. A server that denies all of its first ones ends the run."""
        self.timeouts_in_a_row = 0
        async with connect(self.address, self.timeout, self._report_error) as client:
            self.model = self.model or await client.first_model()
            order = self.workload.request_order(concurrency, repeat_index=-1)
            order = order[: concurrency + _EXTRA_WARM_UP_REQUESTS]
            replies = await self._send_all(client, order, concurrency, advance=lambda amount, status: None)
        is_first_load = not self.repeats_by_load
        if is_first_load and all(reply.error in _ACCESS_DENIED for reply in replies):
            raise InputError(f"The {self.name} denies access ({replies[0].error})", self._key_cure())

    async def take_repeat(self, concurrency: int, repeat_index: int, advance: Advance) -> None:
        """Time one repeat, while watching the client's own lag and the engine's counters."""
        order = self.workload.request_order(concurrency, repeat_index)
        lags: list[float] = []
        metrics_during: list[Reading] = []
        has_ended = asyncio.Event()
        # New connections: a server closes those that sat idle during the other side's turn.
        async with connect(self.address, self.timeout, self._report_error) as client:
            metrics_before = {} if self._is_stalled(concurrency) else await client.read_metrics()
            async with asyncio.TaskGroup() as group:
                watchers = [group.create_task(_watch_lag(lags))]
                if metrics_before:
                    watchers.append(group.create_task(_watch_metrics(client, metrics_during, has_ended)))
                start = time.perf_counter()
                replies = await self._send_all(client, order, concurrency, advance)
                seconds = time.perf_counter() - start
                has_ended.set()
                for watcher in watchers:
                    watcher.cancel()
            metrics_after = await client.read_metrics() if metrics_before else {}
        repeat = Repeat(
            replies=replies,
            seconds=seconds,
            client_lag=fmean(lags) if lags else 0.0,
            engine=use_between(metrics_before, metrics_during, metrics_after),
        )
        self.repeats_by_load.setdefault(concurrency, []).append(repeat)

    def measurement(self, session: str) -> SideMeasurement:
        """Return all that has been measured so far."""
        return SideMeasurement(
            session=session,
            url=self.address.redact(self.address.root),
            model=self.model and self.address.redact(self.model),
            workload=self.workload,
            loads=[self.repeats_by_load[concurrency] for concurrency in self.workload.concurrency],
        )

    async def _send_all(
        self, client: BenchClient, order: list[int], concurrency: int, advance: Advance
    ) -> list[TimedReply]:
        """Send the prompts with these indices. Each connection sends its next request when its last has ended."""
        unsent = iter(enumerate(order))  # shared by the connections
        replies = [TimedReply(prompt=prompt_index, error=_NOT_SENT) for prompt_index in order]
        salt_prefix = uuid.uuid4().hex

        async def run_connection() -> None:
            for position, prompt_index in unsent:
                if not self._is_stalled(concurrency):
                    # A salt for each pass: prompts share cached prefixes with each other, but never with themselves.
                    pass_index = position // len(self.workload.prompts)
                    cache_salt = f"{salt_prefix}{pass_index}"
                    reply = await client.request(self.model, self.workload, prompt_index, cache_salt)
                    replies[position] = reply
                    self.timeouts_in_a_row = self.timeouts_in_a_row + 1 if reply.error == TIMED_OUT else 0
                advance(1, self.name)

        await asyncio.gather(*(run_connection() for _ in range(concurrency)))
        return replies

    def _is_stalled(self, concurrency: int) -> bool:
        """Return whether so many requests in a row have timed out that the rest of the load is not sent."""
        return self.timeouts_in_a_row >= concurrency + _EXTRA_TIMEOUTS_BEFORE_GIVING_UP

    def _report_error(self, kind: str, detail: str) -> None:
        """Show the first failure of each kind."""
        if kind in self.reported_error_kinds:
            return
        self.reported_error_kinds.add(kind)
        message = f"A request to the {self.name} failed ({kind}): {detail}"
        if kind in _ACCESS_DENIED:
            message += f" {self._key_cure()}"
        self.progress.note(message)

    def _key_cure(self) -> str:
        return f"Put a valid key in {key_variable(self.name)}."


async def _watch_metrics(client: BenchClient, readings: list[Reading], has_ended: asyncio.Event) -> None:
    """Read the metrics during a repeat. The KV cache's use is a gauge, which is zero again once the load has ended."""
    await asyncio.sleep(_METRICS_POLL_SECONDS / 10)
    while not has_ended.is_set():  # an HTTP library may swallow a cancellation
        readings.append(await client.read_metrics())
        await asyncio.sleep(_METRICS_POLL_SECONDS)


async def _watch_lag(lags: list[float]) -> None:
    """Record how late the client wakes from each sleep. One that is busy, or short of a core, reads chunks as late."""
    while True:
        due = time.perf_counter() + _LAG_PROBE_SECONDS
        await asyncio.sleep(_LAG_PROBE_SECONDS)
        lags.append(max(0, time.perf_counter() - due))
