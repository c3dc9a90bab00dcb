"""From timed replies to figures."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from drafthead.eval.bench.measurement import Repeat, Reply

Values = dict[str, float | None]  # None where there is nothing to measure it by
LEAST_SAMPLES = {50: 1, 95: 20}  # a p95 of fewer would be little but the largest


class Figure(NamedTuple):
    label: str
    form: str = ",.1f"
    worse: int = 0  # 1 if more is worse, -1 if less is, 0 if it is only shown


TIMES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "gap": "gap between chunks",
    "latency": "end-to-end latency",
}
OPENINGS = ("diverged_replies", "garbled_replies")
AGREEMENT = ("different_replies", *OPENINGS)  # these compare the texts of two sides
SHARES = ("error_rate", *AGREEMENT)  # these change by points, the others by a ratio
FIGURES = {
    **{f"{name}_p{p}": Figure(f"{label} p{p} (ms)", worse=1) for name, label in TIMES.items() for p in LEAST_SAMPLES},
    "tokens_per_second": Figure("tokens/s", worse=-1),
    "requests_per_second": Figure("requests/s", ",.2f", -1),
    "error_rate": Figure("failed requests", ".1%", 1),
    "different_replies": Figure("replies unlike the baseline's", ".1%", 1),
    "diverged_replies": Figure("replies that diverge from their first tokens", ".1%", 1),
    "garbled_replies": Figure("garbled replies", ".1%", 1),
    "requests": Figure("requests", ",.0f"),
    "reply_tokens": Figure("mean tokens a reply", worse=-1),
    "cost_per_million_tokens": Figure("cost of a million output tokens", ",.3f"),
    "acceptance_length": Figure("acceptance length", ".3f"),
    "kv_cache_peak": Figure("peak KV-cache use", ".1%"),
    "queue_time": Figure("mean queue time (ms)", ",.2f"),
    "preemptions": Figure("pre-emptions", ",.0f"),
}


def of_replies(replies: Sequence[Reply], least: dict[int, int] = LEAST_SAMPLES) -> Values:
    """What holds for any group of requests. Failed ones count in the error rate alone."""
    good = [reply for reply in replies if not reply.error]
    times = {
        "ttft": [reply.chunks[0] for reply in good if reply.chunks],
        # By `usage`, as a chunk holds every token that a round accepted.
        "tpot": [
            (reply.finished - reply.chunks[0]) / (reply.tokens - 1)
            for reply in good
            if len(reply.chunks) > 1 and reply.tokens and reply.tokens > 1
        ],
        "gap": [later - earlier for reply in good for earlier, later in pairwise(reply.chunks)],
        "latency": [reply.finished for reply in good],
    }
    values: Values = {}
    for name, seconds in times.items():
        seconds.sort()
        for p, needed in least.items():
            values[f"{name}_p{p}"] = 1000 * _percentile(seconds, p) if len(seconds) >= needed else None
    return values | {
        "error_rate": _ratio(len(replies) - len(good), len(replies)),
        "requests": len(replies),
        "reply_tokens": _ratio(_total([reply.tokens for reply in good]), len(good)),
    }


def of_load(repeats: Sequence[Repeat], price: float | None = None, least: dict[int, int] = LEAST_SAMPLES) -> Values:
    """`price` is that of an hour."""
    replies, seconds = [reply for one in repeats for reply in one.replies], sum(one.seconds for one in repeats)
    counts = [reply.tokens for reply in replies if not reply.error]
    rate, engines = _ratio(_total(counts), seconds), [one.engine for one in repeats]
    accepted = _ratio(_total([use.accepted for use in engines]), _total([use.rounds for use in engines]))
    queue = _ratio(_total([use.queue_seconds for use in engines]), _total([use.queued for use in engines]))
    return of_replies(replies, least) | {
        "tokens_per_second": rate,
        "requests_per_second": len(counts) / seconds,
        "cost_per_million_tokens": _ratio(price and price * 1e6 / 3600, rate),
        "acceptance_length": None if accepted is None else 1 + accepted,
        "kv_cache_peak": max((use.kv_cache_peak for use in engines if use.kv_cache_peak is not None), default=None),
        "queue_time": queue and 1000 * queue,
        "preemptions": _total([use.preemptions for use in engines]),
    }


def _percentile(ordered: Sequence[float], p: int) -> float:
    """Interpolate as numpy does. Its own call costs more than all the rest of a repeat's figures."""
    index, hundredths = divmod((len(ordered) - 1) * p, 100)
    if not hundredths:
        return ordered[index]
    return ordered[index] + (ordered[index + 1] - ordered[index]) * hundredths / 100


def _total(values: Sequence[float | None]) -> float | None:
    return None if None in values else sum(filter(None, values))


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
