"""Read an engine's `/metrics`, by vLLM's names."""

import math
from collections.abc import Sequence

from prometheus_client.parser import text_string_to_metric_families

from drafthead.eval.bench.measurement import EngineUse

COUNTERS = {
    "rounds": "vllm:spec_decode_num_drafts_total",
    "accepted": "vllm:spec_decode_num_accepted_tokens_total",
    "queue_seconds": "vllm:request_queue_time_seconds_sum",
    "queued": "vllm:request_queue_time_seconds_count",
    "preemptions": "vllm:num_preemptions_total",
}
KV_CACHE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")  # the second is its earlier name

Reading = dict[str, list[float]]  # a value for each of the server's engines


def parse(page: str) -> Reading:
    # Parsing the whole page would hold up the streams that are being timed.
    lines = [line for line in page.split("\n") if line.startswith((*COUNTERS.values(), *KV_CACHE))]
    reading: Reading = {}
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if 0 <= sample.value < math.inf:
                reading.setdefault(sample.name, []).append(sample.value)
    return reading


def use_between(before: Reading, during: Sequence[Reading], after: Reading) -> EngineUse:
    rises = {
        key: sum(after[name]) - sum(before[name]) for key, name in COUNTERS.items() if name in before.keys() & after
    }
    if any(rise < 0 for rise in rises.values()):  # it was restarted, or another replica answered
        rises = {}
    used = [value for reading in during for name in KV_CACHE for value in reading.get(name, [])]
    return EngineUse(**rises, kv_cache_peak=max(used, default=None))
