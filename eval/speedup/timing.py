"""Costs on this device: each pass is run as the decoder runs it, on made-up tokens, and timed."""

import statistics
import time
from collections.abc import Callable, Collection

import torch

from drafthead.configs.sections.target import GenerationSettings
from drafthead.eval.speedup.cost_model import TARGET, Pass
from drafthead.models.decoding.kv_cache import KVCache
from drafthead.models.decoding.sampling import choose
from drafthead.models.drafters.base import Drafter
from drafthead.models.target.model import Target

FEWEST_REPEATS, MOST_REPEATS, SECONDS_PER_LOAD = 3, 15, 4.0
LOAD_FACTOR, MOST_LOAD, SLOWEST_PASS = 4, 256, 1.0  # so that timing takes well under a minute


class Timing:
    estimated = False
    error = 0.05  # against live decoding

    def __init__(self, target: Target, drafter: Drafter, generation: GenerationSettings, context: int) -> None:
        self.target, self.drafter, self.generation = target, drafter, generation
        gpu = target.device.type == "cuda"
        self.device = f"this {torch.cuda.get_device_name(target.device) if gpu else target.device.type.upper()}"
        self.most, self._slowest = max(1, target.cache_slots() // context), 0.0
        self._features = target.run(self._tokens(1, 1), drafter.config.taps)[0]

    def next_load(self, load: int) -> int | None:
        fits = LOAD_FACTOR * load <= min(self.most, MOST_LOAD)
        return LOAD_FACTOR * load if fits and LOAD_FACTOR * self._slowest <= SLOWEST_PASS else None

    @torch.no_grad()
    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        """The median of several turns round all passes, so that a slow moment of the machine touches them alike."""
        slots = max(one.context + one.tokens for one in passes)
        caches = KVCache(slots), KVCache(slots + max(one.sequences * one.tokens for one in passes))
        # One token allots the room. What stands in the other slots does not change the time.
        self._run(Pass(TARGET, next(iter(passes)).sequences, 0, 1, 1), caches[0])()
        self._run(Pass(0, 1, 0, 1, 1), caches[1])()
        times: dict[Pass, list[float]] = {one: [] for one in passes}
        deadline = time.perf_counter() + SECONDS_PER_LOAD
        for repeat in range(MOST_REPEATS):
            if repeat >= FEWEST_REPEATS and time.perf_counter() > deadline:
                break
            for one, found in times.items():
                run = self._run(one, caches[one.level != TARGET])
                started = time.perf_counter()
                run()
                found.append(time.perf_counter() - started)
        medians = {one: statistics.median(found) for one, found in times.items()}
        self._slowest = max(medians.values())
        return medians

    def _run(self, one: Pass, cache: KVCache) -> Callable[[], object]:
        """Each ends by reading its tokens back, which also waits for a GPU."""
        target, drafter, tokens = self.target, self.drafter, self._tokens(one.sequences, one.tokens)
        cache.truncate(one.context)

        def verify() -> object:
            final = target.run(tokens, drafter.config.taps, cache).final[:, -one.scored :].flatten(0, 1)
            return choose(target.teacher.logits(final), self.generation, torch.zeros(len(final))).tolist()

        # A drafter has no batch, so all sequences' slots share one context.
        slots, features = tokens.flatten(), self._features[torch.zeros(tokens.numel(), dtype=torch.long)]
        positions = one.context + torch.arange(one.tokens, device=target.device).repeat(one.sequences)
        visible = slots.new_ones(len(slots), one.context + len(slots), dtype=torch.bool).tril(one.context)
        earlier = drafter.read(features, slots)

        def draft() -> object:
            carried = earlier if one.level else drafter.read(features, slots)
            states, _ = drafter.step(one.level, slots, carried, positions, visible, cache)
            return drafter.logits(states[-one.sequences * one.scored :], one.level).argmax(-1).tolist()

        return verify if one.level == TARGET else draft

    def _tokens(self, *shape: int) -> torch.Tensor:
        """Varied, so that a mixture wakes different experts."""
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self.target.identity.vocab_size, shape, generator=generator).to(self.target.device)
