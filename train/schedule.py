"""Where each step lies in a training, and its learning rate. A training that was made longer has several parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drafthead.configs.sections.train import TrainSettings

FINAL_RATE = 0.05  # as a share of the peak


class Extension(NamedTuple):
    """The point at which a training was made longer."""

    step: int  # the last one that had been trained
    fraction_done: float  # at that step, of the training as it was planned then


@dataclass(frozen=True)
class Schedule:
    """The course of one training. Steps are counted from 1."""

    settings: TrainSettings
    total_steps: int
    extensions: Sequence[Extension] = ()

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of a step: a linear warm-up, and then a cosine down to `FINAL_RATE`.

        After an extension the rate warms up again, to the cosine of a training that was this long from the start.
        """
        rate = self._planned_rate(step)
        if start := max((extension.step for extension in self.extensions if extension.step < step), default=0):
            warmup_steps = math.ceil(self.settings.warmup * (self.total_steps - start))
            if step - start < warmup_steps:
                return rate * (step - start) / warmup_steps
        return rate

    def fraction_done(self, step: int) -> float:
        """Return how far the training has come, from 0 to 1. An extension never takes that back."""
        if not self.extensions:
            return step / self.total_steps
        steps, fractions = zip((0, 0.0), *self.extensions, (self.total_steps, 1.0), strict=True)
        return float(np.interp(step, steps, fractions))

    def _planned_rate(self, step: int) -> float:
        peak = self.settings.learning_rate
        assert peak is not None
        warmup_steps = math.ceil(self.settings.warmup * self.total_steps)
        if step <= warmup_steps:
            return peak * step / warmup_steps
        cosine = (1 + math.cos(math.pi * (step - warmup_steps - 1) / (self.total_steps - warmup_steps))) / 2
        return peak * (FINAL_RATE + (1 - FINAL_RATE) * cosine)
