"""Costs on a named accelerator: a pass takes as long as its bytes or its arithmetic, whichever is slower."""

from collections.abc import Collection

from drafthead.configs.accelerators import ACCELERATORS, AcceleratorName
from drafthead.eval.costs import SERVED_BYTES, TARGET, Pass
from drafthead.models.sizes import Size

# Assumptions about a well-tuned engine. None has been fitted to a measurement.
BANDWIDTH_SHARE, ARITHMETIC_SHARE = 0.8, 0.6
PASS_SECONDS, LAYER_SECONDS = 250e-6, 25e-6  # launches, sampling and small kernels
WEIGHT_SHARE, USABLE_SHARE = 0.5, 0.9  # of memory
MOST_LOAD = 1024


class Roofline:
    estimated = True

    def __init__(self, name: AcceleratorName, target: Size, drafter: Size, context: int) -> None:
        self.chip, self.target, self.drafter, self.devices = ACCELERATORS[name], target, drafter, 1
        while SERVED_BYTES * target.stored > WEIGHT_SHARE * self.chip.memory * self.devices:
            self.devices *= 2
        self.device = f"{self.devices} x {name}" if self.devices > 1 else f"one {name}"
        room = USABLE_SHARE * self.chip.memory * self.devices / SERVED_BYTES - target.stored - drafter.stored
        self.most = max(1, int(room / (context * (target.cached + drafter.cached))))

    def next_load(self, load: int) -> int | None:
        return 2 * load if 2 * load <= min(self.most, MOST_LOAD) else None

    def seconds(self, passes: Collection[Pass]) -> dict[Pass, float]:
        return {one: self._seconds(one, self.target if one.level == TARGET else self.drafter) for one in passes}

    def _seconds(self, one: Pass, size: Size) -> float:
        tokens, seen = one.sequences * one.tokens, one.context + (one.tokens + 1) / 2
        # More tokens wake more experts, so verifying is not free on a mixture even at a load of one.
        woken = size.experts * (1 - (1 - size.expert_share) ** tokens)
        layers = self._slower(size.body + woken, 2 * tokens * (size.body + size.experts * size.expert_share))
        head = self._slower(size.head, 2 * one.sequences * one.scored * size.head)
        cache = one.sequences * (one.context + one.tokens) * size.cached
        attention = self._slower(cache, 4 * tokens * seen * size.width * size.layers) if cache else 0
        launched = one.level <= 0 or size.cached > 0  # heads that wait for no earlier draft all run in one pass
        return launched * PASS_SECONDS + size.layers * LAYER_SECONDS + (layers + head + attention) / self.devices

    def _slower(self, values: float, flops: float) -> float:
        reading = SERVED_BYTES * values / (BANDWIDTH_SHARE * self.chip.bandwidth)
        return max(reading, flops / (ARITHMETIC_SHARE * self.chip.flops))
