"""Talk to one server. Every call has a deadline, none is retried, and a failure is a result."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import openai

from drafthead.configs.server_url import Address
from drafthead.data.regenerate.openai_client import new_client
from drafthead.errors import first_line
from drafthead.eval.bench import prometheus as engine_metrics
from drafthead.eval.bench.measurement import Reply, Workload

TIMED_OUT = "timed out"
LOOKUP_SECONDS = 5


class _StreamError(Exception):
    """A kind of error, and what there is to say about it."""


@dataclass
class Client:
    api: openai.AsyncOpenAI
    address: Address
    timeout: float
    on_error: Callable[[str, str], None]

    async def first_model(self) -> str | None:
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(await self._page("/v1/models"))["data"][0]["id"])
        return None

    async def metrics(self) -> engine_metrics.Reading:
        with suppress(ValueError):
            return engine_metrics.parse(await self._page("/metrics"))
        return {}

    async def _page(self, path: str) -> str:
        with suppress(Exception):  # these pages are optional, however they fail
            async with asyncio.timeout(min(self.timeout, LOOKUP_SECONDS)):
                return await self.api.get(self.address.root + path, cast_to=str)
        return ""

    async def ask(self, model: str | None, workload: Workload, prompt: int, salt: str) -> Reply:
        try:
            async with asyncio.timeout(self.timeout):  # for the whole reply: a trickle never trips a read timeout
                return await self._stream(_body(model, workload, prompt, salt), prompt)
        except TimeoutError:
            kind, detail = TIMED_OUT, f"no whole reply in {self.timeout:g} s (--timeout)"
        except openai.APIStatusError as error:
            kind, detail = f"HTTP {error.status_code}", first_line(error)
        except openai.APIConnectionError as error:
            kind, detail = "no connection", first_line(error.__cause__ or error)
        except _StreamError as error:
            kind, detail = error.args
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            kind, detail = "malformed stream", first_line(error)
        except Exception as error:  # the HTTP library's own, and which library it is depends on openai's version
            kind, detail = "cut stream", first_line(error)
        self.on_error(kind, self.address.hidden(detail)[:300])
        return Reply(prompt=prompt, error=kind)

    async def _stream(self, body: dict[str, Any], prompt: int) -> Reply:
        texts, chunks, finished, done = [], [], None, False
        usage: dict[str, int] = {}
        start = perf_counter()
        async with self.api.chat.completions.with_streaming_response.create(**body) as response:
            async for data in _events(response.iter_bytes()):
                now = round(perf_counter() - start, 6)
                if data == b"[DONE]":
                    done = True
                    continue  # to the end of the response, or its connection could not be used again
                event = json.loads(data)
                if event.get("error"):
                    raise _StreamError("error in stream", str(event["error"]))
                usage = event.get("usage") or usage
                for choice in event.get("choices") or []:
                    delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
                    thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
                    calls = [call.get("function") or {} for call in delta.get("tool_calls") or []]
                    called = "".join((call.get("name") or "") + (call.get("arguments") or "") for call in calls)
                    if text := thought + (delta.get("content") or "") + called:
                        texts.append(text)
                        chunks.append(now)
                    if reason in ("abort", "error"):
                        raise _StreamError("error in stream", f"its finish_reason is {reason}")
                    finished = now if reason else finished
        if finished is None or not (done or usage):
            raise _StreamError("cut stream", "the response ended before the reply did")
        counts = {"prompt_tokens": usage.get("prompt_tokens"), "tokens": usage.get("completion_tokens")}
        text = self.address.hidden("".join(texts))
        return Reply(prompt=prompt, text=text, chunks=chunks, finished=max([finished, *chunks]), **counts)


@asynccontextmanager
async def connected(address: Address, timeout: float, on_error: Callable[[str, str], None]) -> AsyncIterator[Client]:
    async with new_client(address) as api:
        yield Client(api, address, timeout, on_error)


def _body(model: str | None, workload: Workload, prompt: int, salt: str) -> dict[str, Any]:
    """It spells out all that a server would otherwise take from its model's generation config."""
    settings, asked = workload.generation, workload.prompts[prompt]
    extra = {
        "temperature": settings.temperature,
        "top_p": settings.top_p,
        "top_k": settings.top_k or -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "max_tokens": workload.max_new_tokens,
        "stream_options": {"include_usage": True},
        "cache_salt": salt,
    } | ({"chat_template_kwargs": settings.template_args} if settings.template_args else {})
    extra |= {"tools": asked.tools} if asked.tools else {}
    return {"model": model or "", "messages": asked.messages, "stream": True, "extra_body": extra}


async def _events(blocks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The client's own stream hides whether [DONE] came, and spends time on an object for each chunk."""
    rest = b""
    async for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                yield data
