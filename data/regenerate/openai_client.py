"""Calls to one server: a bounded number at once, each with a deadline, and again after a failure that may pass."""

import asyncio
import json
import random
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from drafthead.configs.sections.data import ServerSettings
from drafthead.configs.server_url import Address, address_of, key_variable
from drafthead.errors import InputError, first_line

if TYPE_CHECKING:
    from openai import AsyncOpenAI

FIRST_PAUSE, LONGEST_PAUSE, LONGEST_ASKED_PAUSE = 1.0, 60.0, 3600.0
CONTACT_SECONDS, CONTACT_RETRIES = 10.0, 2  # until the server has first answered: the URL may just be wrong
KEPT = "All answers so far are kept: run again to continue."
_TOO_LONG = re.compile(r"context.(length|size|window)|maximum (model|allowed( input)?) length|max_model_len", re.I)
_certificates = cache(ssl.create_default_context)
Result = TypeVar("Result")


def new_client(address: Address) -> "AsyncOpenAI":
    """Return a client that sends the address's key, and nothing from the environment.

    Requests go to the address and nowhere else: not to a proxy, nor where a redirect points.
    """
    import openai

    key = address.key or "EMPTY"

    class Client(openai.AsyncOpenAI):
        @property
        def default_headers(self) -> dict[str, str | openai.Omit]:
            # The inherited ones hold OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS, and no argument
            # turns those off. These also take precedence over the header that OPENAI_ADMIN_KEY would give.
            return {
                "Accept": "application/json",
                "Authorization": f"Bearer {key}",
                "Content-Type": "application/json",
                "User-Agent": "drafthead",
            }

    http = openai.DefaultAsyncHttpxClient(trust_env=False, follow_redirects=False, verify=_certificates())
    return Client(base_url=f"{address.root}/v1", api_key=key, max_retries=0, timeout=None, http_client=http)


class Failure(Exception):
    """Of one call. Without a status, no whole and well-formed answer came."""

    def __init__(self, detail: str, status: int | None = None, pause: float = 0.0) -> None:
        super().__init__(f"HTTP {status}: {detail}" if status else detail)
        self.status, self.pause = status, pause
        self.may_pass = status is None or status in (408, 429) or (status >= 500 and status != 501)


class Endpoint:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.address, self.reached = settings, address_of("server", settings.url), False
        self.slots = asyncio.Semaphore(settings.concurrency)
        self.idle: list[AsyncOpenAI] = []  # a client for each slot: a shared pool is capped, and slows as it grows

    async def call(self, route: str, body: dict[str, Any] | None, read: Callable[[Any], Result]) -> Result:
        """`read` is part of the attempt, so that a malformed answer is asked for again."""
        async with self.slots:  # held through the pauses, which gives a struggling server less to do
            attempt = 0
            while True:
                try:
                    return await self._attempt(route, body, read)
                except Failure as failure:
                    retries = self.settings.retries if self.reached else min(self.settings.retries, CONTACT_RETRIES)
                    if not failure.may_pass or attempt >= retries:
                        raise
                    pause = min(FIRST_PAUSE * 2 ** min(attempt, 32), LONGEST_PAUSE) * random.uniform(0.5, 1)
                    await asyncio.sleep(failure.pause + pause)
                attempt += 1

    async def close(self) -> None:
        for client in self.idle:
            await client.close()

    def error(self, cause: str, cure: str) -> InputError:
        """All that quotes the server passes here, as it may echo the key."""
        return InputError(" ".join(self.address.hidden(f"The server {self.address.root} {cause}").split())[:600], cure)

    def explained(self, failure: Failure) -> InputError:
        if not self.reached:
            return self.error(f"cannot be reached ({failure})", "Start it and wait until it is ready, or mend its URL.")
        if failure.may_pass:
            return self.error(f"still fails after {self.settings.retries} retries ({failure})", f"See its log. {KEPT}")
        return self.error(f"refuses even a plain request ({failure})", f"Check data.server's url and model. {KEPT}")

    async def _attempt(self, route: str, body: dict[str, Any] | None, read: Callable[[Any], Result]) -> Result:
        import openai

        client = self.idle.pop() if self.idle else new_client(self.address)
        seconds = self.settings.timeout if self.reached else min(self.settings.timeout, CONTACT_SECONDS)
        try:
            async with asyncio.timeout(seconds):  # for the whole reply: a trickle never trips a read timeout
                text = await (client.post(route, body=body, cast_to=str) if body else client.get(route, cast_to=str))
        except TimeoutError:
            raise Failure(f"no whole reply in {seconds:g} s; see data.server.timeout") from None
        except openai.APIStatusError as error:
            self.reached = True
            raise self._refusal(error.status_code, error.response.text, error.response.headers) from None
        except Exception as error:  # the HTTP library's own too, and which library it is depends on openai's version
            raise Failure(first_line(error.__cause__ or error)) from None
        finally:
            self.idle.append(client)
        try:
            result = read(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Failure(f"a malformed answer: {text}") from None
        self.reached = True
        return result

    def _refusal(self, status: int, text: str, headers: Any) -> Exception:
        failure = Failure(text, status, _seconds(headers.get("retry-after", "")))
        if status in (401, 403):
            return self.error(f"denies access ({failure})", f"Put a valid key in {key_variable('server')}.")
        if status < 400:
            return self.error(f"redirects (HTTP {status}), which is never followed", "Give its final URL.")
        if not failure.may_pass and _TOO_LONG.search(text):
            cure = "Restart it with a context of at least data.max_length, which keeps all answers; or lower that key."
            return self.error(f"has too short a context ({failure})", cure)
        return failure


def _seconds(retry_after: str) -> float:
    """The header is a number or a date."""
    with suppress(ValueError, OverflowError):
        number = re.fullmatch(r"\d+(\.\d*)?", retry_after)
        asked = float(retry_after) if number else parsedate_to_datetime(retry_after).timestamp() - time.time()
        return min(max(asked, 0.0), LONGEST_ASKED_PAUSE)
    return 0.0
