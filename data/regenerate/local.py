"""The loaded target writes replies by continuous batching, and keeps the hidden states that it computes on the way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

import torch
from torch import Tensor

from drafthead.configs.sections.target import GenerationSettings
from drafthead.data.chat.conversation import Message
from drafthead.models.batch import Features
from drafthead.models.decoding.batch import HEADROOM, Continued, DecodingBatch
from drafthead.models.decoding.hybrid_batch import HybridBatch
from drafthead.models.decoding.sampling import choose_tokens, uniform_draws
from drafthead.models.device import upload
from drafthead.models.target.model import Target

# A prefill takes passes of its own, so new requests wait until they are this share of the running ones.
MIN_REFILL_SHARE = 1 / 16
# A conversation's next turn can go on from the KV cache of its last one. That takes a pass of its own, so it must
# spare at least this many tokens.
MIN_PREFIX_TOKENS = 256
# Such cached prefixes may take this share of the batch's memory on top of it.
MAX_PREFIX_CACHE_SHARE = 1 / 4
NOT_FINITE = -1  # stands in for the token that would follow hidden states that are not finite

# Called with how many replies' worth of work is newly done.
OnProgress = Callable[[float], None]
TextBatch = DecodingBatch | HybridBatch


@dataclass(frozen=True)
class Request:
    """A prompt that is to be answered."""

    prompt: list[int]
    max_new_tokens: int
    # What the prompt was rendered from, for a server that takes no token ids. The tools are JSON.
    history: tuple[Message, ...] = ()
    tools: str = ""
    measured: bool = field(default=False, compare=False)  # acceptance is measured on its reply

    @property
    def max_tokens(self) -> int:
        """The length of the prompt with the longest reply that it may get."""
        return len(self.prompt) + self.max_new_tokens


@dataclass(frozen=True)
class Reply:
    """The tokens that answer a request."""

    tokens: list[int]
    finished: bool  # it ends in a stop token, and was not cut by the limit
    features: Features | None  # of prompt and reply, but for the last token


class _CachedPrefix(NamedTuple):
    """What the target has already computed of a waiting request's prompt."""

    prompt: Continued
    hidden_states: Tensor | None  # of the prefix, laid out as in `_Sequence`


