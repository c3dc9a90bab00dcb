"""The figures of one side, such as its latency and throughput, from its timed replies."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from drafthead.eval.bench.measurement import Repeat, TimedReply, replies_of, successful

FigureValues = dict[str, float | None]  # by the figure's name; None where there is nothing to measure it by
MIN_SAMPLES = {50: 1, 95: 20}  # for each percentile: a p95 of fewer would be little but the largest
MORE_IS_WORSE = 1
LESS_IS_WORSE = -1


class Figure(NamedTuple):
    """How a figure is shown, and which way it must not move."""

    label: str
    number_format: str = ",.1f"
    worse: int = 0  # the sign of a change for the worse, or 0 for a figure that is only shown


TIME_LABELS = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "gap": "gap between chunks",
    "latency": "end-to-end latency",
}
BROKEN_REPLY_FIGURES = ("diverged_replies", "garbled_replies")
AGREEMENT_FIGURES = ("different_replies", *BROKEN_REPLY_FIGURES)  # these compare the texts of two sides
SHARE_FIGURES = ("error_rate", *AGREEMENT_FIGURES)  # these change by points, the others by a ratio


def _time_figures() -> dict[str, Figure]:
    figures = {}
    for name, label in TIME_LABELS.items():
        for percent in MIN_SAMPLES:
            figures[f"{name}_p{percent}"] = Figure(f"{label} p{percent} (ms)", worse=MORE_IS_WORSE)
    return figures


FIGURES = {
    **_time_figures(),
    "tokens_per_second": Figure("tokens/s", worse=LESS_IS_WORSE),
    "requests_per_second": Figure("requests/s", ",.2f", worse=LESS_IS_WORSE),
    "error_rate": Figure("failed requests", ".1%", worse=MORE_IS_WORSE),
    "different_replies": Figure("replies unlike the baseline's", ".1%", worse=MORE_IS_WORSE),
    "diverged_replies": Figure("replies that diverge from their first tokens", ".1%", worse=MORE_IS_WORSE),
    "garbled_replies": Figure("garbled replies", ".1%", worse=MORE_IS_WORSE),
    "requests": Figure("requests", ",.0f"),
    "reply_tokens": Figure("mean tokens per reply", worse=LESS_IS_WORSE),
    "cost_per_million_tokens": Figure("cost of a million output tokens", ",.3f"),
    "acceptance_length": Figure("acceptance length", ".3f"),
    "kv_cache_peak": Figure("peak KV-cache use", ".1%"),
    "queue_time": Figure("mean queue time (ms)", ",.2f"),
    "preemptions": Figure("pre-emptions", ",.0f"),
}


def reply_figures(replies: Sequence[TimedReply], min_samples: Mapping[int, int] = MIN_SAMPLES) -> FigureValues:
    """Return the figures that any group of requests has. Failed requests count in the error rate alone."""
    answered = successful(replies)
    values: FigureValues = {}
    for name, seconds in _times(answered).items():
        seconds.sort()
        for percent, needed in min_samples.items():
            values[f"{name}_p{percent}"] = 1000 * _percentile(seconds, percent) if len(seconds) >= needed else None
    values["error_rate"] = _ratio(len(replies) - len(answered), len(replies))
    values["requests"] = len(replies)
    values["reply_tokens"] = _ratio(_total([reply.tokens for reply in answered]), len(answered))
    return values


def load_figures(
    repeats: Sequence[Repeat], hourly_price: float | None = None, min_samples: Mapping[int, int] = MIN_SAMPLES
) -> FigureValues:
    """Return the figures of one side at one load, pooled over its repeats. Those of agreement are not among them."""
    replies = replies_of(repeats)
    seconds = sum(repeat.seconds for repeat in repeats)
    token_counts = [reply.tokens for reply in successful(replies)]
    tokens_per_second = _ratio(_total(token_counts), seconds)
    price_of_million_seconds = None if hourly_price is None else hourly_price * 1e6 / 3600
    return {
        **reply_figures(replies, min_samples),
        "tokens_per_second": tokens_per_second,
        "requests_per_second": len(token_counts) / seconds,
        "cost_per_million_tokens": _ratio(price_of_million_seconds, tokens_per_second),
        **_engine_figures(repeats),
    }


def _times(replies: Sequence[TimedReply]) -> dict[str, list[float]]:
    """Return the samples of each kind of time, in seconds."""
    first_token_times = []
    token_times = []
    gaps = []
    for reply in replies:
        chunks = reply.chunks
        if not chunks:
            continue
        first_token_times.append(chunks[0])
        for earlier, later in pairwise(chunks):
            gaps.append(later - earlier)
        # Tokens are counted by `usage`, as one chunk holds every token that a round accepted.
        if len(chunks) > 1 and reply.tokens and reply.tokens > 1:
            token_times.append((reply.finished - chunks[0]) / (reply.tokens - 1))
    latencies = [reply.finished for reply in replies]
    return {"ttft": first_token_times, "tpot": token_times, "gap": gaps, "latency": latencies}


def _engine_figures(repeats: Sequence[Repeat]) -> FigureValues:
    """Return the figures that come from the engine's own counters."""
    counters = [repeat.engine for repeat in repeats]
    accepted = _total([rises.accepted for rises in counters])
    rounds = _total([rises.rounds for rises in counters])
    accepted_per_round = _ratio(accepted, rounds)
    queue_seconds = _total([rises.queue_seconds for rises in counters])
    num_queued = _total([rises.queued for rises in counters])
    mean_queue_seconds = _ratio(queue_seconds, num_queued)
    cache_peaks = [rises.kv_cache_peak for rises in counters if rises.kv_cache_peak is not None]
    return {
        "acceptance_length": None if accepted_per_round is None else 1 + accepted_per_round,
        "kv_cache_peak": max(cache_peaks, default=None),
        "queue_time": None if mean_queue_seconds is None else 1000 * mean_queue_seconds,
        "preemptions": _total([rises.preemptions for rises in counters]),
    }


def _percentile(ordered: Sequence[float], percent: int) -> float:
    """Interpolate as numpy does. Its own call costs more than all the rest of a repeat's figures."""
    index, hundredths = divmod((len(ordered) - 1) * percent, 100)
    if not hundredths:
        return ordered[index]
    return ordered[index] + (ordered[index + 1] - ordered[index]) * hundredths / 100


def _total(values: Sequence[float | None]) -> float | None:
    """Return the sum, or None if any value is unknown."""
    if None in values:
        return None
    return sum(value for value in values if value is not None)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    """Return the quotient, or None if either number is unknown or the denominator is zero."""
    if numerator is None or not denominator:
        return None
    return numerator / denominator
