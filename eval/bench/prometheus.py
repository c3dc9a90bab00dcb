"""Read a server's `/metrics` page, by the names that the registered engines publish."""

import math
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from drafthead.configs.engines.base import MetricNames
from drafthead.configs.engines.registry import ENGINE_SPECS
from drafthead.eval.bench.measurement import EngineCounters

# These are fields of both `MetricNames` and `EngineCounters`.
COUNTERS = ("rounds", "drafted", "accepted", "queue_seconds", "queued", "preemptions")
ROUND_TOKENS = "round_tokens"
KV_CACHE_USAGE = "kv_cache_usage"

# The values of each figure above: one for each engine process of the server.
Reading = dict[str, list[float]]


def parse(page: str) -> Reading:
    """Return the figures on a page of metrics, whichever engine wrote it."""
    figures = _figures_by_metric()
    # Parsing the whole page would hold up the streams that are being timed.
    prefixes = tuple(figures)
    lines = [line for line in page.split("\n") if line.startswith(prefixes)]
    series: dict[str, dict[object, float]] = {}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name not in figures or not 0 <= sample.value < math.inf:
                continue
            figure, names = figures[sample.name]
            if figure == ROUND_TOKENS and not names.round_token_labels.items() <= sample.labels.items():
                continue
            series.setdefault(figure, {}).setdefault(_process_of(sample, names), sample.value)
    return {figure: list(values.values()) for figure, values in series.items()}


def use_between(before: Reading, during: Sequence[Reading], after: Reading) -> EngineCounters:
    """Return how much each counter rose between two readings, and the fullest that the KV cache was meanwhile."""
    # A page may leave a counter out until it first rises. An empty reading is of no page at all.
    published = [counter for counter in (*COUNTERS, ROUND_TOKENS) if before and counter in after]
    rises = {counter: sum(after[counter]) - sum(before.get(counter, [])) for counter in published}
    round_tokens = rises.pop(ROUND_TOKENS, None)
    if round_tokens is not None and "rounds" in rises:
        rises["accepted"] = round_tokens - rises["rounds"]  # one token of each round is the target's own
    if any(rise < 0 for rise in rises.values()):  # the server was restarted, or another replica answered
        rises = {}
    usages = [usage for reading in during for usage in reading.get(KV_CACHE_USAGE, [])]
    return EngineCounters(**rises, kv_cache_peak=max(usages, default=None))


def _process_of(sample: Sample, names: MetricNames) -> object:
    """Return a key that is equal for the series of ranks which serve the same requests together."""
    return sample.name, frozenset(item for item in sample.labels.items() if item[0] not in names.copy_labels)


def _figures_by_metric() -> dict[str, tuple[str, MetricNames]]:
    """Return the figure that each engine's name for a metric stands for, with all names of that engine."""
    figures = {}
    for spec in ENGINE_SPECS.values():
        for counter in (*COUNTERS, ROUND_TOKENS):
            if metric := getattr(spec.metrics, counter):
                figures[metric] = (counter, spec.metrics)
        for metric in spec.metrics.kv_cache_usage:
            figures[metric] = (KV_CACHE_USAGE, spec.metrics)
    return figures
