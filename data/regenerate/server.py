"""Replies from an OpenAI-compatible server, journalled as they arrive.

All shards share one pool of `data.server.concurrency` threads, each of which waits for one request at a time.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar
from weakref import WeakSet

from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.claims import POLL_SECONDS
from drafthead.data.regenerate.completions import CHAT, Choice, Dialect, EmptyReplyError, negotiate
from drafthead.data.regenerate.journal import SERVED, Journal
from drafthead.data.regenerate.local import OnProgress, Reply, Request
from drafthead.data.regenerate.openai_client import REPLIES_ARE_KEPT, Endpoint, RequestError
from drafthead.data.regenerate.shard_journal import ShardJournal
from drafthead.data.regenerate.store import Conditions, ReplyStore
from drafthead.errors import DraftheadError

# The run stops if more than half of a batch of prompts is refused, and more than this many.
TOLERATED_REFUSALS = 8
TOLERATED_REFUSALS_BEFORE_ANY_REPLY = 1
NO_REPLY = Reply([], finished=True, features=None)

Item = TypeVar("Item")
Result = TypeVar("Result")
OnReply = Callable[[Reply], None]


class RequestPool:
    """Threads that wait for a server, and that are abandoned at the first failure or when the pool is closed.

    A thread that waits on a socket cannot be interrupted. `ThreadPoolExecutor` would wait for it at exit, and so hold
    up Ctrl-C for as long as the server stalls. The threads of a `ThreadPool` are daemons, which end with the process.
    """

    def __init__(self, num_threads: int) -> None:
        self._threads = ThreadPool(num_threads)
        self._lock = threading.Lock()
        self._stop_reason: Future[Exception] = Future()
        self._waiting: WeakSet[SimpleQueue[Any]] = WeakSet()  # the queues that callers wait on

    @property
    def has_stopped(self) -> bool:
        """Whether a task has failed, or the pool is closed."""
        return self._stop_reason.done()

    def raise_if_stopped(self) -> None:
        """Raise what has stopped the pool, if anything has."""
        if self._stop_reason.done():
            raise self._stop_reason.result()

    def map(self, task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return the task's result for each item, or raise as soon as the pool stops. Any thread may call this."""
        results = dict(self.as_completed(task, items))
        return [results[index] for index in range(len(items))]

    def as_completed(self, task: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[tuple[int, Result]]:
        """Yield each item's index with the task's result as that comes, and raise as soon as the pool stops."""
        completed: SimpleQueue[tuple[int, Result] | None] = SimpleQueue()  # None says that the pool has stopped

        def run(index: int, item: Item) -> None:
            if self._stop_reason.done():
                return
            try:
                completed.put((index, task(item)))
            except Exception as error:
                self._stop(error)

        with self._lock:
            if self._stop_reason.done():
                completed.put(None)
            else:
                self._waiting.add(completed)
                self._threads.starmap_async(run, enumerate(items), chunksize=1)
        for _ in items:
            if (result := completed.get()) is None:
                raise self._stop_reason.result()
            yield result

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Run a block alone, and only if the pool has not stopped.

        A task must touch files, the tokenizer and the target only in here. Then an abandoned thread does no harm.
        """
        with self._lock:
            if self._stop_reason.done():
                raise CancelledError
            yield

    def close(self) -> None:
        """Drop the tasks that have not begun, and release every caller of `map`."""
        self._stop(DraftheadError("Regeneration was stopped", REPLIES_ARE_KEPT))
        self._threads.terminate()

    def _stop(self, reason: Exception) -> None:
        with self._lock:
            if not self._stop_reason.done():
                self._stop_reason.set_result(reason)
                for queue in self._waiting:
                    queue.put(None)


class Server:
    """One model on a server, as a context manager. Entering finds out which requests the server accepts.

    The model is `settings.model`, or else the first that is listed. An empty reply counts as a refusal, unless
    `immediate_stop` returns a stop token with which the target, too, answers that prompt.
    """

    writer = SERVED

    def __init__(
        self,
        settings: ServerSettings,
        generation: GenerationSettings,
        seed: int,
        chat: Chat,
        immediate_stop: Callable[[list[int]], int | None] = lambda prompt: None,
    ) -> None:
        self.endpoint = Endpoint(settings)
        self.latest_refusal = ""  # a message about the latest prompt that was refused
        self._generation = generation
        self._seed = seed
        self._chat = chat
        self._immediate_stop = immediate_stop
        self._has_replied = False

    def __enter__(self) -> Self:
        settings = self.endpoint.settings
        models = self.endpoint.list_models()
        preferred = Dialect(self._chat, self._generation, self._seed, model=settings.model or models[0].name)
        try:
            self._dialect = negotiate(self.endpoint, preferred)
        except RequestError as error:
            raise self.endpoint.explain(error) from None
        self._probe_body = self._dialect.body(self._dialect.probe)
        self._pool = RequestPool(settings.concurrency)
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()
        self.endpoint.close()

    @property
    def note(self) -> str:
        """A sentence that tells the user which model, route and fields are used."""
        dialect = self._dialect
        address = self.endpoint.address
        parts = [f"Replies come from {dialect.model} at {address.root}/v1{dialect.route}"]
        parts.append("as token ids" if dialect.returns_token_ids else "as text, which is encoded again")
        if dialect.route == CHAT:
            parts.append("through the server's own chat template")
        if dialect.left_out:
            parts.append(f"without the fields that it refuses ({', '.join(dialect.left_out)})")
        return address.redact(", ".join(parts) + ".")

    def generator(
        self, store: ReplyStore, author: str | None = None, shard_journal: Path | None = None
    ) -> "ServerGenerator":
        """Return a generator that stores its replies under the id of their `author`, or else the model's name.

        It also takes the replies in a `shard_journal` of the first release.
        """
        conditions = Conditions(author or self._dialect.model, self._generation, self._seed, self._chat.stop_tokens)
        earlier = ShardJournal(shard_journal, conditions._replace(author=self._dialect.model))
        return ServerGenerator(self, store.journal(conditions, self.writer), earlier)

    def trial_replies(self, requests: Sequence[Request]) -> list[Reply]:
        """Return a reply for each request, without journalling them. Some may be empty, but not all."""
        outcomes = self._pool.map(self._ask, requests)
        replies = [outcome if isinstance(outcome, Reply) else NO_REPLY for outcome in outcomes]
        if not any(reply.tokens for reply in replies):
            reason = outcomes[0] if isinstance(outcomes[0], RequestError) else EmptyReplyError()
            raise self.endpoint.error(f"answers no plain question as {self._dialect.model} ({reason})", "See its log.")
        return replies

    def journalled_replies(
        self, requests: Sequence[Request], journal: Journal, earlier: ShardJournal, advance: OnProgress
    ) -> list[Reply]:
        """Return a reply for each request, asking only for those that no journal has. A refused one is empty."""
        first_index: dict[tuple[int, ...], int] = {}  # of each prompt
        twins = [first_index.setdefault(tuple(request.prompt), index) for index, request in enumerate(requests)]
        pending = {index: requests[index] for index in first_index.values()}
        advance(len(requests) - len(pending))
        outcomes: dict[int, Reply | RequestError] = {}
        while pending:
            triage = journal.triage(pending)
            outcomes |= triage.found
            advance(len(triage.found))
            outcomes |= self._ask_claimed(triage.claimed, journal, earlier, advance)
            pending = triage.busy
            if pending and not triage.claimed:
                time.sleep(POLL_SECONDS)
        refusals = [outcome for outcome in outcomes.values() if isinstance(outcome, RequestError)]
        if len(refusals) < len(outcomes):
            self._has_replied = True
        self._require_few_refusals(refusals, num_prompts=len(outcomes))
        return [outcome if isinstance(outcome := outcomes[index], Reply) else NO_REPLY for index in twins]

    def _ask_claimed(
        self, claimed: dict[int, Request], journal: Journal, earlier: ShardJournal, advance: OnProgress
    ) -> dict[int, Reply | RequestError]:
        """Ask for these replies, and give up every claim. A refusal is not stored, so a fixed server is asked again."""
        unanswered = dict(claimed)

        def ask(index: int) -> Reply | RequestError:
            request = claimed[index]

            def add(reply: Reply, is_new: bool = True) -> None:
                journal.add(request, reply, is_new=is_new)
                unanswered.pop(index, None)

            reply = earlier.find(request)
            if reply and not self._dialect.is_empty(reply.tokens):
                with self._pool.exclusive():
                    add(reply, is_new=False)
                    advance(1)
                return reply
            outcome = self._ask(request, on_reply=add)
            with self._pool.exclusive():
                if isinstance(outcome, RequestError):
                    self.latest_refusal = self.endpoint.error(f"refused a prompt ({outcome})", "").cause
                advance(1)
            return outcome

        try:
            self._pool.raise_if_stopped()
            return dict(zip(claimed, self._pool.map(ask, list(claimed)), strict=True))
        finally:
            journal.release(list(unanswered.values()))

    def _require_few_refusals(self, refusals: Sequence[RequestError], num_prompts: int) -> None:
        tolerated = TOLERATED_REFUSALS if self._has_replied else TOLERATED_REFUSALS_BEFORE_ANY_REPLY
        if len(refusals) > max(tolerated, num_prompts / 2):
            raise self.endpoint.error(
                f"refuses {len(refusals)} of {num_prompts} prompts ({refusals[0]})",
                f"Fix the server, or leave such prompts out. {REPLIES_ARE_KEPT}",
            )

    def _ask(self, request: Request, on_reply: OnReply = lambda _: None) -> Reply | RequestError:
        """Return the reply, or the error if the server refuses this prompt alone. Raise if it fails altogether.

        The pool may stop before this returns, so `on_reply` gets the reply as soon as its tokens arrive.
        """
        try:
            outcome = self._ask_once(request, on_reply)
            if isinstance(outcome, Reply):
                return outcome
            # The probe fails too if the server is at fault. If it passes, the server may only just have recovered.
            self.endpoint.post(self._dialect.route, self._probe_body, Choice.parse)
            return self._ask_once(request, on_reply)
        except RequestError as error:
            raise self.endpoint.explain(error) from None

    def _ask_once(self, request: Request, on_reply: OnReply) -> Reply | RequestError:
        try:
            return self._complete(request, on_reply)
        except RequestError as error:
            if not error.may_be_the_prompts_fault:
                raise
            return error

    def _complete(self, request: Request, on_reply: OnReply) -> Reply:
        choice = self.endpoint.post(self._dialect.route, self._dialect.body(request), Choice.parse)
        return self._receive(request, choice, on_reply)

    def _receive(self, request: Request, choice: Choice, on_reply: OnReply) -> Reply:
        """Read the reply and pass it to `on_reply` under one lock, so that the pool cannot stop between the two."""
        with self._pool.exclusive():
            reply = self._read_reply(request, choice)
            on_reply(reply)
        return reply

    def _read_reply(self, request: Request, choice: Choice) -> Reply:
        try:
            return self._dialect.reply(request, choice)
        except EmptyReplyError:
            stop_token = self._immediate_stop(request.prompt)
            if stop_token is None:
                raise
            return Reply([stop_token], finished=True, features=None)


@dataclass(frozen=True)
class ServerGenerator:
    """A `ReplyGenerator` for one shard, which asks the server for what the journals lack."""

    server: Server
    journal: Journal
    earlier: ShardJournal

    def write(self, requests: Sequence[Request], advance: OnProgress = lambda _: None) -> list[Reply]:
        """Return one reply for each request, in order. It is empty if the server refuses the prompt."""
        return self.server.journalled_replies(requests, self.journal, self.earlier, advance)
