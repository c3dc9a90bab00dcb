"""Intervals that miss the truth with probability `risk`."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean

import numpy as np

Interval = tuple[float, float]
MOST_DROPPED = 3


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
    """For the ratio less one.

    A repeat that is far worse than the rest widens the scatter, and would hide that the rest are worse too. So each end
    is also sought without up to a third of the repeats at the other end, and the risk is shared among those tries.
    """
    centre, logs = math.log(pooled), sorted(map(math.log, repeats))
    dropped = range(1, min(len(logs) // 3, len(logs) - 3, MOST_DROPPED) + 1)
    low, high = around(centre, logs, risk / 2 if dropped else risk)
    for count in dropped:
        lower, upper, share = logs[:-count], logs[count:], risk / 2 / len(dropped)
        low = max(low, around(min(centre, fmean(lower)), lower, share)[0])
        high = min(high, around(max(centre, fmean(upper)), upper, share)[1])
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
