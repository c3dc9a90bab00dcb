"""Estimate how long passes take on an accelerator, from its data sheet.

Each part of a pass takes as long as reading its bytes or doing its arithmetic, whichever is slower. To that come fixed
overheads, and a cost of verifying that is fitted to published measurements.
"""

import math
from collections.abc import Collection

from drafthead.configs.accelerators import Accelerator
from drafthead.configs.engines.cache_format import CacheFormat
from drafthead.configs.engines.parallelism import BYTES_PER_WEIGHT
from drafthead.eval.speedup.cost_model import Pass
from drafthead.models.costs.sizes import Size
from drafthead.models.drafters.base import SideStep

# Assumptions about a well-tuned engine. They give the plain decoding steps that are published for Llama-3.1-8B.
BANDWIDTH_SHARE = 0.8
ARITHMETIC_SHARE = 0.6
PASS_SECONDS = 250e-6  # launches and sampling
LAYER_SECONDS = 25e-6  # small kernels
SIDE_STEP_SECONDS = 10e-6  # fewer of them, in the same captured graph as their pass
USABLE_MEMORY_SHARE = 0.9
MAX_CONCURRENCY = 1024
# Engines pay more for a round than its bytes and arithmetic: this share of a lone decoding step, times the square root
# of the drafts that they verify at once. It is fitted to published speed-ups; see docs/results.md.
VERIFICATION_SHARE = 0.084

ON_ONE_DEVICE = CacheFormat()
_LONE_STEP = Pass.of_target(num_sequences=1, context_length=0, num_tokens=1, num_scored=1)


class Roofline:
    """The `CostModel` of a target and a drafter on one or several chips of an accelerator."""

    estimated = True
    error = 0.2

    def __init__(
        self,
        accelerator: Accelerator,
        target: Size,
        drafter: Size,
        context_length: int,
        cache_format: CacheFormat = ON_ONE_DEVICE,
        num_drafts: int = 0,
    ) -> None:
        """Describe a server whose requests have this many tokens, and which has room for this many drafts of each."""
        self.chip = accelerator
        self.target = target
        self.drafter = drafter
        self.cache_format = cache_format
        self.num_chips = cache_format.degree / accelerator.cores  # less than 1 if the engine takes only some cores
        self.device = accelerator.describe(cache_format.degree)

        usable_bytes = USABLE_MEMORY_SHARE * accelerator.memory * self.num_chips
        cache_bytes = usable_bytes - target.stored_bytes - drafter.stored_bytes
        caches = (target.cache, drafter.cache)
        bytes_per_sequence = sum(cache.held_bytes(context_length, cache_format, num_drafts) for cache in caches)
        self.max_concurrency = max(1, int(cache_bytes / max(1, bytes_per_sequence)))

    def next_concurrency(self, concurrency: int) -> int | None:
        """Return twice this concurrency, or None if that is too high or its caches do not fit."""
        doubled = 2 * concurrency
        return doubled if doubled <= min(self.max_concurrency, MAX_CONCURRENCY) else None

    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        """Return the estimated time of each pass."""
        return {forward: self._seconds(forward) for forward in passes}

    def _seconds(self, forward: Pass) -> float:
        if not forward.is_target:
            return self._model_seconds(forward, self.drafter)
        num_drafts = forward.num_sequences * (forward.num_scored - 1)
        verification = VERIFICATION_SHARE * math.sqrt(num_drafts) * self._model_seconds(_LONE_STEP, self.target)
        return self._model_seconds(forward, self.target) + verification

    def _model_seconds(self, forward: Pass, size: Size) -> float:
        """Return the time of one pass through a model of this size, without the cost of verifying."""
        launch = PASS_SECONDS if forward.is_own_launch else 0
        layers = self._layer_seconds(forward, size)
        head_flops = 2 * forward.num_sequences * forward.num_scored * size.head
        head = self._read_or_compute_seconds(num_bytes=BYTES_PER_WEIGHT * size.head, flops=head_flops)
        attention = self._attention_seconds(forward, size)
        side_steps = sum(self._side_step_seconds(step, forward.num_sequences) for step in forward.side_steps)
        return launch + size.layers * LAYER_SECONDS + (layers + head + attention) / self.num_chips + side_steps

    def _side_step_seconds(self, step: SideStep, num_sequences: int) -> float:
        flops = 2 * num_sequences * step.num_tokens * step.num_weights
        seconds = self._read_or_compute_seconds(num_bytes=BYTES_PER_WEIGHT * step.num_weights, flops=flops)
        num_copies = 1 if step.is_sharded else self.cache_format.degree
        return SIDE_STEP_SECONDS + num_copies * seconds / self.num_chips

    def _layer_seconds(self, forward: Pass, size: Size) -> float:
        num_tokens = forward.num_sequences * forward.num_tokens
        # More tokens reach more experts, so verifying is not free on a mixture even for a lone request.
        experts_read = size.experts * (1 - (1 - size.expert_share) ** num_tokens)
        weights_per_token = size.body + size.experts * size.expert_share
        bytes_read = size.body * size.body_weight_bytes + experts_read * size.expert_weight_bytes
        return self._read_or_compute_seconds(num_bytes=bytes_read, flops=2 * num_tokens * weights_per_token)

    def _attention_seconds(self, forward: Pass, size: Size) -> float:
        context_length = forward.context_length
        num_bytes = size.cache.moved_bytes(
            self.cache_format,
            context_length=context_length,
            num_tokens=forward.num_tokens,
            num_scored=forward.num_scored,
        )
        last = context_length + forward.num_tokens
        flops = forward.num_tokens * size.cache.flops_per_token(context_length + 1, last, decoding=context_length > 0)
        return forward.num_sequences * self._read_or_compute_seconds(num_bytes=num_bytes, flops=flops)

    def _read_or_compute_seconds(self, *, num_bytes: float, flops: float) -> float:
        """Return the time that one chip takes to read these bytes or to do this arithmetic, whichever is longer."""
        reading = num_bytes / (BANDWIDTH_SHARE * self.chip.bandwidth)
        computing = flops / (ARITHMETIC_SHARE * self.chip.flops)
        return max(reading, computing)