class _Sequence:
    """A request while its reply is written."""

    def __init__(self, key: int, request: Request, seed: int) -> None:
        self.key = key
        self.request = request
        self.tokens: list[int] = []
        self.uniforms: list[float] = uniform_draws(request.prompt, request.max_new_tokens, seed).tolist()
        self.hidden_states: Tensor | None = None  # [positions, final and taps, hidden], on the host

    def __len__(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def store_hidden_states(self, newest: Tensor, prefix: Tensor | None = None) -> None:
        """Store the hidden states of the newest positions that the target has read, and those of a cached prefix."""
        if self.hidden_states is None:
            self.hidden_states = newest.new_empty(self.request.max_tokens - 1, *newest.shape[1:])
        if prefix is not None:
            self.hidden_states[: len(prefix)] = prefix
        self.hidden_states[len(self) - len(newest) : len(self)] = newest


@dataclass(frozen=True)
class LocalGenerator:
    """A `ReplyGenerator` that runs the loaded target. A reply's random draws depend only on its prompt and the seed."""

    target: Target
    settings: GenerationSettings
    seed: int = 0
    batch_size: int = 128
    taps: Sequence[int] | None = None  # None keeps no hidden states

    def write(self, requests: Sequence[Request], advance: OnProgress = lambda _: None) -> list[Reply]:
        """Return one reply for each request, in order."""
        replies = dict(self.as_written(requests, advance))
        return [replies[index] for index in range(len(requests))]

    def as_written(self, requests: Sequence[Request], advance: OnProgress) -> Iterator[tuple[int, Reply]]:
        """Yield each request's index with its reply, as soon as that ends."""
        shortest_first = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
        waiting = {key: requests[index] for key, index in enumerate(shortest_first)}
        for key, reply in self.stream(waiting, advance):
            yield shortest_first[key], reply

    def stream(self, waiting: dict[int, Request], advance: OnProgress) -> Iterator[tuple[int, Reply]]:
        """Take requests out of `waiting`, lowest key first, and yield each key with its reply as soon as that ends.

        A finished row's place goes to the next request. The caller may add more to `waiting` between replies. If it
        adds one under the key of the latest reply, the target does not read again what the two texts share.
        """
        batch_class = HybridBatch if self.target.is_hybrid else DecodingBatch
        batch = batch_class(self.target, self.taps or ())
        cache_slots = self.target.cache_slots()
        running: dict[int, _Sequence] = {}  # by their ids in the batch
        prefixes: dict[int, _CachedPrefix] = {}  # by the keys of the waiting requests
        while waiting or running:
            if keys := self._keys_to_start(waiting, running, cache_slots):
                keys.sort(key=lambda key: key in prefixes)  # the batch reads those with a cached prefix last
                sequences = [_Sequence(key, waiting.pop(key), self.seed) for key in keys]
                sequence_ids, final = self._prefill(batch, sequences, prefixes)
                running.update(zip(sequence_ids, sequences, strict=True))
            else:
                sequence_ids = list(running)
                final = self._decode(batch, running)
            self._sample([running[sequence_id] for sequence_id in sequence_ids], final, advance)

            for sequence_id in sequence_ids:
                if not self._has_ended(running[sequence_id]):
                    continue
                ended = running.pop(sequence_id)
                yield ended.key, self._reply_of(ended)
                if ended.key in waiting and self._slots_of(prefixes) < MAX_PREFIX_CACHE_SHARE * cache_slots:
                    _cache_shared_prefix(prefixes, batch, sequence_id, ended, next_turn=waiting[ended.key])
                batch.release(sequence_id)

    def _keys_to_start(self, waiting: dict[int, Request], running: dict[int, _Sequence], cache_slots: int) -> list[int]:
        """Return the keys of the requests that there is room for, or none until enough rows are free."""
        longest = max((sequence.request.max_tokens for sequence in running.values()), default=0)
        slots_beside_text = HEADROOM + self.target.state_slots
        keys: list[int] = []
        for key in sorted(waiting)[: self.batch_size - len(running)]:
            longest = max(longest, waiting[key].max_tokens)
            num_rows = len(running) + len(keys) + 1
            if num_rows > 1 and num_rows * (longest + slots_beside_text) > cache_slots:
                break
            keys.append(key)
        is_worth_a_prefill = len(keys) >= MIN_REFILL_SHARE * len(running) or len(keys) == len(waiting)
        return keys if is_worth_a_prefill else []

    def _slots_of(self, prefixes: dict[int, _CachedPrefix]) -> int:
        num_tokens = sum(prefix.prompt.start.get_seq_length() for prefix in prefixes.values())
        return num_tokens + len(prefixes) * self.target.state_slots

    def _prefill(
        self, batch: TextBatch, sequences: Sequence[_Sequence], cached_prefixes: dict[int, _CachedPrefix]
    ) -> tuple[list[int], Tensor]:
        """Read the prompts, using up their cached prefixes. The sequences that have one must come last.

        Return the sequences' ids in the batch, and the final hidden state of each prompt's last token.
        """
        prefixes = [cached_prefixes.pop(sequence.key) for sequence in sequences if sequence.key in cached_prefixes]
        num_uncached = len(sequences) - len(prefixes)
        uncached_prompts = [sequence.request.prompt for sequence in sequences[:num_uncached]]
        outputs = batch.add(uncached_prompts, [prefix.prompt for prefix in prefixes])
        prefix_states = [None] * num_uncached + [prefix.hidden_states for prefix in prefixes]
        sequence_ids = []
        last_states = []
        for sequence, prefix_state, (sequence_id, features) in zip(sequences, prefix_states, outputs, strict=True):
            sequence_ids.append(sequence_id)
            last_states.append(features.final[-1].clone())
            if self.taps is not None:
                sequence.store_hidden_states(_stacked_on_host(features), prefix=prefix_state)
        return sequence_ids, torch.stack(last_states)

    def _decode(self, batch: TextBatch, running: dict[int, _Sequence]) -> Tensor:
        """Read each sequence's newest token, and return their final hidden states."""
        features = batch.step({sequence_id: sequence.tokens[-1] for sequence_id, sequence in running.items()})
        if self.taps is not None:
            for sequence, hidden_states in zip(running.values(), _stacked_on_host(features).split(1), strict=True):
                sequence.store_hidden_states(hidden_states)
        return features.final

    def _sample(self, sequences: Sequence[_Sequence], final: Tensor, advance: OnProgress) -> None:
        """Append the next token to each sequence. Reading those tokens is a step's one wait for the device."""
        uniforms = torch.tensor([sequence.uniforms[len(sequence.tokens)] for sequence in sequences])
        uniforms = upload(uniforms, final.device)
        tokens = choose_tokens(self.target.teacher.logits(final), self.settings, uniforms)
        tokens = tokens.masked_fill(~final.isfinite().all(-1), NOT_FINITE)
        progress = 0.0
        for sequence, token in zip(sequences, tokens.tolist(), strict=True):
            if token == NOT_FINITE:
                raise self.target.not_finite(sequence.request.prompt)
            sequence.tokens.append(token)
            limit = sequence.request.max_new_tokens
            unused_tokens = limit - len(sequence.tokens) if self._has_ended(sequence) else 0
            progress += (1 + unused_tokens) / limit
        advance(progress)

    def _has_ended(self, sequence: _Sequence) -> bool:
        return sequence.tokens[-1] in self.target.stop_tokens or len(sequence.tokens) == sequence.request.max_new_tokens

    def _reply_of(self, sequence: _Sequence) -> Reply:
        finished = sequence.tokens[-1] in self.target.stop_tokens
        if sequence.hidden_states is None:
            return Reply(sequence.tokens, finished=finished, features=None)
        # Cloned, so that the room for tokens that were never written is freed.
        final, *tapped = (states.clone() for states in sequence.hidden_states[: len(sequence) - 1].unbind(1))
        features = Features(final, dict(zip(sorted(self.taps or ()), tapped, strict=True)))
        return Reply(sequence.tokens, finished=finished, features=self.target.finite(features, sequence.request.prompt))


def _cache_shared_prefix(
    prefixes: dict[int, _CachedPrefix], batch: TextBatch, sequence_id: int, ended: _Sequence, next_turn: Request
) -> None:
    """Add to `prefixes` what the next turn can use of an ended sequence, if that is worth keeping."""
    # The reply's last token has not been read, and the new prompt's last token must be.
    read_tokens = ended.request.prompt + ended.tokens[:-1]
    length = len(commonprefix([read_tokens, next_turn.prompt[:-1]]))  # noqa: RUF071, as these are no paths
    if length < MIN_PREFIX_TOKENS:
        return
    start = batch.start_of(sequence_id, length)
    if start is None:
        return
    hidden_states = None if ended.hidden_states is None else ended.hidden_states[:length]
    prompt = Continued(start, next_turn.prompt[length:])
    prefixes[ended.key] = _CachedPrefix(prompt, hidden_states)


def _stacked_on_host(features: Features) -> Tensor:
    """Return the hidden states as [rows, final and taps, hidden], with one copy from the device."""
    return torch.stack(features.states(), dim=1).cpu()
