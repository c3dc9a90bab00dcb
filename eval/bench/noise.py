"""Intervals that miss the truth with probability `risk`."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

import numpy as np

Interval = tuple[float, float]


@cache
def student(risk: float, freedom: int) -> float:
    """The t that is exceeded, either way, with probability `risk`."""
    # With t = sqrt(freedom) tan(angle), the density is a power of the cosine, over a finite range.
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - risk, mass / mass[-1], edges[1:]))


def around(pooled: float, repeats: Sequence[float], risk: float) -> Interval:
    """Requests that share a batch are not independent, so noise is what whole repeats differ by ("sectioning")."""
    count = len(repeats)
    error = math.sqrt(sum((one - pooled) ** 2 for one in repeats) / (count * (count - 1)))
    reach = student(risk, count - 1) * error
    return pooled - reach, pooled + reach


def of_ratio(pooled: float, repeats: Sequence[float], risk: float) -> Interval:
    """For the ratio less one."""
    low, high = around(math.log(pooled), [math.log(one) for one in repeats], risk)
    return math.expm1(low), math.expm1(min(high, 100))


def of_shares(first: float, second: float, count: float, risk: float) -> Interval:
    """For `second - first`, each a share of `count` trials: Newcombe's, which holds at a share of zero too."""
    square = NormalDist().inv_cdf(risk / 2) ** 2 / count

    def wilson(share: float) -> Interval:
        reach = math.sqrt(square * share * (1 - share) + square**2 / 4)
        low, high = ((share + square / 2 + step) / (1 + square) for step in (-reach, reach))
        return share - low, high - share

    (first_down, first_up), (second_down, second_up) = wilson(first), wilson(second)
    return second - first - math.hypot(second_down, first_up), second - first + math.hypot(second_up, first_down)
