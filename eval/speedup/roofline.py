"""Costs on a named accelerator: a pass's bytes or arithmetic, whichever is slower, and a measured cost of verifying."""

import math
from collections.abc import Collection

from drafthead.configs.accelerators import ACCELERATORS, AcceleratorName
from drafthead.eval.speedup.cost_model import SERVED_BYTES, TARGET, Pass
from drafthead.models.costs.sizes import Size

# Assumptions about a well-tuned engine. They give the plain decoding steps that are published for Llama-3.1-8B.
BANDWIDTH_SHARE, ARITHMETIC_SHARE = 0.8, 0.6
PASS_SECONDS, LAYER_SECONDS = 250e-6, 25e-6  # launches, sampling and small kernels
WEIGHT_SHARE, USABLE_SHARE = 0.5, 0.9  # of memory
MOST_LOAD = 1024
# Engines pay more for a round than its bytes and arithmetic: this share of a lone decoding step, times the square root
# of the drafts that they verify at once. It is fitted to published speed-ups; see docs/speedup.md.
VERIFICATION_SHARE = 0.084


class Roofline:
    estimated = True
    error = 0.2

    def __init__(
        self, name: AcceleratorName, target: Size, drafter: Size, context: int, tensor_parallel: int | None = None
    ) -> None:
        """Without a `tensor_parallel` degree, the target takes the fewest chips that it half fills at most."""
        self.chip, self.target, self.drafter = ACCELERATORS[name], target, drafter
        self.devices = tensor_parallel / self.chip.cores if tensor_parallel else self._fewest_chips()
        if self.devices < 1:
            self.device = f"{tensor_parallel} of the {self.chip.cores} cores of a {name}"
        else:
            self.device = f"{self.devices:g} x {name}" if self.devices > 1 else f"one {name}"
        room = USABLE_SHARE * self.chip.memory * self.devices / SERVED_BYTES - target.stored - drafter.stored
        self.most = max(1, int(room / (target.cached_for(context) + drafter.cached_for(context))))

    def next_load(self, load: int) -> int | None:
        return 2 * load if 2 * load <= min(self.most, MOST_LOAD) else None

    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        return {
            one: self._target_seconds(one) if one.level == TARGET else self._seconds(one, self.drafter)
            for one in passes
        }

    def _fewest_chips(self) -> int:
        chips = 1
        while SERVED_BYTES * self.target.stored > WEIGHT_SHARE * self.chip.memory * chips:
            chips *= 2
        return chips

    def _target_seconds(self, one: Pass) -> float:
        drafts = one.sequences * (one.scored - 1)
        lone_step = self._seconds(Pass(TARGET, 1, 0, 1, 1), self.target)
        return self._seconds(one, self.target) + VERIFICATION_SHARE * math.sqrt(drafts) * lone_step

    def _seconds(self, one: Pass, size: Size) -> float:
        tokens, seen = one.sequences * one.tokens, one.context + (one.tokens + 1) / 2
        # More tokens wake more experts, so verifying is not free on a mixture even at a load of one.
        woken = size.experts * (1 - (1 - size.expert_share) ** tokens)
        layers = self._slower(size.body + woken, 2 * tokens * (size.body + size.experts * size.expert_share))
        head = self._slower(size.head, 2 * one.sequences * one.scored * size.head)
        cache = one.sequences * size.cached_for(one.context + one.tokens)
        attention = self._slower(cache, 4 * tokens * seen * size.width * size.layers) if cache else 0
        launched = one.level <= 0 or size.cached > 0  # heads that wait for no earlier draft all run in one pass
        return launched * PASS_SECONDS + size.layers * LAYER_SECONDS + (layers + head + attention) / self.devices

    def _slower(self, values: float, flops: float) -> float:
        reading = SERVED_BYTES * values / (BANDWIDTH_SHARE * self.chip.bandwidth)
        return max(reading, flops / (ARITHMETIC_SHARE * self.chip.flops))
