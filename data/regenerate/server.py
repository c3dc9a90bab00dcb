"""Replies from an OpenAI-compatible server, for many shards at once. One thread makes all the calls."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.tokenization import Chat
from drafthead.data.regenerate.completions import CHAT, EMPTY, NO_ROUTE, Choice, Dialect
from drafthead.data.regenerate.journal import Journal, reply_keys
from drafthead.data.regenerate.local import Reply, Request
from drafthead.data.regenerate.openai_client import KEPT, Endpoint, Failure, Result
from drafthead.errors import DraftheadError, InputError

FEW_REFUSALS = 8
NO_REPLY = Reply([], finished=True, features=None)


class Listed(NamedTuple):
    """A model as /v1/models gives it."""

    name: str
    root: str = ""  # the folder or hub id that it was loaded from, if the server says
    is_adapter: bool = False

    @staticmethod
    def all_of(page: Any) -> list["Listed"]:
        return [Listed(str(one["id"]), str(one.get("root") or ""), bool(one.get("parent"))) for one in page["data"]]


class Server:
    def __init__(
        self,
        settings: ServerSettings,
        generation: GenerationSettings,
        seed: int,
        chat: Chat | None,
        immediate_stop: Callable[[list[int]], int | None] = lambda prompt: None,
    ) -> None:
        """Without a `chat`, entering only lists the server's models. With one, it asks `settings.model`.

        An empty reply is a fault, unless `immediate_stop` gives a stop token with which the target answers that prompt.
        """
        self._immediate_stop = immediate_stop
        self._endpoint, self._chat, self._sampling = Endpoint(settings), chat, (generation, seed)
        self.refusal = ""  # the latest of a single prompt
        self._lock, self._closed, self._answered = threading.Lock(), False, False

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.models = self._run(self._models())
            if self._chat:
                model = self._endpoint.settings.model or self.models[0].name
                self._dialect = self._run(Dialect(self._chat, *self._sampling, model).agreed_with(self._endpoint))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._cancel(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def note(self) -> str:
        """What is used, for the user and the record."""
        dialect = self._dialect
        parts = [f"Replies come from {dialect.model} at {self._endpoint.address.root}/v1{dialect.route}"]
        parts += ["as token ids" if dialect.token_ids else "as text, which is encoded again"]
        parts += ["through the server's own chat template"] * (dialect.route == CHAT)
        parts += [f"without the fields that it refuses ({', '.join(dialect.left_out)})"] * bool(dialect.left_out)
        return self._endpoint.address.hidden(", ".join(parts) + ".")

    def writer(self, journal_path: Path, author: str | None = None) -> "ServerGenerator":
        """Return a writer that journals its replies under the key of their `author`, or else the model's name."""
        return ServerGenerator(self, Journal(journal_path), author or self._dialect.model)

    def try_out(self, requests: Sequence[Request]) -> list[Reply]:
        """Return replies that are not kept. Some may be empty, but not all."""
        return self._run(self._try_out(requests))

    def error(self, cause: str, cure: str) -> InputError:
        return self._endpoint.error(cause, cure)

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        try:
            with self._lock:  # so that no work slips in behind `_cancel`
                if self._closed:
                    work.close()
                    raise CancelledError
                future = asyncio.run_coroutine_threadsafe(work, self._loop)
            return future.result()
        except CancelledError:
            raise DraftheadError("Regeneration was stopped", KEPT) from None
        except Failure as failure:
            raise self._endpoint.explained(failure) from None

    async def _cancel(self) -> None:
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:  # a connecting call may swallow a cancellation
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=0.1)
        await self._endpoint.close()

    async def _models(self) -> list[Listed]:
        try:  # asked even when the model is named: it is quick, so silence means that nothing is there
            listed = await self._endpoint.call("/models", None, Listed.all_of)
        except Failure as failure:
            if failure.may_pass:
                raise
            listed = []
        if not (listed or self._endpoint.settings.model):
            raise self._endpoint.error("lists no model at /v1/models", "Mend its URL, or set data.server.model.")
        return listed

    async def _try_out(self, requests: Sequence[Request]) -> list[Reply]:
        outcomes = await asyncio.gather(*map(self._ask, requests))
        if not any(isinstance(outcome, Reply) and outcome.tokens for outcome in outcomes):
            reason = outcomes[0] if isinstance(outcomes[0], Failure) else EMPTY
            raise self.error(f"answers no plain question as {self._dialect.model} ({reason})", "See its log.")
        return [outcome if isinstance(outcome, Reply) else NO_REPLY for outcome in outcomes]

    async def _write(
        self, journal: Journal, author: str, requests: Sequence[Request], advance: Callable[[float], None]
    ) -> list[Reply]:
        dialect, refusals = self._dialect, []
        terms = dialect.generation, dialect.seed, dialect.chat.stop_tokens
        keys = reply_keys(requests, author, *terms)
        # A journal of the first release has its replies under the model's name, and may hold empty ones.
        for key, named in zip(keys, reply_keys(requests, dialect.model, *terms), strict=True):
            if (reply := journal.replies.pop(named, None)) and not dialect.is_empty(reply.tokens):
                journal.replies[key] = reply
        copies, distinct = Counter(keys), dict(zip(keys, requests, strict=True))

        async def settle(key: str, request: Request) -> None:
            if key not in journal.replies:
                if isinstance(outcome := await self._ask(request), Reply):
                    journal.add(key, outcome)
                else:  # not journalled, so that a mended server is asked again
                    refusals.append(outcome)
                    self.refusal = self._endpoint.error(f"refused a prompt ({outcome})", "").cause
            advance(copies[key])

        try:
            async with asyncio.TaskGroup() as group:
                for key, request in distinct.items():
                    group.create_task(settle(key, request))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self._answered |= bool(journal.replies)
        if len(refusals) > max(FEW_REFUSALS if self._answered else 1, len(distinct) / 2):
            cause = f"refuses {len(refusals)} of {len(distinct)} prompts ({refusals[0]})"
            raise self._endpoint.error(cause, f"Mend the server, or leave such prompts out. {KEPT}")
        return [journal.replies.get(key, NO_REPLY) for key in keys]

    async def _ask(self, request: Request, server_works: bool = False) -> Reply | Failure:
        """A failure is returned if it is this prompt's own, and raised if it is the server's."""
        dialect, call = self._dialect, self._endpoint.call
        try:
            return dialect.reply(request, await call(dialect.route, dialect.body(request), Choice.of))
        except Failure as failure:
            if failure.status in NO_ROUTE or (failure.may_pass and failure.status != 500):
                raise
            if str(failure).endswith(EMPTY) and (stop := self._immediate_stop(request.prompt)) is not None:
                return Reply([stop], finished=True, features=None)
            if server_works:
                return failure
        await call(dialect.route, dialect.body(dialect.probe), Choice.of)
        return await self._ask(request, server_works=True)  # it may only just have recovered


@dataclass(frozen=True)
class ServerGenerator:
    server: Server
    journal: Journal
    author: str

    def write(self, requests: Sequence[Request], advance: Callable[[float], None] = lambda _: None) -> list[Reply]:
        """One reply for each request, in order; an empty one for a prompt that the server refuses."""
        return self.server._run(self.server._write(self.journal, self.author, requests, advance))
