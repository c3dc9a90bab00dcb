"""The target writes replies by continuous batching, and keeps the features that it computes on the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Message
from drafthead.models.batch import Features
from drafthead.models.decoding.batch import HEADROOM, Continued, DecodingBatch
from drafthead.models.decoding.sampling import choose, draws
from drafthead.models.device import upload
from drafthead.models.target.model import Target

# Reading prompts takes passes of its own, so it waits until this share of the rows is free.
REFILL_AT = 1 / 16
# A conversation's next turn goes on from the cache of its last one. That takes a pass of its own, so it must spare
# this many tokens. Such caches may take this share of the batch's memory on top of it.
FEWEST_SPARED, MOST_HELD = 256, 1 / 4
NOT_FINITE = -1  # in the place of a token


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    history: tuple[Message, ...] = ()  # what the prompt renders, with `tools`: for a server that takes no token ids
    tools: str = ""


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    finished: bool  # it ends in a stop token, and was not cut by the limit
    features: Features | None  # of prompt and reply, but for the last token


class _Held(NamedTuple):
    """What the target has already computed for a request that waits."""

    text: Continued
    states: Tensor | None  # of its start, as in `_Running`


class _Running:
    """A reply while it is written."""

    def __init__(self, key: int, request: Request, seed: int) -> None:
        self.key, self.request = key, request
        self.tokens: list[int] = []
        self.draws: list[float] = draws(request.prompt, request.max_new_tokens, seed).tolist()
        self.states: Tensor | None = None  # [positions, final and taps, hidden], on the host

    def keep(self, states: Tensor, earlier: Tensor | None = None) -> None:
        """Store the states of the newest positions that the target has read, and any of the `earlier` ones."""
        if self.states is None:
            self.states = states.new_empty(_slots(self.request) - 1, *states.shape[1:])
        if earlier is not None:
            self.states[: len(earlier)] = earlier
        end = len(self.request.prompt) + len(self.tokens)
        self.states[end - len(states) : end] = states


@dataclass(frozen=True)
class LocalGenerator:
    target: Target
    settings: GenerationSettings
    seed: int = 0
    batch_size: int = 128
    taps: Sequence[int] | None = None  # None keeps no features

    def write(self, requests: Sequence[Request], advance: Callable[[float], None] = lambda _: None) -> list[Reply]:
        """One reply for each request, in order. `advance` is told how many replies' worth is newly done."""
        order = sorted(range(len(requests)), key=lambda i: len(requests[i].prompt))
        waiting = {place: requests[i] for place, i in enumerate(order)}
        replies = {order[place]: reply for place, reply in self.stream(waiting, advance)}
        return [replies[i] for i in range(len(requests))]

    def stream(self, waiting: dict[int, Request], advance: Callable[[float], None]) -> Iterator[tuple[int, Reply]]:
        """Take requests out of `waiting`, lowest key first, and yield each key with its reply as soon as that ends.

        A finished row's place goes to the next request. The caller may add more to `waiting` between replies.
        One that it adds under the key of the latest reply is not read again as far as it repeats that text.
        """
        batch = DecodingBatch(self.target, self.taps or ())
        budget = self.target.cache_slots()
        running: dict[int, _Running] = {}  # by their names in the batch
        held: dict[int, _Held] = {}  # by their keys
        while waiting or running:
            if keys := self._to_start(waiting, running, budget):
                started = [_Running(key, waiting.pop(key), self.seed) for key in sorted(keys, key=held.__contains__)]
                names, final = self._start(batch, started, [held.pop(key) for key in keys if key in held])
                running |= dict(zip(names, started, strict=True))
            else:
                names, final = self._step(batch, running)
            self._extend([running[name] for name in names], final, advance)
            for name in names:
                if self._has_ended(running[name]):
                    ended = running.pop(name)
                    yield ended.key, self._reply(ended)
                    has_room = sum(own.text.start.get_seq_length() for own in held.values()) < MOST_HELD * budget
                    if ended.key in waiting and has_room and (kept := _hold(batch, name, ended, waiting[ended.key])):
                        held[ended.key] = kept
                    batch.release(name)

    def _to_start(self, waiting: dict[int, Request], running: dict[int, _Running], budget: int) -> list[int]:
        """Return the keys of the requests that there is room for, or none until enough rows are free."""
        longest = max((_slots(reply.request) for reply in running.values()), default=0)
        keys: list[int] = []
        for key in sorted(waiting)[: self.batch_size - len(running)]:
            longest = max(longest, _slots(waiting[key]))
            rows = len(running) + len(keys) + 1
            if rows > 1 and rows * (longest + HEADROOM) > budget:
                break
            keys.append(key)
        return keys if len(keys) >= REFILL_AT * len(running) or len(keys) == len(waiting) else []

    def _start(
        self, batch: DecodingBatch, started: Sequence[_Running], held: Sequence[_Held]
    ) -> tuple[list[int], Tensor]:
        """Read the prompts, of which the last ones are `held`. Return their names in the batch and last states."""
        new = [own.request.prompt for own in started[: len(started) - len(held)]]
        earlier = [None] * len(new) + [own.states for own in held]
        read = batch.add(new, [own.text for own in held])
        names, last_states = [], []
        for reply, states, (name, features) in zip(started, earlier, read, strict=True):
            names.append(name)
            last_states.append(features.final[-1].clone())
            if self.taps is not None:
                reply.keep(_on_host(features), states)
        return names, torch.stack(last_states)

    def _step(self, batch: DecodingBatch, running: dict[int, _Running]) -> tuple[list[int], Tensor]:
        """Read each reply's newest token. Return their names in the batch, and the new states."""
        features = batch.step({name: reply.tokens[-1] for name, reply in running.items()})
        if self.taps is not None:
            for reply, states in zip(running.values(), _on_host(features).split(1), strict=True):
                reply.keep(states)
        return list(running), features.final

    def _extend(self, replies: Sequence[_Running], final: Tensor, advance: Callable[[float], None]) -> None:
        """Choose the next token of each reply. Reading those is the one wait for the device."""
        uniform = upload(torch.tensor([reply.draws[len(reply.tokens)] for reply in replies]), final.device)
        chosen = choose(self.target.teacher.logits(final), self.settings, uniform)
        done = 0.0
        for reply, token in zip(
            replies, chosen.masked_fill(~final.isfinite().all(-1), NOT_FINITE).tolist(), strict=True
        ):
            if token == NOT_FINITE:
                raise self.target.not_finite(reply.request.prompt)
            reply.tokens.append(token)
            spared = reply.request.max_new_tokens - len(reply.tokens) if self._has_ended(reply) else 0
            done += (1 + spared) / reply.request.max_new_tokens
        advance(done)

    def _has_ended(self, reply: _Running) -> bool:
        return reply.tokens[-1] in self.target.stop_tokens or len(reply.tokens) == reply.request.max_new_tokens

    def _reply(self, ended: _Running) -> Reply:
        prompt, features = ended.request.prompt, None
        if ended.states is not None:
            final, *taps = (own.clone() for own in ended.states[: len(prompt) + len(ended.tokens) - 1].unbind(1))
            features = self.target.finite(
                Features(final, dict(zip(sorted(self.taps or ()), taps, strict=True))), prompt
            )
        return Reply(ended.tokens, finished=ended.tokens[-1] in self.target.stop_tokens, features=features)


def _hold(batch: DecodingBatch, name: int, ended: _Running, following: Request) -> _Held | None:
    """Return what the next turn can use of an ended text, if that is worth keeping."""
    # The reply's last token has not been read, and the new prompt's last token must be.
    known = len(commonprefix([ended.request.prompt + ended.tokens[:-1], following.prompt[:-1]]))  # noqa: RUF071
    if known < FEWEST_SPARED:
        return None
    states = None if ended.states is None else ended.states[:known]
    return _Held(Continued(batch.start_of(name, known), following.prompt[known:]), states)


def _slots(request: Request) -> int:
    return len(request.prompt) + request.max_new_tokens


def _on_host(features: Features) -> Tensor:
    """Return [rows, final and taps, hidden], by one copy."""
    return torch.stack(features.states(), dim=1).cpu()
