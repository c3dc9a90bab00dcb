"""Measure how long passes take on this machine, by running them as the decoder does on made-up tokens."""

import statistics
import time
from collections.abc import Callable, Collection

import torch
from transformers import Cache

from drafthead.configs.sections.target import GenerationSettings
from drafthead.eval.speedup.cost_model import Pass
from drafthead.models.decoding.hybrid_cache import HybridCache
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.sampling import choose_tokens
from drafthead.models.decoding.tree import Tree
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.model import Target

# These limits keep the whole timing well under a minute.
MIN_REPEATS = 3
MAX_REPEATS = 15
SECONDS_PER_CONCURRENCY = 4.0  # after which it stops repeating
CONCURRENCY_FACTOR = 4
MAX_CONCURRENCY = 256
MAX_PASS_SECONDS = 1.0
# To take drafts back, a recurrent layer keeps its state after each token. This bounds the memory that those take.
MAX_RECORDED_STATES = 8


class Timing:
    """The `CostModel` of drafthead's own decoder, on the device that the target is on."""

    estimated = False
    error = 0.15  # against live decoding, on a machine that runs nothing else

    def __init__(self, target: Target, drafter: Drafter, generation: GenerationSettings, context_length: int) -> None:
        self.target = target
        self.drafter = drafter
        self.generation = generation
        if target.device.type == "cuda":
            self.device = f"this {torch.cuda.get_device_name(target.device)}"
        else:
            self.device = f"this {target.device.type.upper()}"
        slots_per_sequence = context_length + (1 + MAX_RECORDED_STATES) * target.state_slots
        self.max_concurrency = max(1, target.cache_slots() // slots_per_sequence)
        self._hybrid_contexts: dict[int, HybridCache] = {}  # each of one sequence, by its length
        self._slowest_seconds = 0.0  # of the passes that were timed last
        # The hidden states of one token, which stand in for those of every token that the drafter reads.
        self._features = target.run(self._random_tokens(1, 1), drafter.config.taps)[0]

    def next_concurrency(self, concurrency: int) -> int | None:
        """Return the next concurrency to time, or None if its caches would not fit or its passes would be too slow."""
        higher = CONCURRENCY_FACTOR * concurrency
        fits = higher <= min(self.max_concurrency, MAX_CONCURRENCY)
        is_quick = CONCURRENCY_FACTOR * self._slowest_seconds <= MAX_PASS_SECONDS
        return higher if fits and is_quick else None

    @torch.no_grad()
    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        """Return the median time of each pass. They take turns, so that a slow moment of the machine hits all alike."""
        target_cache, drafter_cache = self._allocate_caches(passes)
        timings: dict[Pass, list[float]] = {forward: [] for forward in passes}
        deadline = time.perf_counter() + SECONDS_PER_CONCURRENCY
        for repeat in range(MAX_REPEATS):
            if repeat >= MIN_REPEATS and time.perf_counter() > deadline:
                break
            for forward in passes:
                if forward.is_target:
                    run = self._prepare_target_pass(forward, target_cache)
                else:
                    run = self._prepare_drafter_pass(forward, drafter_cache)
                started = time.perf_counter()
                run()
                timings[forward].append(time.perf_counter() - started)
                del run  # It may hold a cache of its own, for which the next one needs the room.
        medians = {forward: statistics.median(seconds) for forward, seconds in timings.items()}
        self._slowest_seconds = max(medians.values())
        return medians

    def _allocate_caches(self, passes: Collection[Pass]) -> tuple[KVCache, KVCache]:
        """Return the target's cache and the drafter's, each with room for any of these passes.

        A first small pass allocates the memory. What the other slots hold does not change the time.
        """
        longest_sequence = max(forward.context_length + forward.num_tokens for forward in passes)
        largest_batch = max(forward.num_sequences * (forward.num_rows + forward.num_tokens) for forward in passes)
        num_sequences = next(iter(passes)).num_sequences

        target_cache = KVCache(longest_sequence)
        target_pass = Pass.of_target(num_sequences=num_sequences, context_length=0, num_tokens=1, num_scored=1)
        self._prepare_target_pass(target_pass, target_cache)()

        drafter_cache = KVCache(longest_sequence + largest_batch)  # a drafter has no batch, so all sequences share it
        smallest = self.drafter.passes(Tree.chain(1), num_verified=1)[0]
        self._prepare_drafter_pass(Pass.of_drafter(smallest, num_sequences=1, context_length=0), drafter_cache)()
        return target_cache, drafter_cache

    def _prepare_target_pass(self, forward: Pass, kv_cache: KVCache) -> Callable[[], object]:
        """Return a function that runs this pass. It reads its tokens back, and so waits for a GPU."""
        tokens = self._random_tokens(forward.num_sequences, forward.num_tokens)
        kv_cache.truncate(forward.context_length)
        cache: Cache = self._hybrid_cache(forward) if self.target.is_hybrid else kv_cache

        def run() -> object:
            hidden_states = self.target.run(tokens, self.drafter.config.taps, cache).final
            scored = hidden_states[:, -forward.num_scored :].flatten(0, 1)
            return choose_tokens(self.target.teacher.logits(scored), self.generation, torch.zeros(len(scored))).tolist()

        return run

    def _hybrid_cache(self, forward: Pass) -> HybridCache:
        """Return a new cache that holds the pass's context. A state cannot be set to a length, so the text is read."""
        length = forward.context_length
        if not length:
            return HybridCache(config=self.target.config)
        if length not in self._hybrid_contexts:
            self._hybrid_contexts[length] = HybridCache(config=self.target.config)
            self.target.run(self._random_tokens(1, length), (), self._hybrid_contexts[length])
        cache = self._hybrid_contexts[length].excerpt([0] * forward.num_sequences, length)
        if forward.num_tokens > 1:
            cache.allow_rollback(min(forward.num_tokens, MAX_RECORDED_STATES))
        if self.target.device.type == "cuda":  # The copy is no part of the pass.
            torch.cuda.synchronize(self.target.device)
        return cache

    def _prepare_drafter_pass(self, forward: Pass, cache: KVCache) -> Callable[[], object]:
        tokens = self._random_tokens(forward.num_sequences, forward.num_tokens)
        return self.drafter.rehearse(forward.for_one_sequence(), tokens, self._features, forward.context_length, cache)

    def _random_tokens(self, num_sequences: int, num_tokens: int) -> torch.Tensor:
        """Return token ids that vary, so that a mixture routes them to different experts."""
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(self.target.identity.vocab_size, (num_sequences, num_tokens), generator=generator)
        return tokens.to(self.target.device)
