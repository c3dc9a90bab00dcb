"""Confidence intervals, from how the repeats of a load scatter."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import numpy as np

Interval = tuple[float, float]

# How often an interval misses the truth. It is small because a run looks at each interval several times: four looks
# let a figure that is just beyond its margin hold in at most 0.4% of runs.
RISK = 0.002


@cache
def student(risk: float, freedom: int) -> float:
    """Return the t that is exceeded, either way, with probability `risk`."""
    # With t = sqrt(freedom) tan(angle), the density is a power of the cosine, over a finite range.
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - risk, mass / mass[-1], edges[1:]))


def around(pooled: float, repeats: Sequence[float]) -> Interval:
    """Return Student's interval for a change, given its value over all requests and in each repeat.

    Requests that share a batch are not independent, so the repeat is the unit. A pooled percentile is not the mean of
    the repeats' percentiles, so the interval reaches out from both.
    """
    count = len(repeats)
    mean = fmean(repeats)
    variance = sum((one - mean) ** 2 for one in repeats) / (count - 1)
    reach = student(RISK, count - 1) * math.sqrt(variance / count)
    return min(pooled, mean) - reach, max(pooled, mean) + reach


def of_ratio(pooled: float, repeats: Sequence[float]) -> Interval:
    """Return the interval for a ratio less one."""
    low, high = around(math.log(pooled), [math.log(ratio) for ratio in repeats])
    return math.expm1(low), math.expm1(min(high, 100))


def of_difference(pooled: float, repeats: Sequence[float]) -> Interval:
    """Return the interval for the difference of two shares."""
    low, high = around(pooled, repeats)
    return max(low, -1.0), min(high, 1.0)
