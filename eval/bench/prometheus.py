"""Read a server's `/metrics` page, by the names that the registered engines publish."""

import math
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families

from drafthead.configs.engines.registry import ENGINE_SPECS
from drafthead.eval.bench.measurement import EngineCounters

# These are fields of both `MetricNames` and `EngineCounters`.
COUNTERS = ("rounds", "accepted", "queue_seconds", "queued", "preemptions")
KV_CACHE_USAGE = "kv_cache_usage"

# The values of each figure above: one for each engine process of the server.
Reading = dict[str, list[float]]


def parse(page: str) -> Reading:
    """Return the figures on a page of metrics, whichever engine wrote it."""
    figures = _figures_by_metric()
    # Parsing the whole page would hold up the streams that are being timed.
    prefixes = tuple(figures)
    lines = [line for line in page.split("\n") if line.startswith(prefixes)]
    reading: Reading = {}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name in figures and 0 <= sample.value < math.inf:
                reading.setdefault(figures[sample.name], []).append(sample.value)
    return reading


def use_between(before: Reading, during: Sequence[Reading], after: Reading) -> EngineCounters:
    """Return how much each counter rose between two readings, and the fullest that the KV cache was meanwhile."""
    published = [counter for counter in COUNTERS if counter in before and counter in after]
    rises = {counter: sum(after[counter]) - sum(before[counter]) for counter in published}
    if any(rise < 0 for rise in rises.values()):  # the server was restarted, or another replica answered
        rises = {}
    usages = [usage for reading in during for usage in reading.get(KV_CACHE_USAGE, [])]
    return EngineCounters(**rises, kv_cache_peak=max(usages, default=None))


def _figures_by_metric() -> dict[str, str]:
    """Return the figure that each engine's name for a metric stands for."""
    figures: dict[str, str] = {}
    for spec in ENGINE_SPECS.values():
        for counter in COUNTERS:
            if metric := getattr(spec.metrics, counter):
                figures[metric] = counter
        figures |= dict.fromkeys(spec.metrics.kv_cache_usage, KV_CACHE_USAGE)
    return figures
